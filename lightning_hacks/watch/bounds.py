"""Refuse arguments that raise on a CPU and kill the whole process on CUDA."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_hacks.core.findings import Skip

_ALONG_DIM = {"gather", "index_select", "index_add", "index_copy", "index_reduce"}
_ALONG_DIM |= {"scatter", "scatter_add", "scatter_reduce"}
_BY_CLASS = {"nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"}
_EMBEDDINGS = {"embedding", "embedding_bag", "embedding_bag_forward_only"}
_INDEXED = {"index", "index_put", "index_put_impl", "unsafe_index"}
_PROBABILITIES = {"binary_cross_entropy", "bernoulli"}
CHECKED = (
    _ALONG_DIM | _BY_CLASS | _EMBEDDINGS | _INDEXED | _PROBABILITIES | {"index_fill", "take", "put", "multinomial"}
)


def check(op: str, given: dict[str, Any]) -> None:
    """`op` is one of `CHECKED`, and `given` holds the ATen operator's arguments by name."""
    for index, low, high in _ranges(op, given):
        if index.numel() and not ((index >= low) & (index < high)).all():
            raise Skip(f"{op} would get an index outside 0 to {high - 1}, such as a label that the model lacks")
    values: Any = given.get("self")
    if op in _PROBABILITIES:
        chances = [given.get("p", values)] if op == "bernoulli" else [values, given["target"]]
        if not all(((each >= 0) & (each <= 1)).all() for each in chances if isinstance(each, Tensor)):
            raise Skip(f"{op} would get values outside 0 to 1")
    elif op == "multinomial" and not (values.isfinite().all() and (values >= 0).all() and values.sum(-1).all()):
        raise Skip("multinomial would get weights that are negative, all zero or not finite")


def _ranges(op: str, given: dict[str, Any]) -> Iterator[tuple[Tensor, int, int]]:
    if op in _EMBEDDINGS:
        yield given["indices"], 0, len(given["weight"])
    elif op in _BY_CLASS:
        scores, labels = given["self"], given["target"]
        yield labels[labels != given.get("ignore_index", -100)], 0, scores.shape[min(1, scores.ndim - 1)]
    elif op in _ALONG_DIM or op == "index_fill":
        size = given["self"].shape[given["dim"]] if given["self"].ndim else 1
        yield given["index"], -size * (op == "index_fill"), size
    elif op in ("take", "put"):
        yield given["index"], -given["self"].numel(), given["self"].numel()
    elif op in _INDEXED:
        axis = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, -given["self"].shape[axis], given["self"].shape[axis]
            axis += index.ndim if is_mask else 1
