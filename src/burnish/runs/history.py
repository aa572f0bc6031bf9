"""Reads and writes `metrics.jsonl`, which has one JSON object for each step."""

import json
import math
import os
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from burnish.errors import UserError
from burnish.redaction import redact_names
from burnish.runs.atomic import write_text, writing
from burnish.runs.code_changes import CodeChange, number_versions
from burnish.runs.migrations import upgrade_metric_name
from burnish.types import Metrics


class History:
    """A run's metrics, in memory and on disk.

    JSON has no NaN, so a non-finite value is stored as null and read back as NaN.
    """

    def __init__(self, file: Path, first_step: int = 0) -> None:
        self._file = file
        self.records = _read(file) if file.exists() else []
        self.first_step = first_step
        """The step that the run starts from. A fork's earlier records are its parent's."""
        self.code_changes: list[CodeChange] = []

    @property
    def own_records(self) -> list[Metrics]:
        """The records from `first_step` on.

        This leaves out a fork's inherited records, whose scores may come from another reward.
        """
        return [record for record in self.records if record["step"] >= self.first_step]

    @property
    def grading_changes(self) -> list[CodeChange]:
        """The changes of code that affect the scores."""
        return [change for change in self.code_changes if change.affects_scores]

    @property
    def comparable_records(self) -> list[Metrics]:
        """The records whose scores can be compared, because the run's latest code graded them.

        If the code changed between a step's training and its evaluation, the record keeps only the
        training metrics or only the `val/` metrics, whichever the latest code graded. The record of
        `first_step` keeps only its `val/` metrics.
        """
        changes = self.grading_changes
        start = changes[-1].step if changes else self.first_step
        latest, records = number_versions(changes)[-1], []
        for record, trained_by, evaluated_by in self._with_versions():
            training = trained_by == latest and record["step"] > self.first_step
            evaluation = evaluated_by == latest
            if training and evaluation:
                records.append(record)
            elif training or evaluation or record["step"] == start:
                kept = (k for k in record if (evaluation if k.startswith("val/") else training))
                records.append({name: record[name] for name in ("step", *kept)})
        return records

    @property
    def earlier_records(self) -> list[Metrics]:
        """The steps that this run trained before its `comparable_records` begin."""
        start = next((record["step"] for record in self.comparable_records), 0)
        return [record for record in self.records if self.first_step < record["step"] <= start]

    def record(self, metrics: Metrics) -> None:
        """Write a step's metrics to disk. If the last record has the same step, it is replaced."""
        metrics = redact_names(metrics)
        if self.records and self.records[-1]["step"] == metrics["step"]:
            if _format_line(metrics) != _format_line(self.records[-1]):
                self.rewrite([*self.records[:-1], metrics])
            return
        with writing(self._file), self._file.open("a", encoding="utf-8") as file:
            file.write(_format_line(metrics))
            file.flush()
            os.fsync(file.fileno())
        self.records.append(metrics)

    def keep_until(self, step: int) -> None:
        """Delete the records of all steps after `step`."""
        self.rewrite([record for record in self.records if record["step"] <= step])

    def best_steps(self, count: int) -> list[int]:
        """Return the `count` trained steps with the best comparable validation score."""
        return _best_steps(self.comparable_records, count)

    def best_steps_by_code(self, count: int) -> list[int]:
        """Return the `count` best steps for each version of the grading code that the run has had.

        Scores from different versions cannot be compared, so each version's best checkpoints are
        kept.
        """
        by_version = defaultdict[int, list[Metrics]](list)
        for record, _, evaluated_by in self._with_versions():
            by_version[evaluated_by].append(record)
        return [step for records in by_version.values() for step in _best_steps(records, count)]

    def rewrite(self, records: list[Metrics]) -> None:
        """Replace all the records."""
        write_text(self._file, "".join(map(_format_line, records)))
        self.records = records

    def _with_versions(self) -> Iterator[tuple[Metrics, int, int]]:
        """Yield each of `own_records`, with the code versions that trained and evaluated it."""
        changes = self.grading_changes
        versions = number_versions(changes)
        first_trained = [change.step + 1 for change in changes]
        first_evaluated = [change.step + change.was_evaluated for change in changes]
        for record in self.own_records:
            trained, evaluated = (
                bisect(x, record["step"]) for x in (first_trained, first_evaluated)
            )
            yield record, versions[trained], versions[evaluated]


def validation_score(metrics: Metrics) -> float:
    """Return the validation reward, or else minus the validation loss. NaN without either."""
    return metrics.get("val/reward", -metrics.get("val/loss", math.nan))


def _best_steps(records: Sequence[Metrics], count: int) -> list[int]:
    """Rank the trained steps by their validation scores. The earlier step wins a tie."""
    scored = [r for r in records if r["step"] and math.isfinite(validation_score(r))]
    return [int(r["step"]) for r in sorted(scored, key=lambda r: -validation_score(r))[:count]]


def _format_line(metrics: Metrics) -> str:
    return json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()}) + "\n"


def _read(file: Path) -> list[Metrics]:
    *lines, _incomplete = file.read_bytes().split(b"\n")
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = {
                upgrade_metric_name(name): math.nan if value is None else value + 0
                for name, value in json.loads(line).items()
            }
            records.append(record | {"step": int(record["step"])})
        except (ValueError, KeyError, AttributeError, TypeError, OverflowError, RecursionError):
            raise UserError(f"{file}, line {number} is damaged. Delete that line.") from None
    return records
