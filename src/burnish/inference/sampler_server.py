"""The built-in sampler in a worker. One thread generates, while others take pieces or stop it."""

import queue
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.inference.partial_rollout import ResponseChunk
from burnish.types import Request, Round, Sampling, Trajectory


class SamplerServer:
    def __init__(self, sampler: BuiltinSampler) -> None:
        self.sampler = sampler
        self._stack = ExitStack()
        self._session: tuple[Sampling, bool, Round] | None = None
        self._pieces: queue.SimpleQueue[ResponseChunk | None] = queue.SimpleQueue()
        self._stopped = -1

    def generate(
        self, number: int, requests: Sequence[Request], sampling: Sampling, turns: bool
    ) -> None:
        """`number` rises from call to call, so that a `stop` may overtake its own."""

        peers = self.sampler.peers
        pieces = self._pieces if peers.index == 0 else queue.SimpleQueue()  # all have the same

        def deliver(place: int, sample: int, made: Trajectory) -> None:
            pieces.put(ResponseChunk(place, sample, made.response_ids, made.logprobs, made.routes))

        try:
            if self._session is None or self._session[:2] != (sampling, turns):
                self.end_session()
                run = self._stack.enter_context(self.sampler.session(sampling, turns))
                self._session = (sampling, turns, run)
            self.sampler.stopped = lambda: bool(
                peers.sum(torch.tensor(int(self._stopped >= number)))
            )
            self._session[2](requests, deliver)
        finally:
            pieces.put(None)

    def take(self) -> list[ResponseChunk | None]:
        """Waits for one. None marks the end of a call of `generate`."""
        taken = [self._pieces.get()]
        while not self._pieces.empty():
            taken.append(self._pieces.get())
        return taken

    def stop(self, number: int) -> None:
        self._stopped = max(self._stopped, number)

    def end_session(self) -> None:
        """This drops all that is cached, so it must come before the weights change."""
        self._session = None
        self._stack.close()
