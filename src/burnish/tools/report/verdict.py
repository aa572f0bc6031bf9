"""Writes each run's summary at the top of the page: how it ended, and whether it is learning."""

import math
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.runs.formats import STOPPED
from burnish.runs.status import RunStatus
from burnish.telemetry.console import evaluation_label
from burnish.telemetry.diagnoses import is_clearly_higher_loss, is_overfitting, min_significant_gap
from burnish.telemetry.numbers import format_distinctly
from burnish.tools.evaluation.statistics import compare_paired
from burnish.tools.report import JsonObject
from burnish.types import Metrics

_SIGNIFICANCE = 0.05
_RESUME = "Run the same command again to resume it."


def describe_status(status: RunStatus, records: Sequence[Metrics], steps: int) -> JsonObject:
    """Return the run's state, a short label for it, and an explanation, which may be empty."""
    has_steps_left = records and records[-1]["step"] < steps and STOPPED not in records[-1]
    if status.state == "finished" and has_steps_left:
        # A run that was extended, as from its mirror, may still have the shorter run's `model/`.
        status = RunStatus(state="unknown")
    label, explanation = str(status.state), ""
    match status.state:
        case "finished" if records and STOPPED in records[-1]:
            explanation = "A callback stopped the run."
        case "interrupted":
            explanation = f"The run was stopped by {status.cause}. {_RESUME}"
        case "diverged":
            explanation = str(status.cause)
        case "failed":
            label, explanation = "crashed", f"The run stopped with an error: {status.cause}"
        case "killed":
            explanation = (
                "The process ended without recording why. The usual causes are SIGKILL from the "
                f"out-of-memory killer or a job's time limit, and a lost machine. {_RESUME}"
            )
            if status.host != socket.gethostname():
                label = f"killed, or running on {status.host}"
                explanation += (
                    f" It ran on {status.host}, and may still be running there if this folder is a "
                    "copy, or if its file system does not share locks."
                )
        case "unknown":
            label = "not running"
            explanation = "The run has not finished, and the folder does not record why it stopped."
    return {"state": status.state, "label": label, "explanation": explanation}


def describe_progress(records: Sequence[Metrics], evals: Mapping[int, Path]) -> str:
    """Summarize a run's progress by its evaluation score, evaluation loss or training reward.

    `evals` maps each step to the Parquet file of its evaluation responses.
    """
    scored, losses, rewarded = (
        [record for record in records if math.isfinite(record.get(name, math.nan))]
        for name in ("val/reward", "val/loss", "reward/mean")
    )
    if len(scored) > 1:
        return _verdict_from_evals(scored, evals)
    if len(losses) > 1:
        return _verdict_from_losses(losses, records)
    if len(rewarded) > 1:
        rewards, fifth = [r["reward/mean"] for r in rewarded], max(1, len(rewarded) // 5)
        change = _describe_change(fmean(rewards[:fifth]), fmean(rewards[-fifth:]))
        return (
            f"The training reward {change}. Two evaluations are needed to "
            "tell whether that carries over to held-out tasks."
        )
    return "There are too few rewards or evaluations to tell whether it is learning."


def _describe_change(before: float, after: float) -> str:
    start, end = format_distinctly(before, after)
    return f"stayed at {end}" if start == end else f"went from {start} to {end}"


def _verdict_from_losses(evaluations: Sequence[Metrics], records: Sequence[Metrics]) -> str:
    first, last = evaluations[0], evaluations[-1]
    best = min(evaluations, key=lambda record: record["val/loss"])
    start, lowest, end = (record["val/loss"] for record in (first, best, last))
    subject = f"the {evaluation_label(*evaluations)} loss went from {start:.3g} to"
    if is_clearly_higher_loss(end, lowest):
        opening = "It is overfitting" if is_overfitting(records, last) else "It is getting worse"
        if best is not first:
            subject += f" {lowest:.3g} at step {best['step']}, and then rose to"
    else:
        opening = "It is learning" if is_clearly_higher_loss(start, end) else "No clear change"
    return f"{opening}: {subject} {end:.3g} by step {last['step']}."


def _verdict_from_evals(scored: Sequence[Metrics], evals: Mapping[int, Path]) -> str:
    first, last, peak = scored[0], scored[-1], max(scored, key=lambda r: r["val/reward"])
    start, top, end = format_distinctly(*(record["val/reward"] for record in (first, peak, last)))
    label = evaluation_label(*scored)
    if all(_is_significantly_higher(peak, other, evals, len(scored)) for other in (first, last)):
        return (
            f"It learned, and then got worse: the {label} score went from {start} to {top} at "
            f"step {peak['step']}, and to {end} by step {last['step']}."
        )
    if start == end:
        if len(set(format_distinctly(*(record["val/reward"] for record in scored)))) == 1:
            return f"No change: the {label} score stayed at {end} until step {last['step']}."
        return f"No clear change: the {label} score is back at {end} by step {last['step']}."
    change = f"the {label} score went from {start} to {end} by step {last['step']}"
    if _is_significantly_higher(last, first, evals, 2):
        return f"It is learning: {change}."
    if _is_significantly_higher(first, last, evals, 2):
        return f"It is getting worse: {change}."
    return f"No clear change: {change}, which may be chance."


def _is_significantly_higher(
    high: Metrics, low: Metrics, evals: Mapping[int, Path], eval_count: int
) -> bool:
    """Test whether the evaluation `high` scored significantly more than `low`.

    Uses the paired test of `burnish eval` if both response files exist. The two were picked from
    `eval_count` evaluations, so the threshold is corrected for multiple comparisons.
    """
    if (gap := high["val/reward"] - low["val/reward"]) <= 0:
        return False
    highs, lows = (_mean_reward_by_task(evals.get(int(record["step"]))) for record in (high, low))
    if not (tasks := highs.keys() & lows.keys()):
        return gap > min_significant_gap(high, low, eval_count)
    difference = compare_paired([highs[task] for task in tasks], [lows[task] for task in tasks])
    return difference.mean > 0 and difference.p_value < _SIGNIFICANCE / (eval_count - 1)


def _mean_reward_by_task(file: Path | None) -> dict[int, float]:
    """Read each task's mean reward. Returns an empty dict if the file is missing or damaged."""
    try:
        table = pq.read_table(file, columns=["group", "sample", "reward"]).drop_null()
        # An episode may have several rows, so remove the duplicates.
        episodes = table.group_by(table.column_names).aggregate([])
        tasks = episodes.group_by("group").aggregate([("reward", "mean")]).to_pydict()
    except (pa.ArrowException, OSError, TypeError, ValueError):
        return {}
    means = zip(tasks["group"], tasks["reward_mean"], strict=True)
    return {task: round(mean, 12) for task, mean in means if math.isfinite(mean)}
