"""From graded groups to what one update trains on."""

from collections.abc import Sequence

import torch

from burnish.algorithms.advantages import group_advantages
from burnish.types import Example, Group, Scorer, Signals


def make_examples(groups: Sequence[Group], reference: Scorer | None) -> list[Example]:
    """Each token's weight is 1 over the number of sampled tokens that have a reward.

    A response whose advantage is 0 counts in that number. It has no gradient unless there is a
    KL term, so without a `reference` it is not trained.
    """
    judged = [
        (trajectory, advantage)
        for group in groups
        for episode, advantage in zip(group.episodes, group_advantages(group.rewards), strict=True)
        if episode.grade.reward is not None
        for trajectory in episode.trajectories
    ]
    tokens = sum(len(trajectory.logprobs) for trajectory, _ in judged)
    trained = [
        (trajectory, advantage) for trajectory, advantage in judged if advantage or reference
    ]
    anchors = reference.score([trajectory for trajectory, _ in trained]) if reference else None

    examples = []
    for number, (trajectory, advantage) in enumerate(trained):
        sampled = torch.tensor(trajectory.logprobs)
        signals = Signals(
            weight=torch.full_like(sampled, 1 / tokens),
            advantage=torch.full_like(sampled, advantage),
            sampler_logprob=sampled,
            reference_logprob=anchors[number].logprob if anchors else sampled,
        )
        examples.append(Example(trajectory, signals))
    return examples
