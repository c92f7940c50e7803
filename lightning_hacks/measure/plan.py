"""What a Trainer plans: how long the run is, how its batches are ordered, and how its schedulers are stepped."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import lr_scheduler
from torch.utils.data import SequentialSampler


def describe(trainer: Any) -> dict[str, Any]:
    """The fields of a curve's `Context` that the Trainer knows."""
    sampler, batches = getattr(trainer.train_dataloader, "sampler", None), trainer.num_training_batches
    is_fixed = isinstance(sampler, SequentialSampler) or getattr(sampler, "shuffle", None) is False
    configs = trainer.lr_scheduler_configs if trainer.lightning_module.automatic_optimization else []
    return {
        "total_steps": total_steps(trainer),
        "epoch_points": int(batches) if is_fixed and math.isfinite(batches) else None,
        "stepped_per_epoch": bool(configs) and all(config.interval == "epoch" for config in configs),
    }


def total_steps(trainer: Any) -> int | None:
    planned = trainer.estimated_stepping_batches
    if planned == trainer.max_steps:  # which counts the steps of every optimizer
        planned /= max(1, len(trainer.optimizers))
    return math.ceil(planned) if 0 < planned < math.inf else None


def schedule_lengths(trainer: Any) -> Iterator[tuple[str, int, str, int, int]]:
    """For each scheduler that is built to span a whole run: its name, length and interval, and the steps and epochs."""
    steps, batches = total_steps(trainer), trainer.num_training_batches
    if not trainer.lightning_module.automatic_optimization or not steps or not 0 < batches < math.inf:
        return
    epochs = math.ceil(steps / math.ceil(batches / trainer.accumulate_grad_batches))
    spans = {
        lr_scheduler.CosineAnnealingLR: "T_max",
        lr_scheduler.OneCycleLR: "total_steps",
        lr_scheduler.PolynomialLR: "total_iters",
    }
    for config in trainer.lr_scheduler_configs:
        if (kind := type(config.scheduler)) in spans and config.frequency == 1:
            yield kind.__name__, int(getattr(config.scheduler, spans[kind])), config.interval, steps, epochs


def kept_rate(rate: Any) -> Any:
    """A learning rate as it is now. Schedulers change one that is a tensor in place."""
    if isinstance(rate, Tensor):
        return rate.detach().reshape(()).clone()
    return math.nan if rate is None else float(rate)
