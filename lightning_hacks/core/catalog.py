"""Every rule of the package, found where it is declared: in a subject's `rules.py` or `rules/`."""

from functools import cache
from importlib import import_module
from pathlib import Path

from lightning_hacks.core.findings import Rule

_PACKAGE = Path(__file__).parents[1]


@cache
def catalog() -> dict[str, Rule]:
    """By code. Those modules import no torch, so this is quick."""
    paths = [*_PACKAGE.glob("*/*/rules.py"), *_PACKAGE.glob("*/*/rules/[!_]*.py")]
    modules = [import_module(".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts)) for path in paths]
    rules = {value for module in modules for value in vars(module).values() if isinstance(value, Rule)}
    return {rule.code: rule for rule in sorted(rules, key=lambda rule: rule.code)}
