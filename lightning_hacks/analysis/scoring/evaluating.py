"""The base of the callbacks that score the model on data of their own."""

import os
from collections.abc import Mapping

from lightning_hacks.analysis.scoring.budget import FEWEST, Budget, check_budget
from lightning_hacks.analysis.scoring.evaluator import Evaluator
from lightning_hacks.analysis.scoring.sources import DEFAULT_BATCH, Source
from lightning_hacks.engine.observer import Observer
from lightning_hacks.engine.run import Run


class Evaluating(Observer):
    """Offers a `look` after each validation or, in a fit that has none, after each window."""

    def __init__(self, evaluator: Evaluator, budget: float, dirpath: str | os.PathLike[str] | None) -> None:
        self.evaluator, self.budget = evaluator, check_budget(budget)
        super().__init__(dirpath)

    def reset(self) -> None:
        self.evaluator.steps = ()
        self._looks = 0
        self._account = Budget(self.budget)

    def look(self, run: Run) -> None:
        """A moment during the fit at which all ranks can evaluate."""

    def close_window(self, run: Run) -> None:
        if not run.trainer.enable_validation and not run.alone:
            self.look(run)

    def after_eval(self, run: Run) -> None:
        if run.trainer.state.fn == "fit":
            self.look(run)

    def _affordable(self, run: Run, sources: Mapping[str, Source]) -> int | None:
        """The examples of each set that the budget has room for now, if any. Rank 0 decides."""
        step_size = getattr(run.trainer.train_dataloader, "batch_size", None) or DEFAULT_BATCH
        batch_size = self.evaluator.batch_size(sources.values(), self._account.most or FEWEST)
        most = self._account.take(run.batches, step_size, sources.values(), batch_size, run.trainer.world_size)
        most = run.gather(most)[0]
        self._looks += most is not None
        return most
