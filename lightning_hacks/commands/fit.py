"""Train from YAML with LightningCLI: --config FILE, once or more, and any of its other options."""

import os
import re
import sys
import warnings
from typing import Any

from lightning_hacks.findings import unknown


def run(arguments: list[str]) -> int:
    from lightning.pytorch.cli import LightningCLI

    sys.path.insert(0, os.getcwd())  # so that `class_path` finds the user's modules, as `python -m` would
    warnings.filterwarnings("ignore", message="LightningCLI's args parameter")
    LightningCLI(args=["fit", *arguments], parser_kwargs={"prog": "lightning-hacks"})
    return 0
