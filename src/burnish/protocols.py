"""The interfaces of samplers and learners, which hide whether they run here or on workers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from burnish.types import Example, Loss, Metrics, NamedWeights, Request, Scores, Trajectory, Update

if TYPE_CHECKING:
    from burnish.errors import SamplerLost

PendingSave = Callable[[], None]
"""A function that blocks until a background checkpoint write has finished."""
Replica = TypeVar("Replica")
"""One copy of the sampler in another process, such as a vLLM server."""


@dataclass(frozen=True)
class SyncResult(Generic[Replica]):
    """The outcome of sending the learner's weights to some replicas."""

    size: int
    """The bytes sent to each replica."""
    lost: Mapping[Replica, SamplerLost]
    """The replicas that failed during the transfer, with their errors."""


class WeightSource(Protocol):
    """A handle to one version of a remote learner's weights, for sending to sampler replicas."""

    def send(self, replicas: Sequence[Replica]) -> SyncResult[Replica] | None:
        """Load the weights into the replicas, verify them, and clear the replicas' caches.

        Returns None if the learner no longer has this version.
        """


Weights = NamedWeights | WeightSource
"""The weights that a learner passes to its sampler. They are the named tensors if both run in one
process, and otherwise a `WeightSource`."""


class Sampler(Protocol):
    """An inference engine that generates rollouts, in this process or elsewhere."""

    def session(self) -> AbstractContextManager[None]:
        """Return the context in which to generate. The KV cache lasts until it ends."""

    async def generate(self, request: Request) -> Trajectory:
        """Sample one response. Any number of calls may be waiting, and are batched together."""

    def wait(self, futures: Collection[Future[Any]]) -> None:
        """Block until one of `futures` is done. An in-process engine generates during this call."""

    def pop_metrics(self) -> Metrics:
        """Return the built-in engine's metrics since the last call."""

    def load(self, weights: Weights, version: int) -> None:
        """Switch to these weights. Only a `SamplerPool` allows this during a session."""


class StepMetrics(Protocol):
    """Collects the learner's and the sampler's own metrics for a step, wherever they run."""

    def begin(self, step: int) -> None:
        """Mark the start of a step, before the learner's first forward pass."""

    def report(self) -> Metrics:
        """Return the metrics of the step that has just ended."""


class Scorer(Protocol):
    """A model that is used for forward passes only, such as the reference model."""

    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        """Return the scores of each trajectory's sampled tokens, with no gradient."""


class Restorable(Protocol):
    """State that can be loaded from a checkpoint."""

    def restore(self, folder: Path) -> None:
        """Return to the state that `save` wrote, bit for bit."""


class Checkpointable(Restorable, Protocol):
    """State that can be saved to a checkpoint, restored, and exported as a model."""

    def save(self, folder: Path) -> PendingSave | None:
        """Write all that training changes, the optimizer's state included.

        Training may go on as soon as this returns, even if the writing is not finished.
        """

    def export(self, folder: Path) -> None:
        """Write the model and its tokenizer, for `from_pretrained`."""


class Learner(Scorer, Checkpointable, Protocol):
    """A trainable model with its optimizer, in this process or sharded across workers."""

    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        """Run one optimizer update on the sum of `loss` over `examples`."""

    def weights(self) -> Weights:
        """Return the current parameters, for `Sampler.load`."""

    def largest_weight(self) -> float:
        """Return the largest magnitude of a trained weight, or infinity if one is not finite."""
