"""The weights that `EarlyStopping` keeps, and their dealings with Lightning's other callbacks."""

from typing import Any

from lightning.pytorch.utilities import rank_zero_warn

from lightning_hacks.control.stopping import model_state
from lightning_hacks.control.stopping.model_state import Weights
from lightning_hacks.watch import compat, shards


class BestWeights:
    """Up to two copies of the weights, on the host. Of a sharded model, rank 0 holds them and the others hold `{}`."""

    def __init__(self) -> None:
        self.best: Weights | None = None
        self.displaced: Weights | None = None
        """After a restore, the final weights: those that the optimizer's state belongs to."""
        self.validated: Weights | None = None
        """Those of the validation under way. By the time that its result is known, an average is swapped out again."""
        self._unranked_path: str | None = None

    def settle(self, trainer: Any, *, is_best: bool) -> None:
        if is_best:
            self.best = model_state.capture(trainer) if self.validated is None else self.validated
        self.validated = None

    def restore(self, trainer: Any, *, stopped: bool) -> bool:
        """Put the best weights in the model, and say whether that could be done."""
        self.validated = None
        # A finished `StochasticWeightAveraging` has just put in the weights that the whole run was for.
        if self.best is None or (not stopped and any(hasattr(each, "swa_end") for each in trainer.callbacks)):
            return False
        displaced = model_state.capture(trainer)
        if not _put(trainer, self.best):
            rank_zero_warn("The best weights were not restored: the model's structure has changed since then.")
            return False
        self.displaced = displaced
        return True

    def resume(self, trainer: Any) -> None:
        """Training goes on from a checkpoint. One that was saved after a restore must get its final weights back."""
        if self.displaced is not None:
            _put(trainer, self.displaced)
            self.displaced = None
        if self.best and not trainer.is_global_zero and shards.is_sharded(trainer.lightning_module):
            self.best = {}

    def prepare_evaluation(self, trainer: Any) -> None:
        """With no model passed, Lightning loads its "best" checkpoint: merely the latest, if nothing ranks them."""
        saver = trainer.checkpoint_callback
        self._unranked_path = getattr(saver, "best_model_path", None) if getattr(saver, "monitor", "") is None else None

    def replace_unranked(self, trainer: Any) -> bool:
        """Put the best weights in place of such a checkpoint's, and say whether that was done."""
        path, self._unranked_path = self._unranked_path, None
        return bool(path) and path == trainer.ckpt_path and self.best is not None and _put(trainer, self.best)


def _put(trainer: Any, weights: Weights) -> bool:
    """Load `weights` into the model, and say whether they fit it."""
    if not model_state.put_back(trainer, weights):
        return False
    for callback in trainer.callbacks:  # `WeightAveraging` saves and validates its own copy, even after the fit
        if (average := compat.averaged_model(callback)) is not None:
            model_state.load(average.module, weights)
    return True


def spare_checkpoints(trainer: Any) -> None:
    """Keep callbacks that save on an exception from saving on the next one."""
    for saver in trainer.checkpoint_callbacks:
        saver.on_exception = lambda *args, saver=saver: delattr(saver, "on_exception")
