"""Say what a finding's code means, or list the codes."""

import argparse

from lightning_hacks.core.findings import unknown


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("code", nargs="?", help="such as input-range; leave it out to list them all")


def main(args: argparse.Namespace) -> int:
    from lightning_hacks.core.catalog import catalog
    from lightning_hacks.render import manual

    rules = catalog()
    if args.code is None:
        manual.show_index(rules.values())
    elif args.code in rules:
        manual.show_rule(rules[args.code])
    else:
        raise ValueError(unknown("code", args.code, rules))
    return 0
