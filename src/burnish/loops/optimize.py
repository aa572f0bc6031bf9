"""One step's updates: its groups in minibatches, for some epochs."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from burnish.algorithms.examples import make_examples
from burnish.algorithms.losses import policy_loss
from burnish.algorithms.schedule import learning_rate
from burnish.errors import BurnishError, OutOfMemory
from burnish.loops.job import Job
from burnish.telemetry.metrics import means, policy_metrics
from burnish.types import Group, Metrics, Update

log = logging.getLogger(__name__)


def optimize(job: Job, groups: Sequence[Group], step: int) -> Metrics:
    job.progress.doing("updating")
    train, lr = job.config.train, learning_rate(job.config.train, step)
    edges = [len(groups) * n // train.minibatches for n in range(train.minibatches + 1)]
    minibatches = [make_examples(groups[a:b], job.reference) for a, b in pairwise(edges)]

    # Only before the first update does the learner have the weights that sampled. If that update
    # has nothing to train on, one group is scored so that the mismatch is still measured.
    sampled = ([t for episode in group.episodes for t in episode.trajectories] for group in groups)
    witnesses = [example.trajectory for example in minibatches[0]] or next(
        filter(None, sampled), []
    )
    scores = None if minibatches[0] else job.learner.score(witnesses)

    updates: list[Update] = []
    for number, examples in enumerate(minibatches * train.epochs):
        loss = partial(policy_loss, config=job.config.algorithm, fresh=number == 0)
        try:
            updates.append(job.learner.update(examples, loss, lr))
        except OutOfMemory as error:
            if updates:  # the weights are between two steps, so the loop must not save them
                raise BurnishError(str(error)) from error
            raise
    if skipped := sum(not update.applied for update in updates):
        log.warning("Step %d: a gradient was not finite, so its update was skipped.", step)
    return {
        **means([{"clip_fraction": 0.0} | update.metrics for update in updates]),
        **policy_metrics(witnesses, scores or updates[0].scores),
        "lr": lr,
        "skipped_updates": skipped,
    }
