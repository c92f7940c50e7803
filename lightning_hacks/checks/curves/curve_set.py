"""All the curves of one run. `LossMonitor` and `diagnose` differ only in where they get the points."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_hacks.checks.curves.rules.context import Chance, Context
from lightning_hacks.checks.curves.rules.overfitting import OVERFITTING
from lightning_hacks.checks.curves.rules.streams import Training, Validation
from lightning_hacks.checks.curves.rules.summary import STEP, points
from lightning_hacks.core.findings import Verdict
from lightning_hacks.core.record import plain


class CurveSet:
    """The verdicts depend on the points alone, not on how they are split among calls of `push`."""

    def __init__(self) -> None:
        self.losses: dict[str, Training] = {}
        self.val: Validation | None = None
        self.monitored: dict[str, Validation] = {}
        """Further metrics, which are drawn and not judged."""

    def follow(self, context: Context) -> None:
        """Add a training loss, or update what is known of one. The first is compared with validation."""
        self.losses.setdefault(context.name, Training()).context = context
        self._link()

    def validate(self, name: str, mode: str) -> Validation:
        """Name the validation metric."""
        self.val = Validation(name=name, sign=1 if mode == "min" else -1)
        self._link()
        return self.val

    def draw(self, name: str, step: int, value: float) -> None:
        """Take the next value of a metric that another callback monitors, unless it is drawn already."""
        if self.val and self.val.name == name:
            return
        metric = self.monitored.setdefault(name, Validation(name=name))
        if step > metric.notes.get("step", -1):
            metric.notes["step"] = step
            metric.push(points([step], [value]))

    def push(self, losses: Mapping[str, np.ndarray], val: np.ndarray | None = None) -> list[Verdict]:
        """Take the next points of each curve. At one step, training comes before validation."""
        verdicts: list[Verdict] = []
        rest, val = dict(losses), points() if val is None else val
        while self.val and val.shape[1]:
            block, val = val[:, : self.val.curve.missing], val[:, self.val.curve.missing :]
            for name, new in rest.items():
                cut = new[STEP].searchsorted(block[STEP, -1], side="right")
                verdicts += self.losses[name].push(new[:, :cut])
                rest[name] = new[:, cut:]
            verdicts += self.val.push(block)
        for name, new in rest.items():
            verdicts += self.losses[name].push(new)
        return verdicts

    def ending(self, *, validates: bool = False) -> list[Verdict]:
        """The verdicts on the points still pending, and the status of every check, if the run ends here."""
        verdicts = [each for loss in self.losses.values() or [Training()] for each in loss.ending()]
        skip = OVERFITTING.skipped if validates else OVERFITTING.not_applicable
        return verdicts + (self.val.ending() if self.val else [skip("no validation metric")])

    def checks(self) -> list[Verdict]:
        return [each for stream in (*self.losses.values(), self.val) if stream for each in stream.checks()]

    def charts(self) -> dict[str, dict[str, Any]]:
        """The `curves` section of the report."""
        charts = {
            name: {"kind": "train", **loss.chart(), "chance": loss.context.chance} for name, loss in self.losses.items()
        }
        if self.val:
            charts[self.val.name] = {"kind": "val", **self.val.chart(), "chance": None}
        for name, metric in self.monitored.items():
            charts.setdefault(name, {"kind": "monitored", **metric.chart(), "chance": None})
        if rates := next((loss.rates() for loss in self.losses.values()), None):
            charts.setdefault("lr", {"kind": "lr", **rates, "chance": None})
        return charts

    def state(self) -> dict[str, Any]:
        losses = {name: {"context": plain(vars(loss.context)), **loss.state()} for name, loss in self.losses.items()}
        val = self.val and {"name": self.val.name, "mode": "min" if self.val.sign > 0 else "max", **self.val.state()}
        monitored = {name: metric.state() for name, metric in self.monitored.items()}
        return {"losses": losses, "val": val, "monitored": monitored}

    @classmethod
    def restore(cls, state: dict[str, Any]) -> "CurveSet":
        curves = cls()
        for name, stored in state["losses"].items():
            chances = [Chance(*each) for each in stored["context"]["chances"]]
            curves.follow(Context(**stored["context"] | {"chances": chances}))
            curves.losses[name].load(stored)
        if stored := state["val"]:
            curves.validate(stored["name"], stored["mode"]).load(stored)
        for name, stored in state.get("monitored", {}).items():
            curves.monitored.setdefault(name, Validation(name=name)).load(stored)
        curves._link()
        return curves

    def _link(self) -> None:
        main = next((loss for loss in self.losses.values() if not loss.context.adversarial), None)
        if self.val and main:
            main.val, self.val.train = self.val.curve, main.curve
