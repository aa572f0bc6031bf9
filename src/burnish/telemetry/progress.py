"""Progress output: a log line for each step and, on a terminal, a live progress bar."""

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
from burnish.redaction import redact_names
from burnish.telemetry.console import evaluation_label
from burnish.telemetry.monitor import Sink
from burnish.types import Metrics

log = logging.getLogger(__name__)


class Progress:
    """Shows each step's main metrics and the time left, and forwards all metrics to `sinks`."""

    def __init__(self, console: Console, config: TrainConfig, sinks: Sequence[Sink] = ()) -> None:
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

    def set_phase(self, phase: str) -> None:
        """Show the current phase, such as "sampling", next to the progress bar."""
        self._bar.update(self._task, description=phase)

    def report(self, metrics: Metrics) -> None:
        for sink in self._sinks:
            sink(redact_names(metrics))
        step, fields = int(metrics["step"]), _format_headline_metrics(metrics)
        self._eval_seconds = metrics.get("time/eval", self._eval_seconds)
        if "time/step" in metrics:
            self._step_seconds.append(metrics["time/step"])
            tokens = metrics.get("tokens/generated") or metrics.get("tokens/trained", 0)
            fields["speed"] = f"{tokens / metrics['time/step']:.0f} tokens/s"
            left = 0 if "stopped" in metrics else self._seconds_left(step)
            fields["left"] = f"{timedelta(seconds=round(left))} left"
        if fields:
            log.info("step %d/%d  %s", step, self._config.steps, "  ".join(fields.values()))
        self._latest |= fields
        self._bar.update(self._task, completed=step, summary="  ".join(self._latest.values()))

    def _seconds_left(self, step: int) -> float:
        steps, every = self._config.steps, self._config.eval_every
        if step >= steps:
            return 0
        evaluations = 1 + ((steps - 1) // every - step // every if every else 0)
        return (steps - step) * fmean(self._step_seconds) + evaluations * self._eval_seconds


def _format_headline_metrics(metrics: Metrics) -> dict[str, str]:
    """Format the metrics that show whether the model is learning, by label."""
    kind = evaluation_label(metrics)
    score = kind if kind == "held-out" else f"{kind} score"
    names = {"reward/mean": "reward", "teacher_kl": "teacher KL", "val/reward": score}
    if "tokens/generated" not in metrics:
        names |= {"loss": "loss", "accuracy": "accuracy", "val/loss": f"{kind} loss"}
    if "teacher_kl" in metrics and math.isnan(metrics["reward/mean"]):
        del names["reward/mean"]
    return {
        label: f"{label} {metrics[name]:.3f}{_format_caveats(metrics, name.partition('/')[0])}"
        for name, label in names.items()
        if name in metrics
    }


def _format_caveats(metrics: Metrics, prefix: str) -> str:
    """Format notes on a mean reward: ungraded responses, timeouts, and groups of equal rewards."""
    notes = []
    if failed := metrics.get(f"{prefix}/failed"):
        notes.append(f"{failed:.0f} not graded")
    if timed_out := metrics.get(f"{prefix}/timed_out"):
        notes.append(f"{timed_out:.0f} timed out")
    if metrics.get(f"{prefix}/flat_groups") == 1:
        notes.append("every group flat")
    return f" ({', '.join(notes)})" if notes else ""
