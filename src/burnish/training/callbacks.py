"""Calls the user's callbacks after a step, an evaluation and a save."""

import time
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from burnish.config.schema import Config
from burnish.errors import BrokenComponent
from burnish.plugins.finding import PassedObjects
from burnish.plugins.hook import Hook
from burnish.runs.folder import RunFolder
from burnish.runs.formats import EVALS, ROLLOUTS, STOPPED, step_name
from burnish.runs.tables import read_table
from burnish.types import Metrics

_ARGUMENTS = ("step", "metrics", "history", "run_dir", "stop")
_TABLES = {"on_step_end": ROLLOUTS, "on_evaluate": EVALS}
"""For each event, the folder of the table that its callbacks receive as `rollouts`."""


class Callbacks:
    """The user's callbacks, grouped by event.

    This object does not track which callbacks have run. The metric `time/EVENT` in a step's metrics
    records that, so a resumed run does not repeat them.
    """

    def __init__(self, config: Config, given: PassedObjects) -> None:
        self._tables = {} if config.algorithm.offline else _TABLES
        self._by_event: dict[str, list[Hook]] = {}
        for event, entries in config.callbacks.by_event.items():
            arguments = [*_ARGUMENTS]
            arguments += ["rollouts"] if event in self._tables else []
            arguments += ["checkpoint"] if event == "on_save" else []
            self._by_event[event] = [
                Hook(f"callbacks.{event}", x.name, x.options, given, arguments) for x in entries
            ]

    @property
    def hooks(self) -> list[Hook]:
        return [hook for hooks in self._by_event.values() for hook in hooks]

    def are_due(self, event: str, metrics: Metrics) -> bool:
        """Whether `event` has callbacks that have not yet run for the step of `metrics`."""
        return event in self._by_event and f"time/{event}" not in metrics

    def call(self, event: str, metrics: Metrics, folder: RunFolder) -> Metrics:
        """Call the callbacks of `event` in order. Returns the metrics to add to the step's."""
        started, step, added = time.perf_counter(), int(metrics["step"]), Metrics()

        def stop() -> None:
            added[STOPPED] = 1

        for hook in self._by_event[event]:
            offered: dict[str, Any] = {"metrics": metrics | added}
            if hook.takes("history"):
                offered["history"] = [dict(x) for x in folder.history.records if x["step"] < step]
            if hook.takes("rollouts") and event in self._tables:
                file = folder.path / self._tables[event] / f"{step_name(step)}.parquet"
                offered["rollouts"] = read_table(file)
            if event == "on_save":
                offered["checkpoint"] = folder.checkpoints.path(step)
            result = hook.call(step=step, run_dir=folder.path, stop=stop, **offered)
            added |= _read_metrics(hook, result, [*metrics, *added])
        return added | {f"time/{event}": time.perf_counter() - started}


def _read_metrics(hook: Hook, result: Any, taken: Sequence[str]) -> Metrics:
    """Convert a callback's return value to `callback/` metrics. A name in `taken` is an error."""
    if not isinstance(result, Mapping | None):
        raise BrokenComponent(
            f"{hook.where} returned a value of type `{type(result).__name__}`. A callback returns "
            "a dict of metrics, or None. To stop the run, take the argument `stop` and call it."
        )
    metrics = Metrics()
    for key, value in (result or {}).items():
        # A NumPy or PyTorch scalar has no dimensions.
        if not (isinstance(value, Real) or getattr(value, "ndim", None) == 0):
            raise BrokenComponent(
                f"{hook.where} returned the metric `{key}`, which is not a number."
            )
        if (name := f"callback/{key}") in taken:
            raise BrokenComponent(
                f"{hook.where} returned the metric `{key}`, which a callback has already returned "
                "in this step. Give it another name."
            )
        metrics[name] = float(value)
    return metrics
