"""What goes to the user's loggers. TensorBoard gets text and pictures; any other gets numbers alone."""

from collections.abc import Mapping
from typing import Any

from lightning_hacks.findings import Finding
from lightning_hacks.record import Record
from lightning_hacks.render import tensorboard


def _is(logger: Any, *names: str) -> bool:
    """By name, because `lightning.pytorch` and `pytorch_lightning` each have their own classes."""
    return any(base.__name__ in names for base in type(logger).__mro__)


def run_folder(trainer: Any) -> str | None:
    """The folder that a logger keeps for this run alone. Unlike `trainer.log_dir`, this is not a collective."""
    return next((each.log_dir for each in trainer.loggers if _is(each, "TensorBoardLogger", "CSVLogger")), None)


def tensorboard_writer(trainer: Any) -> Any:
    if not trainer.is_global_zero:
        return None
    return next((each.experiment for each in trainer.loggers if _is(each, "TensorBoardLogger")), None)


def log_scalars(trainer: Any, values: Mapping[str, float], step: int) -> None:
    """The CSV logger is left out: each new name would add a column to the user's own file."""
    for logger in trainer.loggers if trainer.is_global_zero and values else ():
        if not _is(logger, "CSVLogger"):
            logger.log_metrics(dict(values), step)


def log_findings(trainer: Any, findings: list[Finding]) -> None:
    writer = tensorboard_writer(trainer)
    for finding in findings if trainer.is_global_zero else ():
        if writer is not None:
            tensorboard.write_finding(writer, finding)
        for logger in trainer.loggers:
            if not _is(logger, "TensorBoardLogger", "CSVLogger"):
                logger.log_metrics({f"hacks/findings/{finding.code}": 1.0}, finding.step)


def log_layout(trainer: Any, record: Record, shown: dict[str, Any]) -> None:
    """Bring TensorBoard's Custom Scalars tab, and `shown` with it, up to date while the run goes on."""
    if (writer := tensorboard_writer(trainer)) is not None and (charts := tensorboard.layout(record)) != shown:
        writer.add_custom_scalars(charts)
        shown.update(charts)


def log_summary(trainer: Any, record: Record, step: int) -> None:
    if (writer := tensorboard_writer(trainer)) is not None:
        tensorboard.write_summary(writer, record, step)
