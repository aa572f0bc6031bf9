"""Serve the built-in sampler from a worker process, over RPC."""

import queue
from collections.abc import Sequence
from contextlib import ExitStack

import torch

from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.inference.partial_rollout import ResponseChunk
from burnish.types import Request, SampleFunction, Sampling, Trajectory


class SamplerServer:
    """The worker's side of a built-in sampler replica.

    One thread runs `generate`, while other threads call `take` for its results, or `stop`.
    """

    def __init__(self, sampler: BuiltinSampler) -> None:
        self.sampler = sampler
        self._stack = ExitStack()
        self._session: tuple[Sampling, bool, SampleFunction] | None = None
        self._chunks: queue.SimpleQueue[ResponseChunk | None] = queue.SimpleQueue()
        self._last_stopped_id = -1

    def generate(
        self, call_id: int, requests: Sequence[Request], sampling: Sampling, turns: bool
    ) -> None:
        """Sample the requests, and queue the responses for `take`.

        `call_id` increases with each call, so that `stop` works even if it arrives first.
        """
        peers = self.sampler.peers
        # All tensor-parallel ranks sample the same tokens, so only the first one reports them.
        chunks = self._chunks if peers.index == 0 else queue.SimpleQueue()

        def deliver(index: int, sample: int, result: Trajectory) -> None:
            chunks.put(
                ResponseChunk(index, sample, result.response_ids, result.logprobs, result.routes)
            )

        try:
            if self._session is None or self._session[:2] != (sampling, turns):
                self.end_session()
                run_round = self._stack.enter_context(self.sampler.session(sampling, turns))
                self._session = (sampling, turns, run_round)
            self.sampler.should_stop = lambda: bool(
                peers.sum(torch.tensor(int(self._last_stopped_id >= call_id)))
            )
            self._session[2](requests, deliver)
        finally:
            chunks.put(None)

    def take(self) -> list[ResponseChunk | None]:
        """Wait for a chunk, and return all that are queued. None marks the end of a `generate`."""
        taken = [self._chunks.get()]
        while not self._chunks.empty():
            taken.append(self._chunks.get())
        return taken

    def stop(self, call_id: int) -> None:
        """Interrupt the `generate` call with this id, and any earlier one."""
        self._last_stopped_id = max(self._last_stopped_id, call_id)

    def end_session(self) -> None:
        """Drop everything that is cached. This must be called before the weights change."""
        self._session = None
        self._stack.close()
