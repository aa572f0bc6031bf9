"""Run a benchmark job with `burnish.train`, at its default settings."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from transformers import AutoConfig

import burnish
from benchmarks.environments import ToolEnv
from benchmarks.work import Shape, forward_work
from benchmarks.workloads import (
    LEARNING_RATE,
    SAMPLES_PER_PROMPT,
    TURN_STOPS,
    Job,
    Step,
    hash_reward,
)


def train(job: Job, folder: str, settings: Mapping[str, Any]) -> burnish.Run:
    """Train on the job's prompts in `folder`. `settings` must name a reward or an environment."""
    data = Path(folder, "prompts.jsonl")
    rows = (json.dumps({"prompt": prompt}) + "\n" for prompt in job.conversations)
    data.write_text("".join(rows), encoding="utf-8")
    return burnish.train(
        model=job.model,
        data={"train": data, "shuffle": False, "val_fraction": 0},
        rollout={
            "prompts_per_step": job.workload.prompts_per_step,
            "samples_per_prompt": SAMPLES_PER_PROMPT,
            "max_new_tokens": job.workload.max_new_tokens,
        },
        train={"steps": job.steps, "lr": LEARNING_RATE, "save_every": 0},
        run={"dir": Path(folder, "run"), "device": job.device},
        **settings,
    )


def run(job: Job, folder: str, overrides: Mapping[str, Any] | None = None) -> list[Step]:
    """Train in `folder`, and return each step's measurements."""
    settings: dict[str, Any] = {"model.dtype": job.dtype}
    if job.workload.turns > 1:
        settings["env"] = {"name": ToolEnv, "options": {"turns": job.workload.turns}}
        settings["rollout.stop"] = list(TURN_STOPS)
    else:
        settings["reward"] = hash_reward
    finished = train(job, folder, settings | dict(overrides or {}))
    shape = Shape.of(AutoConfig.from_pretrained(job.model))
    return [_step(metrics, finished.dir, shape) for metrics in finished.metrics[1:]]


def _step(metrics: Mapping[str, float], folder: Path, shape: Shape) -> Step:
    rows = pq.read_table(folder / f"rollouts/step-{metrics['step']:06}.parquet").to_pylist()
    work = forward_work(shape, ((tuple(r["prompt_ids"]), tuple(r["response_ids"])) for r in rows))
    observed = sum(row["response_mask"].count(0) for row in rows)  # These need no logits.
    return Step(
        int(metrics["tokens/generated"]),
        metrics["time/step"],
        rollout_seconds=metrics["time/rollout"],
        distinct_tokens=work.tokens,
        forward_flops=work.flops - 2 * observed * shape.head_weights,
        mismatch=metrics["mismatch/prob_error"],
    )
