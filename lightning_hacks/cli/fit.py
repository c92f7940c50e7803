"""Train from YAML with LightningCLI: --config FILE, once or more, and any of its other options."""

import os
import sys
import warnings


def run(arguments: list[str]) -> int:
    from lightning_hacks.cli.yaml_cli import CLI

    sys.path.insert(0, os.getcwd())  # so that `class_path` finds the user's modules, as `python -m` would
    warnings.filterwarnings("ignore", message="LightningCLI's args parameter")
    CLI(args=["fit", *arguments], parser_kwargs={"prog": "lightning-hacks"})
    return 0
