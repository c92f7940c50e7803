"""How much of a Trainer's `max_epochs`, `max_steps` and `max_time` is left."""

import math
from typing import Any

Amounts = dict[str, float]


def limits(trainer: Any) -> Amounts:
    """The limits that are set, by unit."""
    timer = _timer(trainer)
    found = {"epochs": trainer.max_epochs, "steps": trainer.max_steps, "seconds": timer and timer._duration}
    return {unit: limit for unit, limit in found.items() if limit is not None and limit > 0}


def spent(trainer: Any) -> Amounts:
    """What has been used of each, up to and including the current batch."""
    timer, progress = _timer(trainer), trainer.fit_loop.epoch_loop.batch_progress
    within = 1.0 if progress.is_last_batch else progress.current.processed / max(trainer.num_training_batches, 1)
    return {
        "epochs": trainer.current_epoch + within,
        "steps": trainer.global_step,
        "seconds": timer.time_elapsed() if timer else 0.0,
    }


def left_over_spent(limits: Amounts, spent: Amounts, origin: Amounts | None = None) -> float:
    """The training still allowed, as a multiple of that done since `origin`. Infinite when no limit applies."""
    done = {unit: spent[unit] - (origin[unit] if origin else 0) for unit in limits}
    return min((max(limits[u] - spent[u], 0) / done[u] for u in limits if done[u] > 0), default=math.inf)


def _timer(trainer: Any) -> Any:
    return next((each for each in trainer.callbacks if hasattr(each, "time_remaining")), None)
