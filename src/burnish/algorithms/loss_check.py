"""The start-up check that a user's loss treats each episode on its own.

The loss is called once for each micro-batch. If it used a statistic of all the tokens that it is
given, such as an entropy quantile, then the gradient would depend on how the batch was split.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.errors import BrokenPart, UserError
from burnish.types import Runs

LossFunction = Callable[[Mapping[str, Any]], Any]
ProbeEpisode = dict[str, Tensor]
"""The loss's tensor arguments for one made-up episode."""

_LENGTHS = (37, 150, 9, 64, 201, 18, 96, 45)
_ADVANTAGES = (1.5, -0.4, 0.0, -2.0, 0.3, 0.9, -1.1, 2.5)
_LOG_RATIO_SCALES = (0.0, 1e-3, 0.1, 1.0)
"""From an on-policy update to a far off-policy one, so that each kind of clipping is reached."""


def check_episodes_are_independent(loss: LossFunction, description: str) -> None:
    """Refuse a loss whose gradient on one episode depends on the others in its micro-batch."""
    with torch.enable_grad(), torch.random.fork_rng(devices=[]):
        mixes = any(_mixes_episodes(loss, scale) for scale in _LOG_RATIO_SCALES)
    if mixes:
        raise UserError(
            f"{description} mixes episodes: its gradient on one episode changes with the other "
            "episodes in the micro-batch, so the result would depend on "
            "`train.micro_batch_tokens`. Do not take a mean, quantile, count or other statistic "
            "over all the tokens. Use `episode_mean(x)` for a mean within each episode, "
            "`algorithm.whiten` to normalize advantages, or an aggregation to weight episodes."
        )


def _mixes_episodes(loss: LossFunction, log_ratio_scale: float) -> bool:
    episodes = _make_episodes(log_ratio_scale, seed=0)
    together = _gradients(loss, episodes)
    if together is None:
        return False  # The first update reports a broken loss, on real inputs.
    if _agree(together, _gradients(loss, episodes, seed=1)):
        return not all(
            _agree([gradient], _gradients(loss, [episode]))
            for episode, gradient in zip(episodes, together, strict=True)
        )
    # A loss that draws random numbers repeats itself only on tensors of the same shape. So keep
    # the shape, and replace the values of every other episode.
    others = _make_episodes(log_ratio_scale, seed=1)
    others[::2] = episodes[::2]
    changed = _gradients(loss, others)
    return not _agree(together[::2], changed and changed[::2])


def _make_episodes(log_ratio_scale: float, seed: int) -> list[ProbeEpisode]:
    """Make episodes that differ widely in length, entropy, log-probability and advantage."""
    generator = torch.Generator().manual_seed(seed)
    episodes = []
    for length, advantage in zip(_LENGTHS, _ADVANTAGES, strict=True):
        scale = 0.2 + 3 * torch.rand((), generator=generator)
        surprisal, entropy = scale * torch.empty(2, length).exponential_(generator=generator)
        log_ratio = log_ratio_scale * torch.randn(length, generator=generator)
        episodes.append(
            {
                "logprob": -surprisal,
                "old_logprob": (-surprisal - log_ratio).clamp_max(0),
                "advantage": (advantage * scale).expand(length),
                "entropy": entropy,
            }
        )
    return episodes


def _gradients(
    loss: LossFunction, episodes: Sequence[ProbeEpisode], seed: int = 0
) -> list[Tensor] | None:
    """Return each episode's gradient by `logprob` and `entropy`, or None if the loss fails."""
    lengths = [len(episode["logprob"]) for episode in episodes]
    inputs = {name: torch.cat([episode[name] for episode in episodes]) for name in episodes[0]}
    variables = [inputs[name].requires_grad_() for name in ("logprob", "entropy")]
    torch.default_generator.manual_seed(seed)
    try:
        result = loss({**inputs, "episode_mean": Runs(lengths).means})
    except BrokenPart:
        return None
    values = result[0] if isinstance(result, tuple) and result else result
    if not isinstance(values, Tensor) or values.shape != (sum(lengths),):
        return None
    try:
        gradients = torch.autograd.grad(values.sum(), variables, materialize_grads=True)
    except RuntimeError:
        return None
    return list(torch.stack(gradients).split(lengths, dim=1))


def _agree(expected: Sequence[Tensor], actual: Sequence[Tensor] | None) -> bool:
    return actual is not None and all(
        torch.allclose(a, b, rtol=1e-4, atol=1e-5 * _largest(a), equal_nan=True)
        for a, b in zip(expected, actual, strict=True)
    )


def _largest(gradient: Tensor) -> float:
    return gradient.nan_to_num(0, 0, 0).abs().max().item()
