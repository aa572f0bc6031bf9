"""Whether a run is learning, in a sentence."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.telemetry.labels import evaluation_label
from burnish.telemetry.symptoms import chance_gap
from burnish.tools.evaluation.statistics import paired
from burnish.types import Metrics

_LEVEL = 0.05


def verdict(records: Sequence[Metrics], evals: Mapping[int, Path]) -> str:
    """`evals` are the evaluations' tables, by step."""
    scored, losses, rewarded = (
        [record for record in records if math.isfinite(record.get(name, math.nan))]
        for name in ("val/reward", "val/loss", "reward/mean")
    )
    if len(scored) > 1:
        return _of_held_out(scored, evals)
    if len(losses) > 1:
        before, after = losses[0]["val/loss"], losses[-1]["val/loss"]
        kind, step = evaluation_label(*losses), losses[-1]["step"]
        return f"The {kind} loss went from {before:.3g} to {after:.3g} by step {step}."
    if len(rewarded) > 1:
        fifth = max(1, len(rewarded) // 5)
        early, late = (
            fmean(r["reward/mean"] for r in x) for x in (rewarded[:fifth], rewarded[-fifth:])
        )
        return (
            f"The training reward went from {early:.3g} to {late:.3g}. It takes two evaluations to "
            "say whether that carries over to held-out tasks."
        )
    return "There are too few rewards or evaluations to tell whether it is learning."


def _of_held_out(scored: Sequence[Metrics], evals: Mapping[int, Path]) -> str:
    first, last, peak = scored[0], scored[-1], max(scored, key=lambda r: r["val/reward"])
    start, top, end = (f"{record['val/reward']:.3g}" for record in (first, peak, last))
    kind = evaluation_label(*scored)
    if all(_is_above(peak, other, evals, len(scored)) for other in (first, last)):
        return (
            f"It learnt, and then got worse: the {kind} score went from {start} to {top} at step "
            f"{peak['step']}, and to {end} by step {last['step']}."
        )
    change = f"the {kind} score went from {start} to {end} by step {last['step']}"
    if _is_above(last, first, evals, 2):
        return f"It is learning: {change}."
    if _is_above(first, last, evals, 2):
        return f"It is getting worse: {change}."
    return f"No clear change: {change}, which is within its noise."


def _is_above(high: Metrics, low: Metrics, evals: Mapping[int, Path], among: int) -> bool:
    """Task by task, as `burnish eval` compares, if the tables are there. The two were picked from
    `among` evaluations."""
    if (gap := high["val/reward"] - low["val/reward"]) <= 0:
        return False
    ours, theirs = (_by_task(evals.get(int(record["step"]))) for record in (high, low))
    if not (tasks := ours.keys() & theirs.keys()):
        return gap > chance_gap(high, low, among)
    found = paired(*([scores[task] for task in tasks] for scores in (ours, theirs)))
    return found.mean > 0 and found.p_value < _LEVEL / (among - 1)


def _by_task(file: Path | None) -> dict[int, float]:
    try:
        table = pq.read_table(file, columns=["group", "sample", "reward"]).drop_null()
        episodes = table.group_by(table.column_names).aggregate([])  # one may have several rows
        tasks = episodes.group_by("group").aggregate([("reward", "mean")]).to_pydict()
    except (pa.ArrowException, OSError, TypeError, ValueError):
        return {}
    means = zip(tasks["group"], tasks["reward_mean"], strict=True)
    return {task: round(mean, 12) for task, mean in means if math.isfinite(mean)}
