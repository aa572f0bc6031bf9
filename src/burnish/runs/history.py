"""`metrics.jsonl`: one object for each step."""

import json
import math
import os
from pathlib import Path

from burnish.errors import UserError
from burnish.runs.atomic import write_text, writing
from burnish.runs.migrations import upgrade_metric_name
from burnish.types import Metrics


class History:
    """A value that is not finite is stored as null, since JSON has no NaN, and read as NaN."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.records = _read(file) if file.exists() else []

    def record(self, metrics: Metrics) -> None:
        """Add a step's line, or replace it if it is the last. It is on disk when this returns."""
        if self.records and self.records[-1]["step"] == metrics["step"]:
            if _line(metrics) != _line(self.records[-1]):
                self._rewrite([*self.records[:-1], metrics])
            return
        with writing(self._file), self._file.open("a", encoding="utf-8") as file:
            file.write(_line(metrics))
            file.flush()
            os.fsync(file.fileno())
        self.records.append(metrics)

    def keep_until(self, step: int) -> None:
        self._rewrite([record for record in self.records if record["step"] <= step])

    def best_steps(self, count: int) -> list[int]:
        """The trained steps with the best held-out score. Of equals, the earlier comes first."""
        scored = [r for r in self.records if r["step"] and math.isfinite(merit(r))]
        return [int(r["step"]) for r in sorted(scored, key=lambda r: -merit(r))[:count]]

    def _rewrite(self, records: list[Metrics]) -> None:
        write_text(self._file, "".join(map(_line, records)))
        self.records = records


def merit(metrics: Metrics) -> float:
    """Higher is better. NaN if there was no evaluation."""
    return metrics.get("val/reward", -metrics.get("val/loss", math.nan))


def _line(metrics: Metrics) -> str:
    return json.dumps({k: v if math.isfinite(v) else None for k, v in metrics.items()}) + "\n"


def _read(file: Path) -> list[Metrics]:
    *lines, _torn = file.read_bytes().split(b"\n")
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
