"""A line for each step, and on a terminal a live bar below them."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from statistics import fmean
from typing import Self

from rich import progress as bars
from rich.console import Console

from burnish.config.schema import TrainConfig
from burnish.telemetry.labels import evaluation_label
from burnish.telemetry.monitor import Sink
from burnish.types import Metrics

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, console: Console, config: TrainConfig, sinks: Sequence[Sink] = ()) -> None:
        """`sinks` are handed each step's metrics too."""
        self._config, self._sinks = config, sinks
        self._step_seconds: deque[float] = deque(maxlen=5)
        self._eval_seconds = 0.0
        self._latest: dict[str, str] = {}
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description:10}"),
            bars.BarColumn(bar_width=10),
            bars.TextColumn("{task.fields[summary]}"),
            console=console,
            refresh_per_second=4,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_interactive,
        )
        self._task = self._bar.add_task("", total=config.steps, summary="")

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def doing(self, what: str) -> None:
        self._bar.update(self._task, description=what)

    def report(self, metrics: Metrics) -> None:
        for sink in self._sinks:
            sink(metrics)
        step, figures = int(metrics["step"]), dict[str, str]()
        self._eval_seconds = metrics.get("time/eval", self._eval_seconds)
        if "time/step" in metrics:
            self._step_seconds.append(metrics["time/step"])
        figures |= _figures(metrics)
        if "time/step" in metrics:
            tokens = metrics.get("tokens/generated") or metrics.get("tokens/trained", 0)
            figures["speed"] = f"{tokens / metrics['time/step']:.0f} tokens/s"
            figures["left"] = f"{timedelta(seconds=round(self._seconds_left(step)))} left"
        if figures:
            log.info("step %d/%d  %s", step, self._config.steps, "  ".join(figures.values()))
        self._latest |= figures
        self._bar.update(self._task, completed=step, summary="  ".join(self._latest.values()))

    def _seconds_left(self, step: int) -> float:
        steps, every = self._config.steps, self._config.eval_every
        if step >= steps:
            return 0
        evaluations = 1 + ((steps - 1) // every - step // every if every else 0)
        return (steps - step) * fmean(self._step_seconds) + evaluations * self._eval_seconds


def _figures(metrics: Metrics) -> dict[str, str]:
    """Those that say whether it is learning."""
    kind = evaluation_label(metrics)
    score = kind if kind == "held-out" else f"{kind} score"
    names = {"reward/mean": "reward", "teacher_kl": "teacher KL", "val/reward": score}
    if "tokens/generated" not in metrics:
        names |= {"loss": "loss", "accuracy": "accuracy", "val/loss": f"{kind} loss"}
    if "teacher_kl" in metrics and math.isnan(metrics["reward/mean"]):
        del names["reward/mean"]
    return {
        label: f"{label} {metrics[name]:.3f}{_caveat(metrics, name.partition('/')[0])}"
        for name, label in names.items()
        if name in metrics
    }


def _caveat(metrics: Metrics, prefix: str) -> str:
    """What a mean reward would otherwise hide."""
    notes = []
    if failed := metrics.get(f"{prefix}/failed"):
        notes.append(f"{failed:.0f} not judged")
    if late := metrics.get(f"{prefix}/timed_out"):
        notes.append(f"{late:.0f} out of time")
    if metrics.get(f"{prefix}/flat_groups") == 1:
        notes.append("every group flat")
    return f" ({', '.join(notes)})" if notes else ""
