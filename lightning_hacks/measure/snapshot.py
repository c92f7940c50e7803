"""Put an object graph back as it was: attributes, containers, generators and tensors written in place."""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, partial
from operator import is_
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import Dataset

from lightning_hacks.findings import Skip
from lightning_hacks.measure import scopes
from lightning_hacks.measure.arrays import is_dense

DEPTH = 5  # levels of containers and helper objects below a module; a meter in a dict of lists is at 4
WIDTH = 1000  # a longer container is data: it is restored, but its members are not followed
SMALL = 2**20  # bytes up to which an array is copied up front, and a tensor's saved copy stays on its device
ARRAYS = 2**24  # bytes of arrays that are copied in all

# Objects from these packages belong to the training machinery or to other threads, not to the user's model.
_MACHINERY = {"torch", "lightning", "lightning_fabric", "pytorch_lightning", "lightning_hacks", "tensorboardX", "tqdm"}
_TRACKERS = {"wandb", "mlflow", "comet_ml", "neptune", "clearml"}
_FOREIGN = _MACHINERY | _TRACKERS | (sys.stdlib_module_names - {"types", "argparse", "collections"})
_GENERATORS = torch.Generator | np.random.RandomState | np.random.Generator | random.Random
_FOLLOWED = dict | list | set | deque | np.ndarray | Tensor | nn.Module | FunctionType | _GENERATORS
_ATOMS = {bool, int, float, str, type(None)}


class Snapshot(TorchDispatchMode):
    """Remembers what is reachable from `roots`, or from the user's code in them, and restores it on exit.

    A tensor is copied only when an operator is about to write to it, so the weights cost nothing unless the step
    changes them, as a momentum teacher's update does. With `weights=False` parameters are left to their owner, which
    for a sharded model swaps them at will.
    Data sets are large and no step changes one, so they need `datasets=True`.
    """

    supports_higher_order_operators = True

    def __init__(self, *roots: Any, weights: bool = True, datasets: bool = False) -> None:
        super().__init__()
        self.helpers: list[Any] = []
        """The optimizers and schedulers that were found among the attributes."""
        self._weights, self._datasets = weights, datasets
        self._seen: set[int] = set()
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor, bool, Tensor | None]] = []
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._undo: list[Callable[[], Any]] = []
        self._variables: list[scopes.Variable] = []
        self._copied = 0
        for root in roots:
            self._visit(root, 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, name in _written_arguments(func):
            written = args[index] if index < len(args) else kwargs.get(name)
            for tensor in written if isinstance(written, list | tuple) else [written]:
                if _is_ordinary(tensor):
                    self._save(tensor.untyped_storage().data_ptr())
        return func(*args, **kwargs)

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for undo in self._undo:
            undo()
        for tensor, data, requires_grad, grad in self._tensors:
            if not tensor.is_set_to(data):
                tensor.data = data
            tensor.requires_grad = requires_grad
            tensor.grad = grad
        for variable in reversed(self._variables):
            if variable.read() is not variable.value:
                variable.write(variable.value)
        for container, saved in self._containers:
            if container or saved:
                _refill(container, saved)

    def _save(self, address: int) -> None:
        if (storage := self._storages.pop(address, None)) is not None:
            on_device = storage.nbytes() <= SMALL or storage.device.type == "cpu"
            self._undo.append(partial(storage.copy_, storage.clone() if on_device else storage.cpu()))

    def _visit(self, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, nn.Module):
            if not self._weights:
                self._seen.add(id(value._parameters))
            self._visit(vars(value), 0)
            self._visit(type(value), 0)
        elif isinstance(value, Tensor):
            self._visit_tensor(value)
        elif depth > DEPTH or (isinstance(value, Dataset) and not self._datasets):
            return
        elif isinstance(value, type | FunctionType):
            self._visit_scope(value, depth)
        elif isinstance(value, MethodType):
            self._visit(value.__self__, depth)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._visit_container(value, depth)
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and value.nbytes <= min(SMALL, ARRAYS - self._copied):
                self._copied += value.nbytes
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator | np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif type(value) is random.Random:
            self._undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler):
            self.helpers.append(value)
        elif type(value).__module__.partition(".")[0] not in _FOREIGN and hasattr(value, "__dict__"):
            self._visit(vars(value), depth)

    def _visit_scope(self, owner: type | FunctionType, depth: int) -> None:
        if not scopes.is_users(owner):
            return
        for base in getattr(owner, "__bases__", ()):
            self._visit(base, depth)
        for variable in scopes.variables(owner):
            self._variables.append(variable)
            if (stand_in := _stand_in(variable.value)) is not variable.value:
                variable.write(stand_in)
            elif isinstance(variable.value, _FOLLOWED) or scopes.is_users(type(variable.value)):
                self._visit(variable.value, depth + 1)

    def _visit_container(self, container: Any, depth: int) -> None:
        if isinstance(container, dict):
            saved: Any = dict(container.items())
            members = saved.items()
        else:
            saved = list(container)
            members = enumerate(saved)
        if not isinstance(container, tuple):
            self._containers.append((container, saved))
        if len(saved) > WIDTH and depth > 1:
            return
        for key, member in members:
            if type(member) in _ATOMS:
                continue
            if type(member).__name__ in ("OrderedDict", "dict", "set") and not member:  # most are empty hook tables
                self._containers.append((member, ()))
            elif isinstance(container, dict | list) and (stand_in := _stand_in(member)) is not member:
                container[key] = stand_in
            else:
                self._visit(member, depth + 1)

    def _visit_tensor(self, tensor: Tensor) -> None:
        if not _is_ordinary(tensor) or tensor.is_inference():
            return
        storage = tensor.untyped_storage()
        self._storages[storage.data_ptr()] = storage
        if tensor.is_leaf:
            self._tensors.append((tensor, tensor.data, tensor.requires_grad, tensor.grad))
            tensor.grad = None


class _Spent:
    """Stands in for an iterator or an open file, which cannot be rewound after the step has used it."""

    def __getattr__(self, name: str) -> Any:
        raise Skip("the step uses an iterator or a file of its own, so it cannot be run a second time")

    def __iter__(self) -> "_Spent":
        return self

    def __next__(self) -> Any:
        return self.advance


def _stand_in(value: Any) -> Any:
    """Metric states made during validation are inference tensors, which cannot be updated outside it."""
    if isinstance(value, Tensor):
        return value.clone() if _is_ordinary(value) and value.is_inference() else value
    return _Spent() if isinstance(value, Iterator) else value


def _is_ordinary(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and is_dense(value)


@cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    """The batch norm operators update their running statistics without declaring it."""
    arguments = func._schema.arguments if hasattr(func, "_schema") else []
    return [
        (index, each.name)
        for index, each in enumerate(arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name in ("running_mean", "running_var")
    ]


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        if list(container) != list(saved) or not all(map(is_, container.values(), saved.values())):
            container.clear()
            for key in saved:
                container[key] = saved[key]
    elif len(container) != len(saved) or not all(map(is_, container, saved)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
