"""Checks that the gradient of a user's loss does not depend on how the batch is split."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.errors import BrokenComponent
from burnish.types import ExampleSegments

BATCH_INPUTS = {
    "batch_logprob": "old_logprob",
    "batch_entropy": "old_entropy",
    "batch_ref_logprob": "ref_logprob",
    "batch_advantage": "advantage",
}
"""Maps each loss argument that covers the whole step to the argument that holds the same quantity
for one micro-batch."""

EpisodeInputs = dict[str, Tensor]
"""The loss's tensor arguments for one episode."""

# The synthetic episodes of `IndependenceCheck`.
_LENGTHS = (370, 1500, 9, 640, 2010, 18, 960, 45)
_ADVANTAGES = (1.5, -0.4, 0.0, -2.0, 0.3, 0.9, -1.1, 2.5)
_LOG_RATIO_SCALES = (0.0, 1e-3, 0.1, 1.0)
"""The standard deviations of the synthetic log-ratios. 0 is on-policy, and the largest triggers
every kind of clipping."""
_MAX_NATS = 8.0
_MAX_RANDOM_SCALE_CHANGE = 2.0


@dataclass
class IndependenceCheck:
    """Rejects a loss whose gradient on one episode depends on the others in its micro-batch.

    The loss is called once for each micro-batch. If it used a statistic of all the tokens that it
    is given, such as an entropy quantile, the gradient would depend on how the batch was split.
    """

    loss: Callable[[Mapping[str, Any]], Any]
    where: str
    """Names the loss in error messages."""
    done: bool = False
    """Whether the loss has passed this check. It stays false if the loss raised on every input."""
    _step_inputs: Mapping[str, Any] = field(default_factory=dict, init=False)
    """The loss's arguments that are the same for every micro-batch, during the current check."""

    def run_on_synthetic_episodes(self) -> None:
        """Run the independence check on synthetic episodes, which needs no model."""
        if not self.done:
            for scale in _LOG_RATIO_SCALES:
                episodes = _make_episodes(scale)
                batch = {
                    k: torch.cat([x[name] for x in episodes]) for k, name in BATCH_INPUTS.items()
                }
                self._run(episodes, {"step": 1, **batch})

    def run_on_micro_batch(
        self, inputs: Mapping[str, Tensor], step_inputs: Mapping[str, Any], lengths: list[int]
    ) -> None:
        """Run the check on a real micro-batch, if the loss failed to run on synthetic inputs."""
        if not self.done and len(lengths) > 1:
            columns = (tensor.detach().split(lengths) for tensor in inputs.values())
            episodes = [dict(zip(inputs, row, strict=True)) for row in zip(*columns, strict=True)]
            self._run(episodes, step_inputs)

    def _run(self, episodes: list[EpisodeInputs], step_inputs: Mapping[str, Any]) -> None:
        self._step_inputs = step_inputs
        together = self._gradients(episodes)
        if together is None:
            return  # If the loss is simply broken, the update reports that.
        if not self._is_independent(episodes, together):
            raise BrokenComponent(
                f"{self.where} mixes episodes: its gradient on one episode changes with the "
                "other episodes in the micro-batch, so the result would depend on "
                "`train.micro_batch_tokens`. For a mean, quantile or count over the whole batch, "
                f"take one of the arguments {', '.join(f'`{name}`' for name in BATCH_INPUTS)}, as "
                "in `old_entropy >= batch_entropy.quantile(0.8)`. Use `episode_mean(x)` for a mean "
                "within each episode, `algorithm.whiten` to normalize advantages, or an "
                "aggregation to weight episodes."
            )
        self.done = True

    def _is_independent(self, episodes: list[EpisodeInputs], together: list[Tensor]) -> bool:
        apart = [gradient for episode in episodes for gradient in self._gradients([episode]) or []]
        if len(apart) < len(episodes):
            return False
        if _agree(together, self._gradients(episodes, seed=1)):
            return _agree(together, apart)
        # The loss uses random numbers, which repeat only if the input shapes stay the same. So
        # change the odd-numbered episodes' values, and check that the other gradients are equal.
        # Also compare the gradients' overall scale with and without splitting.
        changed = list(episodes)
        changed[1::2] = [{name: x / 2 for name, x in each.items()} for each in episodes[1::2]]
        again = self._gradients(changed)
        low, high = sorted(torch.cat(each, dim=1).abs().sum().item() for each in (together, apart))
        same_scale = high <= _MAX_RANDOM_SCALE_CHANGE * low
        return same_scale and _agree(together[::2], again and again[::2])

    def _gradients(self, episodes: Sequence[EpisodeInputs], seed: int = 0) -> list[Tensor] | None:
        """Return each episode's gradient with respect to `logprob` and `entropy`, [2, tokens].

        Returns None if the loss raises, or does not return one value for each token.
        """
        lengths = [len(episode["logprob"]) for episode in episodes]
        inputs = {name: torch.cat([episode[name] for episode in episodes]) for name in episodes[0]}
        variables = [inputs[name].requires_grad_() for name in ("logprob", "entropy")]
        try:
            with torch.enable_grad(), _seeded(seed, variables[0].device):
                episode_mean = ExampleSegments(lengths).broadcast_mean
                result = self.loss({**inputs, **self._step_inputs, "episode_mean": episode_mean})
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
                "old_entropy": entropy,
                "ref_logprob": -surprisal.roll(1),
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
