"""Named access to the tensors in any nest: tuples, mappings, dataclasses and batch classes of the user's own."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from typing import Any

from torch import Tensor

from lightning_hacks.watch import compat


def leaves(
    nest: Any, name: str = "batch", is_leaf: Callable[[Any], bool] | None = None, _above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Each leaf, with the expression that reaches it, such as `batch['image'][0]`."""
    children = [] if is_leaf and is_leaf(nest) else _children(nest)
    if not children:
        yield name, nest
    elif id(nest) not in _above:
        for suffix, child in children:
            yield from leaves(child, name + suffix, is_leaf, (*_above, id(nest)))


def tensors_as_given(nest: Any, name: str = "batch") -> dict[str, Tensor]:
    return {path: leaf for path, leaf in leaves(nest, name) if isinstance(leaf, Tensor)}


def tensors(nest: Any, name: str = "batch") -> dict[str, Tensor]:
    """For reading: a tensor of a subclass comes as a plain one."""
    return {path: each if type(each) is Tensor else plain(each) for path, each in tensors_as_given(nest, name).items()}


def plain(tensor: Tensor) -> Tensor:
    """Detached, and without the methods of its subclass, which are the user's code and may expect certain shapes."""
    with compat.without_subclasses():
        return Tensor.detach(tensor)


def map_tensors(nest: Any, change: Callable[[str, Tensor], Any]) -> Any:
    """A deep copy of `nest` in which each tensor is `change(name, tensor)`."""
    changed: dict[int, Any] = {}
    for name, tensor in tensors_as_given(nest).items():
        if id(tensor) not in changed:
            changed[id(tensor)] = change(name, tensor)
    return copy.deepcopy(nest, changed)


def is_graph(nest: Any) -> bool:
    """Graph batches keep their tensors in a private store."""
    return hasattr(type(nest), "to") and hasattr(type(nest), "to_dict")


def _children(nest: Any) -> list[tuple[str, Any]]:
    if isinstance(nest, Tensor | type | Enum):
        return []
    if isinstance(nest, Mapping):
        return [(f"[{key!r}]", value) for key, value in nest.items()]
    if isinstance(nest, tuple) and hasattr(nest, "_fields"):
        return [(f".{key}", value) for key, value in zip(nest._fields, nest)]
    if isinstance(nest, list | tuple):
        return [(f"[{index}]", value) for index, value in enumerate(nest)]
    if dataclasses.is_dataclass(nest):
        return [(f".{field.name}", getattr(nest, field.name, None)) for field in dataclasses.fields(nest)]
    if is_graph(nest):
        return [(f".{key}", value) for key, value in nest.to_dict().items()]
    if callable(nest):
        return []
    state: Any = object.__getstate__(nest) if hasattr(nest, "__slots__") else getattr(nest, "__dict__", None)
    parts = state if isinstance(state, tuple) else [state]  # the dict and the slots
    return [(f".{key}", value) for part in parts if part for key, value in part.items() if not key.startswith("_")]
