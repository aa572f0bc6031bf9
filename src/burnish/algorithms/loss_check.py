"""The check that a user's loss treats each episode on its own.

The loss is called once for each micro-batch. If it used a statistic of all the tokens that it is
given, such as an entropy quantile, then the gradient would depend on how the batch was split.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.errors import BrokenComponent
from burnish.types import ExampleSegments

EpisodeInputs = dict[str, Tensor]
"""The loss's tensor arguments for one episode."""

_LENGTHS = (370, 1500, 9, 640, 2010, 18, 960, 45)
_ADVANTAGES = (1.5, -0.4, 0.0, -2.0, 0.3, 0.9, -1.1, 2.5)
_LOG_RATIO_SCALES = (0.0, 1e-3, 0.1, 1.0)
"""From an on-policy update to a far off-policy one, so that each kind of clipping is reached."""
_MAX_NATS = 8.0
_MAX_RANDOM_SCALE_CHANGE = 2.0


@dataclass
class IndependenceCheck:
    """Rejects a loss whose gradient on one episode depends on the others in its micro-batch."""

    loss: Callable[[Mapping[str, Any]], Any]
    description: str
    done: bool = False
    """Whether the loss has passed on some input. It stays false if the loss raised on all."""

    def run_on_synthetic_episodes(self) -> None:
        """Check the loss on synthetic episodes, which needs no model."""
        if not self.done:
            for scale in _LOG_RATIO_SCALES:
                self._run(_make_episodes(scale))

    def run_on_micro_batch(self, inputs: Mapping[str, Tensor], lengths: list[int]) -> None:
        """Check a loss that accepts only real inputs, such as one with tensors on a GPU."""
        if not self.done and len(lengths) > 1:
            columns = (tensor.detach().split(lengths) for tensor in inputs.values())
            self._run([dict(zip(inputs, row, strict=True)) for row in zip(*columns, strict=True)])

    def _run(self, episodes: list[EpisodeInputs]) -> None:
        together = self._gradients(episodes)
        if together is None:
            return  # If the loss is simply broken, the update reports that.
        if not self._is_independent(episodes, together):
            raise BrokenComponent(
                f"{self.description} mixes episodes: its gradient on one episode changes with the "
                "other episodes in the micro-batch, so the result would depend on "
                "`train.micro_batch_tokens`. Do not take a mean, quantile, count or other "
                "statistic over all the tokens. Use `episode_mean(x)` for a mean within each "
                "episode, `algorithm.whiten` to normalize advantages, or an aggregation to weight "
                "episodes."
            )
        self.done = True

    def _is_independent(self, episodes: list[EpisodeInputs], together: list[Tensor]) -> bool:
        apart = [gradient for episode in episodes for gradient in self._gradients([episode]) or []]
        if len(apart) < len(episodes):
            return False
        if _agree(together, self._gradients(episodes, seed=1)):
            return _agree(together, apart)
        # A random loss is reproducible only for the same shapes. So change the odd-numbered
        # episodes and compare the rest, then compare the overall scale with and without splitting.
        changed = list(episodes)
        changed[1::2] = [{name: x / 2 for name, x in each.items()} for each in episodes[1::2]]
        again = self._gradients(changed)
        low, high = sorted(torch.cat(each, dim=1).abs().sum().item() for each in (together, apart))
        return (
            _agree(together[::2], again and again[::2]) and high <= _MAX_RANDOM_SCALE_CHANGE * low
        )

    def _gradients(self, episodes: Sequence[EpisodeInputs], seed: int = 0) -> list[Tensor] | None:
        """Return each episode's gradient by `logprob` and `entropy`, or None if the loss fails."""
        lengths = [len(episode["logprob"]) for episode in episodes]
        inputs = {name: torch.cat([episode[name] for episode in episodes]) for name in episodes[0]}
        variables = [inputs[name].requires_grad_() for name in ("logprob", "entropy")]
        try:
            with torch.enable_grad(), _seeded(seed, variables[0].device):
                result = self.loss({**inputs, "episode_mean": ExampleSegments(lengths).means})
                values = result[0] if isinstance(result, tuple) and result else result
                if not isinstance(values, Tensor) or values.shape != (sum(lengths),):
                    return None
                gradients = torch.autograd.grad(values.sum(), variables, materialize_grads=True)
        except (BrokenComponent, RuntimeError, MemoryError):
            return None
        return list(torch.stack(gradients).split(lengths, dim=1))


def _make_episodes(log_ratio_scale: float) -> list[EpisodeInputs]:
    """Make episodes that differ widely in length, entropy, log-probability and advantage."""
    generator = torch.Generator().manual_seed(0)
    episodes = []
    for length, advantage in zip(_LENGTHS, _ADVANTAGES, strict=True):
        scale = 0.2 + 2 * torch.rand((), generator=generator)
        draws = scale * torch.empty(2, length).exponential_(generator=generator)
        surprisal, entropy = draws.clamp_max(_MAX_NATS)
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


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global random generators that a loss may use, and restore them afterward."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [device.index] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices=gpus):
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            for index in gpus:
                torch.cuda.default_generators[index].manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _agree(expected: Sequence[Tensor], actual: Sequence[Tensor] | None) -> bool:
    return actual is not None and all(
        torch.allclose(a, b, rtol=1e-4, atol=1e-5 * _largest(a), equal_nan=True)
        for a, b in zip(expected, actual, strict=True)
    )


def _largest(gradient: Tensor) -> float:
    return gradient.nan_to_num(0, 0, 0).abs().max().item()
