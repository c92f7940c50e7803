"""Pure functions from NumPy summaries to verdicts. Nothing here imports torch or Lightning."""

from functools import cache
from importlib import import_module
from pkgutil import walk_packages

from lightning_hacks.findings import Rule


@cache
def catalog() -> dict[str, Rule]:
    """Every rule that a module of this package declares, by code."""
    modules = [import_module(found.name) for found in walk_packages(__path__, f"{__name__}.")]
    rules = {value for module in modules for value in vars(module).values() if isinstance(value, Rule)}
    return {rule.code: rule for rule in sorted(rules, key=lambda rule: rule.code)}
