"""Weights that are split between ranks."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from lightning_hacks.watch import compat

_TENSOR_PARALLEL = "tensor_parallel"  # Lightning's name for that axis of the device mesh


def is_sharded(module: nn.Module) -> bool:
    """Whether running `module` needs the other ranks: FSDP in either form, tensor parallelism or DeepSpeed stage 3.

    FSDP2 leaves whole weights in place after a forward with no backward, so its wrapped classes count too.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return False
    return any(map(is_fsdp2, module.modules())) or any(
        hasattr(each, "device_mesh") or compat.is_flattened(each) for each in module.parameters()
    )


def is_fsdp2(module: nn.Module) -> bool:
    return type(module).__bases__[0].__name__ == "FSDPModule"


def is_flattened_anywhere(module: nn.Module) -> bool:
    return dist.is_available() and dist.is_initialized() and any(map(compat.is_flattened, module.parameters()))


def whole(tensor: Any) -> Tensor:
    """A distributed tensor put together on every rank, or any other tensor as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gathered(tensor: Any) -> Tensor:
    """What FSDP2 would give a layer in place of this shard. Tensor parallelism stays as it is."""
    axes = (tensor.device_mesh.mesh_dim_names or ()) if hasattr(tensor, "device_mesh") else ()
    if _TENSOR_PARALLEL not in axes:
        return whole(tensor)
    if len(axes) == 1:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    mesh, placement = tensor.device_mesh[_TENSOR_PARALLEL], tensor.placements[axes.index(_TENSOR_PARALLEL)]
    return distribute_tensor(whole(tensor), mesh, [placement], src_data_rank=None)
