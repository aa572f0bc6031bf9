"""Reads and writes `metrics.jsonl`, which has one JSON object for each step."""

import json
import math
import os
from bisect import bisect
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from burnish.errors import UserError
from burnish.runs.atomic import write_text, writing
from burnish.runs.code_changes import CodeChange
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
        """The records from `first_step` on. A parent's scores may come from another reward."""
        return [record for record in self.records if record["step"] >= self.first_step]

    @property
    def grading_change(self) -> CodeChange | None:
        """The last change of code that affects the scores, if there was one."""
        return next((x for x in reversed(self.code_changes) if x.affects_scores), None)

    @property
    def comparable_records(self) -> list[Metrics]:
        """The records that the run's latest code graded, whose scores can be compared.

        The first record is of the step of the code change, or else of `first_step`. It keeps only
        its validation metrics, and loses those too if the earlier code computed them.
        """
        change = self.grading_change
        start = change.step if change else self.first_step
        kept = ("step",) if change and change.was_evaluated else ("step", "val/")
        return [
            {k: v for k, v in x.items() if k.startswith(kept)} if x["step"] == start else x
            for x in self.records
            if x["step"] >= start
        ]

    def record(self, metrics: Metrics) -> None:
        """Write a step's metrics to disk. If the last record has the same step, it is replaced."""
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

        One version's scores say nothing about another's, so all of these checkpoints are kept.
        """
        changes = [change for change in self.code_changes if change.affects_scores]
        first_steps = [change.step + change.was_evaluated for change in changes]
        versions = groupby(self.own_records, lambda x: bisect(first_steps, x["step"]))
        return [step for _, records in versions for step in _best_steps(list(records), count)]

    def rewrite(self, records: list[Metrics]) -> None:
        """Replace all the records."""
        write_text(self._file, "".join(map(_format_line, records)))
        self.records = records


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
