"""The variables outside a module that its code can change: class attributes, closures and globals."""

import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib"))


class Variable(NamedTuple):
    value: Any
    read: Callable[[], Any]
    write: Callable[[Any], None]


def is_users(owner: type | FunctionType) -> bool:
    """Whether it comes from a script, a notebook or a checkout. A library's globals are its own business."""
    package = str(owner.__module__).partition(".")[0]
    if package == "lightning_hacks" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(owner.__module__), "__file__", None) or ""
    return not file.startswith(_LIBRARIES) and "site-packages" not in file


def variables(owner: type | FunctionType) -> Iterator[Variable]:
    if isinstance(owner, type):
        for name, value in vars(owner).items():
            if not name.startswith("__"):
                yield Variable(value, partial(vars(owner).get, name), partial(setattr, owner, name))
        return
    for cell in owner.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            yield Variable(cell.cell_contents, *(partial(use, cell, "cell_contents") for use in (getattr, setattr)))
    scope = owner.__globals__
    for name in _names(owner.__code__) & scope.keys():
        yield Variable(scope[name], partial(scope.get, name), partial(scope.__setitem__, name))


@cache
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))
