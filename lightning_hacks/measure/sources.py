"""A fixed sample of a data set, read through fresh loaders so that the user's own is never advanced."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils import data

from lightning_hacks.findings import Skip
from lightning_hacks.measure.nests import tensors
from lightning_hacks.measure.sandbox import forked_rng
from lightning_hacks.measure.snapshot import Snapshot

DEFAULT_BATCH = 32  # for a data set with no loader to imitate
_WHOLE_SET = (data.SequentialSampler, data.RandomSampler, data.WeightedRandomSampler, data.DistributedSampler)
_CPU = torch.device("cpu")


def check_data(name: str, given: Any) -> None:
    dataset = getattr(given, "dataset", given) if isinstance(given, data.DataLoader) else given
    if given is None or isinstance(dataset, data.IterableDataset):
        return
    if isinstance(given, str | Mapping | tuple | torch.Tensor | np.ndarray) or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"{name} must be a DataLoader or a Dataset, not a {type(given).__name__}.")
    if hasattr(dataset, "__len__") and not len(dataset):
        raise ValueError(f"{name} is empty.")


def check_size(name: str, size: Any) -> None:
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"{name} is a number of examples, 1 or more, not {size!r}.")


def as_loader(given: Any, like: Any) -> data.DataLoader:
    """A data set is batched as `like` does it."""
    if isinstance(given, data.DataLoader):
        return given
    if not isinstance(like, data.DataLoader) or like.batch_sampler is None:
        return data.DataLoader(given, DEFAULT_BATCH)
    return data.DataLoader(given, like.batch_size or DEFAULT_BATCH, collate_fn=like.collate_fn)


@dataclass
class Source:
    """`indices` is the sample, in a fixed random order, or None for a stream. A `ready` item is a whole batch."""

    loader: data.DataLoader
    indices: np.ndarray | None
    size: int
    batch_size: int
    ready: bool = False

    @classmethod
    def of(cls, loader: Any, most: int, gather: Callable[[Any], list[Any]], limit: float = 1.0) -> "Source":
        """Up to `most` of the examples that `loader` draws. `limit` is in Lightning's terms: a share, or batches."""
        if not isinstance(loader, data.DataLoader):
            raise Skip(f"a {type(loader).__name__} is not one DataLoader, so pass this set to the callback")
        if isinstance(loader.dataset, data.IterableDataset):
            batch_size = loader.batch_size or DEFAULT_BATCH
            return cls(loader, None, min(most, limit * batch_size) if isinstance(limit, int) else most, batch_size)
        with _unmarked(loader):
            pool, batch_size, in_order = _drawn(loader, gather)
            if not len(pool):
                raise Skip("one of the sets is empty")
            ready = batch_size is None
            batch_size = batch_size or extract_batch_size(loader.collate_fn(loader.dataset[int(pool[0])]))
        per_item = batch_size if ready else 1
        used = limit * batch_size // per_item if isinstance(limit, int) else math.ceil(limit * len(pool))
        count = min(used, len(pool), max(1, most // per_item))
        chosen = np.random.default_rng(0).choice(min(used, len(pool)) if in_order else len(pool), count, replace=False)
        return cls(loader, chosen if isinstance(pool, range) else pool[chosen], count * per_item, batch_size, ready)

    def plan(self, most: int, batch_size: int) -> list[Any]:
        """The indices of each batch, for the first `most` examples of the sample. A stream has None for each."""
        size = min(most, self.size)
        if self.indices is None:
            return [None] * math.ceil(size / self.batch_size)
        if self.ready:
            return self.indices[: math.ceil(size / self.batch_size)].tolist()
        return [self.indices[start : min(start + batch_size, size)].tolist() for start in range(0, size, batch_size)]

    @contextmanager
    def batches(self, plan: list[Any], seed: int = 0) -> Iterator[Iterator[Any]]:
        """The planned batches. A stream is read from a copy."""
        loader = self.loader
        options: dict[str, Any] = {"collate_fn": loader.collate_fn, "worker_init_fn": loader.worker_init_fn}
        if workers := min(loader.num_workers, len(plan)):
            options |= {"num_workers": workers, "multiprocessing_context": loader.multiprocessing_context}
        with _unmarked(loader, seed):
            if self.indices is None:
                fresh = data.DataLoader(_copied(loader.dataset), loader.batch_size, **options)
            elif loader.batch_sampler is None:
                fresh = data.DataLoader(loader.dataset, None, sampler=plan, **options)
            else:
                fresh = data.DataLoader(loader.dataset, batch_sampler=plan, **options)
            yield islice(fresh, len(plan))

    def first(self, seed: int = 0) -> Any:
        with self.batches(self.plan(self.batch_size, self.batch_size), seed) as batches:
            for batch in batches:
                return batch
        raise Skip("one of the sets is empty")

    def is_augmented(self) -> bool:
        """Whether the same examples come out differently under another seed."""
        if self.indices is None:
            return False
        pairs = zip(*(tensors(self.first(seed)).values() for seed in (0, 1)))
        return any(not a.is_sparse and not torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs)


@contextmanager
def _unmarked(loader: data.DataLoader, seed: int = 0) -> Iterator[None]:
    """Put back the global random streams, and what a data set changes in itself, such as a generator of its own."""
    snapshot = Snapshot([*_members(loader.dataset), getattr(loader.collate_fn, "__self__", loader.collate_fn)])  # type: ignore[arg-type]
    try:
        with forked_rng(_CPU, seed):
            yield
    finally:
        with snapshot:  # entered only to restore, since watching each operator would triple the cost of loading
            pass


def _members(dataset: Any) -> list[Any]:
    if isinstance(dataset, data.Subset):
        return [dataset, *_members(dataset.dataset)]
    inner = getattr(dataset, "datasets", ()) if isinstance(dataset, data.ConcatDataset | data.StackDataset) else ()
    return [dataset, *chain.from_iterable(map(_members, inner.values() if isinstance(inner, dict) else inner))]


def _copied(value: Any, *shared: Any) -> Any:
    try:
        return copy.deepcopy(value, {id(each): each for each in (*shared, *tensors(value).values())})
    except Exception as error:
        raise Skip(f"a {type(value).__name__} cannot be copied, and reading it would disturb the run") from error


def _drawn(loader: data.DataLoader, gather: Callable[[Any], list[Any]]) -> tuple[Any, int | None, bool]:
    """The indices that the loader draws on all ranks, how many make a batch, and whether their order is fixed."""
    sampler: Any = loader.batch_sampler or loader.sampler
    batch_size = None
    if type(sampler) is data.BatchSampler:
        sampler, batch_size = sampler.sampler, sampler.batch_size
    if type(sampler).__name__ == "DistributedSamplerWrapper":
        sampler = sampler.dataset._sampler
    length = len(loader.dataset)  # type: ignore[arg-type]
    if type(sampler) in _WHOLE_SET:
        return range(length), batch_size, type(sampler) is data.SequentialSampler or not vars(sampler).get("shuffle", 1)
    draws = list(islice(_copied(sampler, loader.dataset), length))
    if draws and np.ndim(draws[0]):
        batch_size, draws = min(map(len, draws[:-1] or draws)), list(chain.from_iterable(draws))
    return np.unique(np.concatenate(gather(np.array(draws, dtype=int)))), batch_size, False
