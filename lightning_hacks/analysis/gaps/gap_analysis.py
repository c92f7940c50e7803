"""Human, train, train-dev, dev and test error, the gaps between them, and what to try next."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torchmetrics import Metric

from lightning_hacks.analysis.gaps.rules import gaps, mismatch, slices
from lightning_hacks.analysis.gaps.rules.human import best_baseline, check_baselines
from lightning_hacks.analysis.scoring.budget import Budget
from lightning_hacks.analysis.scoring.evaluating import Evaluating
from lightning_hacks.analysis.scoring.evaluator import Evaluator
from lightning_hacks.analysis.scoring.metrics import is_share
from lightning_hacks.analysis.scoring.outcomes import heads
from lightning_hacks.analysis.scoring.score import Score
from lightning_hacks.analysis.scoring.sets import Sets
from lightning_hacks.analysis.scoring.sources import Source, check_data, check_size
from lightning_hacks.analysis.transfer.drift import fingerprint
from lightning_hacks.core.findings import Finding, Skip, UsageError
from lightning_hacks.core.intervals import Level, spend
from lightning_hacks.engine.run import Run

_DETAILS = ("slices", "majority", "mismatch", "data_notes")


class GapAnalysis(Evaluating):
    """Says whether to work on bias, variance, data mismatch or the dev set.

    Args:
        human_level: The best known level, in the units of `metric`; without one, an error rate such as 0.01. Of a list
            or dict of baselines, the best counts.
        train_dev: A loader or data set of unseen examples from the training distribution. By default, what
            `train_dev_dataloader()` of the data module or module returns, if there is such a method.
        metric: A torchmetrics metric. By default, the error rate of a classifier and the loss of any other model.
        predict: `predict(module, batch) -> (preds, target)`, for a model whose steps do not show them.
        mode: Whether `metric` is better at its "min" or "max", if it does not say so itself.
        human_assumed: Marks the human level as an assumption in the report.
        human_size: The number of examples that the human level was measured on. Without it, the level counts as exact.
        clean_train: The training set without augmentation. By default, what `clean_train_dataloader()` returns.
        dev: The dev set. By default, the first validation loader.
        slices: Functions by name, each from a batch to one value per example, such as a mask or a group.
        train_size: The size of the fixed sample that training error is measured on.
        budget: The share of the fit's work that looks during the fit may add. The final weights are always scored.
        dirpath: The folder for the report.
    """

    rules = (*gaps.RULES.values(), mismatch.DEV_TEST_MISMATCH)

    def __init__(
        self,
        human_level: float | list[float] | dict[str, float] | None = None,
        train_dev: Any = None,
        metric: Metric | None = None,
        predict: Callable[[Any, Any], Any] | None = None,
        *,
        mode: Literal["min", "max"] | None = None,
        human_assumed: bool = False,
        human_size: int | None = None,
        clean_train: Any = None,
        dev: Any = None,
        slices: dict[str, Callable[[Any], Any]] | None = None,
        train_size: int = 5000,
        budget: float = 0.05,
        dirpath: str | os.PathLike[str] | None = None,
    ) -> None:
        self.given, self.train_size = {"dev": dev, "train": clean_train, "train_dev": train_dev}, train_size
        super().__init__(Evaluator(metric, predict, mode, slices), budget, dirpath)
        for name, data in {"dev": dev, "clean_train": clean_train, "train_dev": train_dev}.items():
            check_data(name, data)
        check_size("train_size", train_size)
        check_size("human_size", 1 if human_size is None else human_size)
        self.baselines = {} if human_level is None else check_baselines(human_level)
        for level in self.baselines.values() if metric is None or human_size or is_share(metric) else ():
            if not 0 <= level <= 1:
                other = " For other units, pass a metric." if metric is None else ""
                raise ValueError(f"human_level is a rate from 0 to 1, such as 0.01 for 1%, not {level:g}.{other}")
        self.human_assumed, self.human_size = human_assumed, human_size

    def reset(self) -> None:
        super().reset()
        self._sets = Sets(self.given, self.train_size)
        self._result: gaps.Gaps | None = None
        self._heads: dict[bool, int] = {}
        """The number of predictions with a loss each, by whether the step is the training step."""

    def state_dict(self) -> dict[str, Any]:
        return {"looks": self._looks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._looks = state_dict["looks"]

    def begin(self, run: Run) -> None:
        self._account, self._sets, self.evaluator.steps = Budget(self.budget), Sets(self.given, self.train_size), ()
        self._result = None
        self._sets.find_for_fit(run)
        if self._sets.sources():
            self._prepare(run)

    def before_batch(self, run: Run) -> None:
        self._sets.keep("train", run)
        if run.batches == 1:
            run.watch(self)

    def after_step(self, run: Run) -> None:
        with run.attempt():
            self._heads[run.stage == "train"] = heads(run.recording(), run.task())

    after_eval_step = after_step

    def before_eval_batch(self, run: Run) -> None:
        if run.dataloader_idx == 0 and run.stage == "test":
            self._sets.watch_test(run)
        elif run.dataloader_idx == 0 and run.stage == "val" and run.trainer.state.fn == "fit":
            self._sets.keep("dev", run)
            if False not in self._heads:
                self._heads[False] = 0
                run.watch(self)

    def look(self, run: Run) -> None:
        """Bias and variance are faults of the finished model, so only a mismatch is announced this early."""
        sources = self._prepare(run)
        if most := self._affordable(run, sources):
            scores = self.evaluator.scores(run, sources, most)
            result = self._judge(run, _levels(scores), {"final": False}, spend(gaps.TAIL, self._looks))
            run.report(v for v in result.verdicts() if isinstance(v, Finding) and v.code == gaps.DATA_MISMATCH.code)

    def finish(self, run: Run) -> None:
        if run.trainer.reload_dataloaders_every_n_epochs:
            self._sets.find_for_fit(run)
        scores = self.evaluator.scores(run, self._prepare(run), detail=True)
        details = self._details(run, scores) | {"weights": run.gather(fingerprint(run.module))[0], "final": True}
        run.report(self._judge(run, _levels(scores), details).verdicts())
        run.report(mismatch.DEV_TEST_MISMATCH.skipped(gaps.NEEDS_TEST))

    def after_eval(self, run: Run) -> None:
        super().after_eval(run)
        if run.stage == "test":
            self._test(run)

    def describe(self, run: Run) -> None:
        """Causes are linked only once the findings are on record, which is after the gaps were judged."""
        if self._result and run.record.gaps:
            self._result.blame(run.record.findings)
            run.record.gaps |= {"advice": self._result.advice, "summary": str(self._result)}

    def _test(self, run: Run) -> None:
        """The fit's levels stand if the weights are the same. Otherwise the sets that are at hand are scored again."""
        self._sets.find_for_test(run)
        sources, known, weights = self._prepare(run), run.record.gaps or {}, run.gather(fingerprint(run.module))[0]
        if "test" not in sources:
            raise Skip("the test step fetches its own batches")
        same = math.isclose(known.get("weights") or math.nan, weights, rel_tol=1e-12)
        same = same and known["metric"] == self.evaluator.scale.name
        if known and not same and "dev" not in sources:
            raise Skip("the weights under test are not those of the fit's report, and there is no dev set: pass dev")
        wanted = {name: each for name, each in sources.items() if not same or name in ("dev", "test")}
        scores = self.evaluator.scores(run, wanted, detail=True)
        levels = {name: Level(**each) for name, each in known["estimates"].items() if name != "human"} if same else {}
        details = {key: known.get(key) for key in _DETAILS} if same else self._details(run, scores)
        result = self._judge(run, levels | _levels(scores), details | {"weights": weights, "final": True})
        # A finding stands when the sets behind it are out of reach.
        run.report(each for each in result.verdicts() if each.code in result.gaps or "train" in result.levels)
        dev = scores["dev"].features if "dev" in scores else None
        run.report(mismatch.dev_test_mismatch(mismatch.separate(dev, scores["test"].features)))

    def _prepare(self, run: Run) -> dict[str, Source]:
        evaluator, sources = self.evaluator, self._sets.sources()
        if not sources:
            raise Skip("the steps fetch their own batches: pass clean_train and dev")
        if not evaluator.steps:
            evaluator.calibrate(run.module, sources.values())
        human, scale = self._human(), evaluator.scale
        if human and evaluator.guessing is not None and scale.sign * (human.value - evaluator.guessing) > 0:
            raise UsageError(
                f"human_level={human.value:g} is worse than guessing, whose {scale.name} is {evaluator.guessing:.2g}. "
                f"Are accuracy and error mixed up? The level is in units of {scale.name}: try {1 - human.value:g}."
            )
        return sources

    def _human(self) -> Level | None:
        """Without a metric the human level is an error rate, which says nothing of a loss."""
        if not self.baselines or (self.evaluator.metric is None and not self.evaluator.classifies):
            return None
        return Level(
            best_baseline(self.baselines, higher_is_better=self.evaluator.higher_is_better)[1], self.human_size
        )

    def _details(self, run: Run, scores: Mapping[str, Score]) -> dict[str, Any]:
        details: dict[str, Any] = {"slices": [], "majority": None, "mismatch": None}
        if dev := scores.get("dev"):
            details |= {"slices": slices.worst_first(dev), "majority": slices.majority_error(dev)}
            unseen = scores.get("train_dev")  # not train itself, whose features differ by having been fitted
            if unseen and (separation := mismatch.separate(unseen.features, dev.features)):
                details["mismatch"] = {"auc": separation.auc, "examples": slices.least_alike(dev, separation)}
        return details | {"data_notes": run.gather(self._data_notes(run, dev))[0]}

    def _data_notes(self, run: Run, dev: Score | None) -> list[str]:
        notes = []
        for name, source in self._sets.sources().items():
            if source.is_augmented():
                remedy = "clean_train" if name == "train" else name
                notes.append(f"Augmentation inflates the {gaps.label(name)} error: pass a clean view as {remedy}.")
            if source.indices is None:
                notes.append(f"The {gaps.label(name)} set cannot be sampled, so it is scored on its first batches.")
        if 0 < run.trainer.fit_loop.epoch_loop.batch_progress.total.ready < run.trainer.num_training_batches < math.inf:
            notes.append("The fit ended within its first epoch, so part of the train sample was never trained on.")
        evaluator, count = self.evaluator, self._heads.get(False) or self._heads.get(True, 1)
        if count > 1 and evaluator.predict is None and (evaluator.classifies or evaluator.metric is not None):
            notes.append(f"The step has {count} predictions with a loss each, and one is scored: choose with predict.")
        if self.evaluator.slices and dev and not dev.slices:
            notes.append("The slices are left out, because the step's result is not known example by example.")
        return notes

    def _judge(self, run: Run, levels: dict[str, Level], details: dict[str, Any], tail: float = gaps.TAIL) -> gaps.Gaps:
        human = self._human()
        self._result = result = gaps.judge(levels | ({"human": human} if human else {}), self.evaluator.scale, tail)
        if self.baselines and not human:
            reason = "human_level is an error rate, and this model is measured by its loss: pass a metric"
            result.skipped[gaps.AVOIDABLE_BIAS.code] = reason
            result.notes.append(f"Avoidable bias is unknown: {reason}.")
        if human and len(self.baselines) > 1:
            name, _ = best_baseline(self.baselines, higher_is_better=self.evaluator.higher_is_better)
            result.notes.append(f"The human level is the best of {len(self.baselines)} baselines ({name}).")
        if human and self.human_assumed:
            result.notes.append("The human level is an assumption, not a measurement.")
        result.notes += details.get("data_notes") or []
        if gaps.DATA_MISMATCH.code not in result.verdict:
            details = details | {"mismatch": None}
        elif details.get("mismatch"):
            result.notes.append(mismatch.whereabouts(**details["mismatch"]))
        run.record.gaps = result.to_dict() | details | {"human_assumed": self.human_assumed, "step": run.step}
        run.scalars({f"hacks/gaps/{name}": level.value for name, level in result.levels.items()})
        return result


def _levels(scores: Mapping[str, Score]) -> dict[str, Level]:
    return {name: score.level for name, score in scores.items()}
