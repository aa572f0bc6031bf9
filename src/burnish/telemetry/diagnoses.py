"""Following a run's symptoms from step to step. A live run and its report get the same findings."""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.config.schema import Config
from burnish.telemetry.symptoms import RULES, RunHistory, Symptom, overfitting
from burnish.types import Metrics

_QUIET_STEPS = 50
"""A symptom that comes back sooner than this is the same finding."""


@dataclass
class Finding:
    symptom: Symptom
    """As it last was."""
    first: int
    last: int
    """The steps at which it showed."""
    ongoing: bool = True

    def __str__(self) -> str:
        title, evidence, remedy = self.symptom
        return f"{title}. {evidence} {remedy}"


class DiagnosisTracker:
    def __init__(self, config: Config) -> None:
        self.findings: list[Finding] = []
        self._past = RunHistory(config)
        self._newest: dict[str, Finding] = {}

    def catch_up(self, records: Sequence[Metrics]) -> list[Finding]:
        """Takes all of a run's records so far. Gives what is new since last time, and still so."""
        known = len(self.findings)
        for record in records[len(self._past.records) :]:
            self._add(record)
        return [finding for finding in self.findings[known:] if finding.ongoing]

    def _add(self, record: Metrics) -> None:
        self._past.add(record)
        step = int(record["step"])
        for rule in RULES:
            if rule is overfitting and "val/reward" not in record:  # it stands as it was
                continue
            symptom, finding = rule(self._past), self._newest.get(rule.__name__)
            alike = finding and symptom and finding.symptom.title == symptom.title
            if (
                finding
                and symptom
                and alike
                and (finding.ongoing or step - finding.last <= _QUIET_STEPS)
            ):
                finding.symptom, finding.last, finding.ongoing = symptom, step, True
                continue
            if finding:
                finding.ongoing = False
            if symptom:
                self._newest[rule.__name__] = Finding(symptom, step, step)
                self.findings.append(self._newest[rule.__name__])
