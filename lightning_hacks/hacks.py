"""Every observer in one line."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from lightning_hacks.analysis.samples.sample_logger import SampleLogger
from lightning_hacks.checks.curves.loss_monitor import LossMonitor
from lightning_hacks.checks.data.data_audit import DataAudit
from lightning_hacks.checks.inputs.batch_inspector import BatchInspector
from lightning_hacks.checks.layers.layer_monitor import LayerMonitor
from lightning_hacks.checks.ranks.rank_check import RankCheck
from lightning_hacks.checks.wiring.model_probe import ModelProbe
from lightning_hacks.core.catalog import catalog
from lightning_hacks.core.findings import SEVERITIES, Finding, FindingError, unknown
from lightning_hacks.engine.observer import Observer
from lightning_hacks.engine.recorder import Recorder
from lightning_hacks.engine.run import Run

MEMBERS = (BatchInspector, DataAudit, ModelProbe, LayerMonitor, LossMonitor, SampleLogger, RankCheck)


class Hacks(Observer):
    """Every check, with no configuration. To give one member options, add it to the Trainer beside this.

    Args:
        dirpath: The folder for `report.json` and `report.html`. By default, `hacks/` in the logger's folder.
        ignore: Findings to drop, each as `"code"` or `"code:subject"`. A layer's name covers the layers inside it.
        fail_on: Codes or severities that end the run with a `FindingError` on every rank. A severity covers worse ones.
    """

    def __init__(
        self,
        dirpath: str | os.PathLike[str] | None = None,
        ignore: Sequence[str] | str = (),
        fail_on: Sequence[str] | str = (),
    ) -> None:
        super().__init__(dirpath)
        self.ignore, self.fail_on = ([names] if isinstance(names, str) else list(names) for names in (ignore, fail_on))
        _require([entry.partition(":")[0] for entry in self.ignore], "code in ignore", [*catalog()])
        _require(self.fail_on, "code or severity in fail_on", [*catalog(), *SEVERITIES])

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        recorder = Recorder.of(trainer)
        for kind in MEMBERS:
            if not any(isinstance(each, kind) for each in (*trainer.callbacks, *recorder.members)):
                recorder.members.append(kind())
        for member in recorder.members:
            member.quiet = True
            member.setup(trainer, pl_module, stage)

    def screen(self, finding: Finding) -> bool:
        name = f"{finding.code}:{finding.subject}"
        return not any(entry in (finding.code, name) or name.startswith(f"{entry}.") for entry in self.ignore)

    def act(self, run: Run, news: list[Finding]) -> None:
        for finding in sorted(news, key=lambda each: each.caused_by is not None):
            if {finding.code, *SEVERITIES[SEVERITIES.index(finding.severity) :]} & set(self.fail_on):
                raise FindingError(f"{finding.code} at step {finding.step}: {finding.message} {finding.fix}")


def _require(names: Iterable[str], kind: str, valid: list[str]) -> None:
    for name in names:
        if name not in valid:
            raise ValueError(unknown(kind, name, valid))
