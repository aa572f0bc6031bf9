"""The sampler of a single-process run: the built-in engine, on the learner's own weights."""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

import torch

from burnish.inference.engine import Engine
from burnish.inference.partial_rollout import PartialRollout
from burnish.inference.request_queue import EngineCommand, RequestQueue, apply_commands
from burnish.plugins.awaiting import own_event_loop
from burnish.protocols import Weights
from burnish.types import Metrics, Request, Trajectory


class BuiltinSampler:
    """A `Sampler` whose engine runs in the thread that calls `wait`.

    This keeps the model in the training thread, where Ctrl-C can stop it, while the episodes'
    coroutines run on the background event loop.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._version = 0
        self._watched: WeakSet[Future[Any]] = WeakSet()
        self._inbox: SimpleQueue[list[EngineCommand]] = SimpleQueue()
        self._requests = RequestQueue(self._inbox.put)

    @torch.no_grad()
    def load(self, weights: Weights, version: int) -> None:
        """Copy in a new version of the weights, skipping tensors that are already shared."""
        assert isinstance(weights, Iterable), "the learner must be in this process"
        own = dict(self.engine.network.module.named_parameters())
        for name, tensor in weights:
            if own[name] is not tensor:
                own[name].copy_(tensor)
        self._version = version

    @contextmanager
    def session(self) -> Iterator[None]:
        # A new queue, so that nothing is left over from a session that was interrupted.
        self._inbox = SimpleQueue()
        self._requests = RequestQueue(self._inbox.put)
        try:
            yield
        finally:
            self.engine.reset()

    async def generate(self, request: Request) -> Trajectory:
        rollout = PartialRollout(request, self.engine.chat)
        rollout.extend(await self._requests.generate(request), self._version)
        return rollout.to_trajectory()

    def wait(self, futures: Collection[Future[Any]]) -> None:
        inbox = self._inbox
        for future in (future for future in futures if future not in self._watched):
            future.add_done_callback(lambda _: inbox.put([]))  # This wakes an idle engine.
            self._watched.add(future)
        while not any(future.done() for future in futures):
            commands = [] if self.engine.has_unfinished else inbox.get()
            while not inbox.empty():
                commands += inbox.get()
            if ended := apply_commands(self.engine, commands) | self.engine.step():
                own_event_loop().call_soon_threadsafe(self._requests.deliver, ended)

    def pop_metrics(self) -> Metrics:
        return self.engine.stats.take().metrics()
