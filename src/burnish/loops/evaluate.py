"""The held-out score."""

import time
from dataclasses import replace

from burnish.loops.job import Job
from burnish.telemetry.metrics import evaluation_metrics
from burnish.types import Metrics


def evaluate(job: Job, step: int) -> Metrics:
    """Every evaluation draws the same random numbers: those of step 0, which trains nothing."""
    job.progress.doing("evaluating")
    started = time.perf_counter()
    settings = job.config.eval
    sampling = replace(
        job.sampling,
        distribution=replace(job.sampling.distribution, temperature=settings.temperature),
        samples=settings.samples_per_prompt,
        trained=False,
    )
    groups = job.collector.collect(job.val, sampling, stream=(job.config.run.seed, 0))
    job.folder.write_evaluation(step, groups)
    return evaluation_metrics(groups, job.by_source) | {"time/eval": time.perf_counter() - started}
