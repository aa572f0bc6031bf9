"""Sums up where a run's time went, and how well it used the built-in sampler."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from burnish.tools.report import JsonObject
from burnish.types import Metrics


def describe_time(records: Sequence[Metrics], first_step: int) -> JsonObject:
    """Build a run's JSON for the report's timing section: seconds by phase, and sampler metrics."""
    # A fork evaluates its `first_step`, but its parent trained that step.
    records = [
        x if x["step"] > first_step else {"time/eval": x.get("time/eval", 0)} for x in records
    ]
    return {
        "seconds": _time_by_phase(records),
        "background_seconds": _rollout_waits(records) if _is_asynchronous(records) else {},
        "sampler": _summarize_sampler(records),
    }


def _time_by_phase(records: Sequence[Metrics]) -> dict[str, float]:
    """Sum the run's seconds by phase.

    With asynchronous rollouts, sampling and grading count only while the learner waits for them.
    """

    def total(name: str) -> float:
        return sum(_finite_values(records, f"time/{name}"))

    if _is_asynchronous(records):
        phases = {"waiting for samples": total("rollout")}
    elif any("tokens/generated" in record for record in records):
        others = {"sending weights": total("sync")} | _rollout_waits(records)
        phases = {"sampling": total("rollout") - sum(others.values())} | others
    else:
        phases = {"reading": total("rollout")}
    phases |= {"updating": total("update"), "evaluating": total("eval")}
    return {name: spent for name, spent in phases.items() if spent > 0}


def _rollout_waits(records: Sequence[Metrics]) -> dict[str, float]:
    """Sum the seconds that the rollouts spent waiting, by what they waited for."""
    waits = {
        "waiting for environments": sum(_finite_values(records, "time/env_wait")),
        "waiting for grades": sum(_finite_values(records, "time/grading")),
    }
    return {name: spent for name, spent in waits.items() if spent > 0}


def _summarize_sampler(records: Sequence[Metrics]) -> dict[str, float]:
    """Reduce each metric of the built-in sampler over the steps that recorded it."""
    reducers: dict[str, Callable[[list[float]], float]] = {
        "batch_size": fmean,
        "occupancy": fmean,
        "prefix_hits": fmean,
        "preemptions": sum,
        "cache_usage": max,
    }
    return {
        name: reduce(values)
        for name, reduce in reducers.items()
        if (values := _finite_values(records, f"sampler/{name}"))
    }


def _is_asynchronous(records: Sequence[Metrics]) -> bool:
    return any("time/learner_idle" in record for record in records)


def _finite_values(records: Sequence[Metrics], name: str) -> list[float]:
    return [x for record in records if math.isfinite(x := record.get(name, math.nan))]
