"""Prepares each training step for activation compression, and reports the codec's metrics.

It gives each trajectory a `CodecStamp`, which seeds the codec's random numbers. Only passes over
stamped trajectories are compressed, so rollouts and evaluations never are. Compression distorts
the entropy and the KL, so it also measures those on a small uncompressed sample: the probe.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby

import torch

from burnish.algorithms.advantages import Scorers
from burnish.algorithms.losses import k3
from burnish.codecs.boundary_hook import CodecStamp
from burnish.config.codec import CodecConfig
from burnish.model.prefix_tree import common_prefix
from burnish.telemetry.metrics import policy_metrics
from burnish.training.context import Responses, StepHook
from burnish.types import Group, Metrics, TokenIds, Trajectory

log = logging.getLogger(__name__)

_MIN_PROBE_TOKENS = 16
"""The minimum number of response tokens in the probe, the sample that is scored uncompressed.

The probe can still be smaller, if the responses to its first prompt have fewer tokens in total.
"""
_WARN_ABOVE_GROWTH = 1.25
"""Warn if a codec multiplies the number of tokens in a pass by more than this factor.

The number grows because, with a codec, different groups cannot share a prompt prefix.
"""
_COMPRESSED_NAMES = {"entropy": "codec/entropy", "mismatch/kl": "codec/sampler_kl"}
"""The `codec/` names under which the metrics that compression distorts are reported."""


class CodecStepHook(StepHook):
    """Marks the trajectories whose hidden states get compressed, and adds the `codec/` metrics."""

    def __init__(self, config: CodecConfig, scorers: Scorers) -> None:
        self._config, self._scorers = config, scorers
        self._has_checked_prefix = False
        self._probe_metrics: Metrics | None = None
        """Metrics from an uncompressed sample of the step. None outside a compressed RL step."""

    def prepare_groups(self, groups: list[Group], step: int) -> list[Group]:
        self._probe_metrics = self._probe(groups) if self._config.compresses(step) else None
        tasks = self.prepare_responses([[e.trajectories for e in g.episodes] for g in groups], step)
        return [
            replace(
                group,
                episodes=[
                    replace(episode, trajectories=stamped)
                    for episode, stamped in zip(group.episodes, responses, strict=True)
                ],
            )
            for group, responses in zip(groups, tasks, strict=True)
        ]

    def prepare_responses(self, tasks: list[Responses], step: int) -> list[Responses]:
        """Add the codec's random seed (`CodecStamp`) to each trajectory, if this step compresses.

        The step's trajectories get consecutive sample ids. A prompt's tokens get the id of the
        group's first trajectory with that prompt. So the prompt is compressed identically whether
        packing stores it once or several times.
        """
        if not self._config.compresses(step):
            return tasks
        if not self._has_checked_prefix:
            self._has_checked_prefix = True
            _warn_about_shared_prefix(tasks)
        sample_ids, result = count(), list[Responses]()

        def stamp(trajectory: Trajectory, first_ids: dict[TokenIds, int]) -> Trajectory:
            sample_id = next(sample_ids)
            prompt = first_ids.setdefault(trajectory.prompt_ids, sample_id)
            return replace(trajectory, tag=CodecStamp(step, prompt, sample_id))

        for responses in tasks:
            first_ids: dict[TokenIds, int] = {}
            result.append([[stamp(t, first_ids) for t in response] for response in responses])
        return result

    def finish_metrics(self, metrics: Metrics) -> Metrics:
        """Compute each boundary's compression ratio and error, and add the uncompressed metrics."""
        metrics = dict(metrics)
        for layer in self._config.layers:
            sent, dense, error, rows = (
                metrics.pop(f"codec/{name}/{layer}", 0)
                for name in ("sent", "dense", "error", "rows")
            )
            if rows:
                metrics[f"codec/kept/{layer}"] = sent / dense
                metrics[f"codec/error/{layer}"] = error / rows
        if self._config.low_rank:
            metrics["codec/q_refreshes"] = int(metrics.get("codec/q_refreshes", 0))
        if self._probe_metrics is None:
            return metrics
        renamed = {_COMPRESSED_NAMES.get(name, name): value for name, value in metrics.items()}
        kept = {name: value for name, value in renamed.items() if not name.startswith("mismatch/")}
        return kept | self._probe_metrics

    def _probe(self, groups: Sequence[Group]) -> Metrics:
        """Measure the entropy, the sampler mismatch and the KL without compression.

        This scores only the fraction `codec.probe` of the step's tokens.
        """
        policy, reference = self._scorers.learner, self._scorers.reference
        chosen = list(_choose_probe_trajectories(groups, self._config.probe))
        if not (chosen and policy):
            return {}
        scores = policy.score(chosen)
        result = policy_metrics(chosen, scores)
        if reference:
            logprob = torch.cat([x.logprob for x in scores])
            ref_logprob = torch.cat([x.logprob for x in reference.score(chosen)])
            result["codec/probe_kl"] = k3(logprob, ref_logprob).mean().item()
        return result | {"codec/probe_tokens": sum(len(t.logprobs) for t in chosen)}


def _warn_about_shared_prefix(tasks: Sequence[Responses]) -> None:
    """Warn if all prompts share a long prefix, since with a codec each group recomputes it."""
    prompts = [responses[0][0].prompt_ids for responses in tasks if responses and responses[0]]
    if not prompts:
        return
    shared = common_prefix(min(prompts), max(prompts))
    response_tokens = sum(len(t.response_ids) for task in tasks for each in task for t in each)
    with_codec = sum(map(len, prompts)) + response_tokens
    if (growth := with_codec / (with_codec - shared * (len(prompts) - 1))) > _WARN_ABOVE_GROWTH:
        log.warning(
            "The prompts start with the same %d tokens. A codec cannot share them between groups, "
            "so each pass computes and sends about %.1fx as many tokens as without a codec.",
            shared,
            growth,
        )


def _choose_probe_trajectories(groups: Sequence[Group], fraction: float) -> Iterator[Trajectory]:
    """Choose responses, truncated if needed, that add up to `fraction` of the step's tokens.

    The shortest prompts come first, since prompt tokens cost compute and are not scored.
    """
    candidates = [t for g in groups for e in g.episodes for t in e.trajectories if t.logprobs]
    prompts = {t.prompt_ids for t in candidates}
    total = sum(map(len, prompts)) + sum(len(t.response_ids) for t in candidates)
    remaining = int(fraction * total)
    candidates.sort(key=lambda t: (len(t.prompt_ids), t.prompt_ids))
    by_prompt = groupby(candidates if fraction else (), lambda t: t.prompt_ids)
    for number, (prompt, members) in enumerate(by_prompt):
        remaining -= len(prompt)
        if number == 0:
            remaining = max(remaining, _MIN_PROBE_TOKENS)
        for trajectory in members:
            if remaining < 1:
                return
            remaining -= len((truncated := _truncate(trajectory, remaining)).response_ids)
            yield truncated


def _truncate(trajectory: Trajectory, length: int) -> Trajectory:
    """Truncate the response to `length` tokens, but keep at least one sampled token."""
    length = max(length, trajectory.sampled[0] + 1)
    return replace(
        trajectory,
        response_ids=trajectory.response_ids[:length],
        logprobs=trajectory.logprobs[: sum(place < length for place in trajectory.sampled)],
    )
