"""Tracks a run's symptoms across steps, so that each is reported once.

A live run and its report both use this, and so get the same findings.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.config.schema import Config
from burnish.telemetry.symptoms import RULES, RunHistory, Symptom, overfitting
from burnish.types import Metrics

_MERGE_WINDOW_STEPS = 50
"""A symptom that returns within this many steps counts as the same finding."""


@dataclass
class Finding:
    """A symptom, with the first and last steps at which it was seen."""

    symptom: Symptom
    """The symptom as it was most recently seen."""
    first: int
    last: int
    ongoing: bool = True

    def __str__(self) -> str:
        title, evidence, remedy = self.symptom
        return f"{title}. {evidence} {remedy}"


class DiagnosisTracker:
    """Applies the rules in `symptoms.py` to each step's metrics, and collects the findings."""

    def __init__(self, config: Config) -> None:
        self.findings: list[Finding] = []
        self._history = RunHistory(config)
        self._latest_by_rule: dict[str, Finding] = {}

    def catch_up(self, records: Sequence[Metrics]) -> list[Finding]:
        """Process the unseen `records` of the run so far. Returns new findings that still hold."""
        known = len(self.findings)
        for record in records[len(self._history.records) :]:
            self._add(record)
        return [finding for finding in self.findings[known:] if finding.ongoing]

    def _add(self, record: Metrics) -> None:
        self._history.add(record)
        step = int(record["step"])
        for rule in RULES:
            if rule is overfitting and "val/reward" not in record:
                continue  # Without a new evaluation, the finding stays as it was.
            symptom, finding = rule(self._history), self._latest_by_rule.get(rule.__name__)
            same_title = finding and symptom and finding.symptom.title == symptom.title
            if (
                finding
                and symptom
                and same_title
                and (finding.ongoing or step - finding.last <= _MERGE_WINDOW_STEPS)
            ):
                finding.symptom, finding.last, finding.ongoing = symptom, step, True
                continue
            if finding:
                finding.ongoing = False
            if symptom:
                self._latest_by_rule[rule.__name__] = Finding(symptom, step, step)
                self.findings.append(self._latest_by_rule[rule.__name__])
