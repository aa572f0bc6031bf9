"""The loop's part in a coded step: stamping trajectories, and the uncoded probe.

Only passes over stamped trajectories are coded. So rollouts, evaluations and the probe never are.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby

import torch

from burnish.algorithms.kl import k3
from burnish.model.prefix_tree import common_prefix
from burnish.telemetry.metrics import policy_metrics
from burnish.types import CodecStamp, Group, Metrics, Scorer, TokenIds, Trajectory

log = logging.getLogger(__name__)

_LEAST_PROBED = 16
"""Tokens of responses to the first prompt, if they have as many."""
_NOTABLE_GROWTH = 1.25

Responses = Sequence[Sequence[Trajectory]]
"""To one task, each as its trajectories."""


def stamped(tasks: Sequence[Responses], step: int) -> list[Responses]:
    """Trajectories are numbered through the step. A prompt has the first number that it has in
    its own group, so it is coded alike whether or not a micro-batch shares it."""
    numbers = count()
    if step == 1:
        _warn_of_shared_start(tasks)

    def stamp(trajectory: Trajectory, firsts: dict[TokenIds, int]) -> Trajectory:
        own = next(numbers)
        prompt = firsts.setdefault(trajectory.prompt_ids, own)
        return replace(trajectory, stamp=CodecStamp(step, prompt, own))

    def group(responses: Responses) -> Responses:
        firsts: dict[TokenIds, int] = {}
        return [[stamp(trajectory, firsts) for trajectory in each] for each in responses]

    return list(map(group, tasks))


def stamped_groups(groups: Sequence[Group], step: int) -> list[Group]:
    found = stamped([[episode.trajectories for episode in g.episodes] for g in groups], step)
    return [
        replace(
            g, episodes=[replace(e, trajectories=t) for e, t in zip(g.episodes, ts, strict=True)]
        )
        for g, ts in zip(groups, found, strict=True)
    ]


def _warn_of_shared_start(tasks: Sequence[Responses]) -> None:
    """A dense pass runs what all prompts start with once, and a coded one for each group."""
    prompts = [responses[0][0].prompt_ids for responses in tasks if responses and responses[0]]
    if not prompts:
        return
    shared = common_prefix(min(prompts), max(prompts))
    answered = sum(len(t.response_ids) for responses in tasks for each in responses for t in each)
    coded = sum(map(len, prompts)) + answered
    if (growth := coded / (coded - shared * (len(prompts) - 1))) > _NOTABLE_GROWTH:
        log.warning(
            "The prompts start with the same %d tokens, which are coded apart for each group. So a "
            "coded pass runs and sends about %.1fx as many tokens as a dense one.",
            shared,
            growth,
        )


def probe(
    groups: Sequence[Group], share: float, policy: Scorer, reference: Scorer | None
) -> Metrics:
    """Before the step's first update, on `groups` that are not stamped."""
    chosen = list(_within_share(groups, share))
    if not chosen:
        return {}
    scores = policy.score(chosen)
    found = policy_metrics(chosen, scores)
    if reference:
        own, theirs = (
            torch.cat([x.logprob for x in xs]) for xs in (scores, reference.score(chosen))
        )
        found["codec/probe_kl"] = k3(own, theirs).mean().item()
    return found | {"codec/probe_tokens": sum(len(t.logprobs) for t in chosen)}


def as_coded(measured: Metrics) -> Metrics:
    """`policy_metrics` of a coded pass tell of the codec, and not of the policy or the sampler."""
    names = {"entropy": "codec/entropy", "mismatch/kl": "codec/sampler_kl"}
    return {names[name]: value for name, value in measured.items() if name in names}


def _within_share(groups: Sequence[Group], share: float) -> Iterator[Trajectory]:
    """Responses to the shortest prompts, since a prompt's tokens cost as much and tell nothing."""
    every = [t for group in groups for e in group.episodes for t in e.trajectories if t.logprobs]
    prompts = {t.prompt_ids for t in every}
    left = int(share * (sum(map(len, prompts)) + sum(len(t.response_ids) for t in every)))
    every.sort(key=lambda t: (len(t.prompt_ids), t.prompt_ids))
    for number, (prompt, members) in enumerate(groupby(every if share else (), _prompt_of)):
        left = left - len(prompt) if number else max(left - len(prompt), _LEAST_PROBED)
        for trajectory in members:
            if left < 1:
                return
            left -= len((start := _start_of(trajectory, left)).response_ids)
            yield start


def _prompt_of(trajectory: Trajectory) -> TokenIds:
    return trajectory.prompt_ids


def _start_of(trajectory: Trajectory, length: int) -> Trajectory:
    length = max(length, trajectory.sampled[0] + 1)
    return replace(
        trajectory,
        response_ids=trajectory.response_ids[:length],
        logprobs=trajectory.logprobs[: sum(place < length for place in trajectory.sampled)],
    )
