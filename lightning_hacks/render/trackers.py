"""The hosted trackers, W&B and MLflow."""

from typing import Any


class WandB:
    """The run of a `WandbLogger`."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def is_open(self) -> bool:
        return getattr(self.logger, "_experiment", None) is not None

    def name(self) -> str:
        """An offline run has no name unless it was given one."""
        return str(self.logger.experiment.name or self.logger.experiment.id)


class MLflow:
    """The run of an `MLFlowLogger`."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def is_open(self) -> bool:
        return getattr(self.logger, "_run_id", None) is not None

    def name(self) -> str:
        return str(self.logger.experiment.get_run(self.logger.run_id).info.run_name or self.logger.run_id)
