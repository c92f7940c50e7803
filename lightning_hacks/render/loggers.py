"""What goes to the user's loggers. TensorBoard gets text and pictures; any other gets numbers alone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary

from lightning_hacks.core.findings import Finding
from lightning_hacks.core.record import Record
from lightning_hacks.render import tensorboard, terminal, trackers

_LIGHTNING = ("lightning.", "pytorch_lightning.", "lightning_fabric.")
_failed: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
"""For each Trainer, the names of the loggers whose failure has been mentioned."""


def _is(logger: Any, *names: str) -> bool:
    """By name, because `lightning.pytorch` and `pytorch_lightning` each have their own classes."""
    return any(base.__name__ in names for base in type(logger).__mro__)


def run_folder(trainer: Any) -> str | None:
    """The folder that a logger keeps for this run alone. Unlike `trainer.log_dir`, this is not a collective."""
    return next((each.log_dir for each in trainer.loggers if _is(each, "TensorBoardLogger", "CSVLogger")), None)


def run_name(trainer: Any) -> str | None:
    """What the first logger that names its runs calls this one. None off rank 0. MLflow is asked, so call it once."""
    for logger in trainer.loggers if trainer.is_global_zero else ():
        with _tolerating(trainer, logger):
            if _is(logger, "TensorBoardLogger", "CSVLogger"):
                return "/".join(PurePath(logger.log_dir).parts[-2:])
            if (tracker := _tracker(logger)) and tracker.is_open():
                return tracker.name()
    return None


def _tracker(logger: Any) -> trackers.WandB | trackers.MLflow | None:
    if _is(logger, "WandbLogger"):
        return trackers.WandB(logger)
    return trackers.MLflow(logger) if _is(logger, "MLFlowLogger") else None


def log_scalars(trainer: Any, values: Mapping[str, float], step: int) -> None:
    """The CSV logger is left out: each new name would add a column to the user's own file."""
    for logger in trainer.loggers if trainer.is_global_zero and values else ():
        with _tolerating(trainer, logger):
            if _is(logger, "TensorBoardLogger"):
                for tag, value in values.items():
                    logger.experiment.add_scalar(tag, value, step)
            elif not _is(logger, "CSVLogger"):
                _log_metrics(logger, dict(values), step)


def log_findings(trainer: Any, findings: list[Finding]) -> None:
    for logger in trainer.loggers if trainer.is_global_zero else ():
        for finding in findings:
            with _tolerating(trainer, logger):
                if _is(logger, "TensorBoardLogger"):
                    tensorboard.write_finding(logger.experiment, finding)
                elif not _is(logger, "CSVLogger"):
                    _log_metrics(logger, {f"hacks/findings/{finding.code}": 1.0}, finding.step)


def log_views(trainer: Any, views: Sequence[Mapping[str, Any]], step: int) -> None:
    for logger in _boards(trainer):
        with _tolerating(trainer, logger):
            tensorboard.write_views(logger.experiment, views, step)


def log_layout(trainer: Any, record: Record, shown: dict[str, Any]) -> None:
    """Bring TensorBoard's Custom Scalars tab, and `shown` with it, up to date while the run goes on."""
    if (boards := _boards(trainer)) and (charts := tensorboard.layout(record)) != shown:
        for logger in boards:
            with _tolerating(trainer, logger):
                logger.experiment.add_custom_scalars(charts)
                shown.update(charts)


def log_summary(trainer: Any, record: Record, step: int) -> None:
    for logger in _boards(trainer):
        with _tolerating(trainer, logger):
            tensorboard.write_summary(logger.experiment, record, step)


def _boards(trainer: Any) -> list[Any]:
    return [each for each in trainer.loggers if _is(each, "TensorBoardLogger")] if trainer.is_global_zero else []


def _log_metrics(logger: Any, values: dict[str, float], step: int | None) -> None:
    """Go past a user's override of one of Lightning's loggers, since it may expect only the keys of `self.log`."""
    for base in type(logger).__mro__:
        concrete = base.__module__.startswith(_LIGHTNING) and base.__name__ not in ("Logger", "DummyLogger")
        if concrete and "log_metrics" in vars(base):
            vars(base)["log_metrics"](logger, values, step)
            return
    logger.log_metrics(values, step)


@contextmanager
def _tolerating(trainer: Any, logger: Any) -> Iterator[None]:
    """An outage is no fault of a check, so strict mode does not raise it either. The next write tries again."""
    try:
        yield
    except Exception as error:
        name, mentioned = type(logger).__name__, _failed.setdefault(trainer, set())
        if name not in mentioned:
            mentioned.add(name)
            terminal.say(f"lightning_hacks could not write to {name}, and training goes on: {error!r}")
