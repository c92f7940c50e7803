"""Which weights the hooks of `on_save_checkpoint` have taken out of a checkpoint."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lightning_hacks.control.stopping.snapshot import Snapshot, digests, unchanged
from lightning_hacks.watch import shards

_NOT_THE_USERS = ("state_dict", "callbacks", "optimizer_states", "loops", "current_model_state")


def stripped(kept: Snapshot, checkpoint: dict[str, Any], module: nn.Module) -> set[str]:
    """The entries of `kept` to leave out as well. A resumed model supplies them.

    That would be wrong for a weight that has trained on since, and is only saved under another name or in another
    file. So such a weight stays if the hooks added a tensor of its shape, or left no trainable weight at all.
    """
    saved = checkpoint.get("state_dict") or {}
    missing = kept.weights.keys() - saved.keys()
    if not missing:
        return set()
    state = {} if shards.is_sharded(module) else module.state_dict()
    same = unchanged(kept.digests, digests({name: state[name] for name in missing & state.keys()}))
    renamed = [value for name, value in saved.items() if name not in kept.weights]
    added = set(_shapes([renamed, *(value for key, value in checkpoint.items() if key not in _NOT_THE_USERS)]))
    if not any(each.requires_grad and name in saved for name, each in module.named_parameters()):
        return same
    return same | {name for name in missing if getattr(kept.weights[name], "shape", None) not in added}


def _shapes(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield value.shape
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _shapes(each)
