"""Findings from before a resume. Each stands only if its check finds it again, or cannot be run again."""

from collections.abc import Collection, Iterable, Iterator

from lightning_hacks.core.findings import Check, Finding, Resolution, Verdict
from lightning_hacks.core.record import Record

# A check may pass at first and fire once it has seen more, so it gets twice the batches that it took, within these.
SOONEST, LATEST = 128, 4096


class Carried:
    def __init__(self, record: Record, step: int, followed: Collection[str]) -> None:
        """`followed` holds the codes whose findings an observer ends by itself, from its saved state."""
        self._step = step
        self._judged: set[str] = set()
        for finding in record.findings:
            finding.carried = finding.resolved_at is None and finding.code not in followed

    def review(
        self, record: Record, verdicts: Iterable[Verdict], batches: int, *, is_final: bool
    ) -> Iterator[Resolution]:
        """After the record has taken in `verdicts`: end the findings whose checks have had their turn."""
        waiting = [each for each in record.findings if each.carried]
        for verdict in verdicts if waiting else ():
            if isinstance(verdict, Finding) or (isinstance(verdict, Check) and verdict.status == "passed"):
                self._judged.add(verdict.code)
        voided = {each.code for each in record.checks if each.voided} if waiting else set()
        ended = [
            each
            for each in waiting
            if each.code in self._judged - voided
            and (is_final or batches >= min(max(2 * (each.step or 0), SOONEST), LATEST))
        ]
        # A symptom that cannot be checked again, such as the first loss, ends with its cause.
        codes = {each.code for each in ended}
        for finding in waiting:
            if finding in ended or (finding.caused_by in codes and finding.code not in self._judged):
                yield Resolution(finding.code, finding.subject, self._step)
