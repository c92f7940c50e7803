"""A model's weights, copied to the host and put back, whether or not they are sharded."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hacks.engine import distributed
from lightning_hacks.watch import compat, shards
from lightning_hacks.watch.arrays import on_one_device

Weights = dict[str, Any]


def capture(trainer: Any) -> Weights:
    """A copy on the host. All ranks call this for a sharded model, and rank 0 alone gets the content."""
    module = trainer.lightning_module
    with torch.inference_mode(False), torch.no_grad():
        if shards.is_sharded(module):
            state = distributed.gather_weights(trainer.model)
            return copy.deepcopy(state) if module.device.type == "cpu" else state
        return {
            name: value.to("cpu", copy=True) if isinstance(value, Tensor) else copy.deepcopy(value)
            for name, value in module.state_dict().items()
        }


def put_back(trainer: Any, weights: Weights) -> bool:
    """Load what `capture` gave. Returns False, and changes nothing, if the model has since changed its structure."""
    module = trainer.lightning_module
    with torch.inference_mode(False):
        if shards.is_sharded(module):
            distributed.scatter_weights(trainer.model, weights)
            return True
        return load(module, weights)


def load(module: nn.Module, weights: Weights) -> bool:
    state = module.state_dict()  # updated rather than replaced, since it carries the layers' format versions
    if _shapes(state) != _shapes(weights):
        return False
    state.update(weights)
    module.load_state_dict(state, strict=False)  # a module may leave frozen parts out of its state
    return True


def non_finite(module: nn.Module) -> list[str]:
    """The parameters and running statistics that hold NaN or infinity on this rank. One host read."""
    statistics = {name: buffer for name, buffer in module.named_buffers() if "running_" in name}
    named = dict(module.named_parameters()) | statistics
    parts = {name: compat.local(each).detach() for name, each in named.items() if not nn.parameter.is_lazy(each)}
    sums = {name: part.sum(dtype=torch.float32) for name, part in parts.items() if part.is_floating_point()}
    if not sums:
        return []
    finite = torch.stack(on_one_device([*sums.values()])).isfinite().tolist()
    return [name for name, is_finite in zip(sums, finite) if not is_finite]


def _shapes(weights: Weights) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}
