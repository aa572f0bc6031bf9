"""The built-in inference engine, which generates without vLLM or SGLang.

A request can be added or aborted between any two steps. In each step, the `Scheduler` chooses the
tokens to run, the `ModelRunner` runs them, and a new token is sampled for each sequence that is
ready for one.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.chat.chat_format import ChatFormat
from burnish.distributed.collectives import ParallelAxis
from burnish.errors import Diverged, OutOfMemory
from burnish.inference.hybrid_scheduler import HybridScheduler
from burnish.inference.model_runner import DecodeState, ModelRunner
from burnish.inference.partial_rollout import ResponseChunk, check_finish
from burnish.inference.plain_tier import PlainRunner, PlainScheduler
from burnish.inference.sampling import SampledTokens, sample_tokens
from burnish.inference.scheduler import Scheduler
from burnish.inference.sequence import ScheduledBatch, SequenceState
from burnish.inference.stats import EngineStats
from burnish.memory.cache_size import CacheSize
from burnish.memory.oom_retry import retry_on_oom
from burnish.model.device import release_memory
from burnish.model.kv_cache import PAGE
from burnish.model.network import Network
from burnish.types import Request, TokenIds

_BATCH_TOKENS = {"cpu": 512, "cuda": 8192}
"""The most tokens in one forward pass, by device type. A longer prompt is prefilled in chunks."""
_STEPS_PER_SYNC = 16
"""With CUDA graphs, the number of decode steps between host synchronizations. A response that ends
in between stays in the batch until the next synchronization, and its extra tokens are dropped."""


class EngineCore(NamedTuple):
    """The parts of a running engine: the model prepared for decoding, its scheduler and runner."""

    network: Network
    scheduler: Scheduler | PlainScheduler
    runner: ModelRunner | PlainRunner

    @classmethod
    def create(
        cls,
        network: Network,
        cache_tokens: int,
        stats: EngineStats,
        state: DecodeState,
        record_routing: bool = False,
        ranks: int = 1,
    ) -> "EngineCore":
        """Create a core with an empty cache. `network` must come from `Network.decoding`.

        `ranks` is the size of the sampler's tensor-parallel axis.
        """
        if not network.has_paged_cache:
            plain = PlainRunner(network, record_routing)
            return cls(network, PlainScheduler(cache_tokens, stats), plain)
        batch_tokens = min(_BATCH_TOKENS[network.device.type], max(cache_tokens, PAGE))
        max_steps = _STEPS_PER_SYNC if network.kernels.capture else 1
        if network.is_hybrid:
            slots = CacheSize.of(network.module, network.dtype, ranks).state_slots(cache_tokens)
            hybrid = HybridScheduler(cache_tokens, batch_tokens, stats, max_steps, slots)
            runner = ModelRunner(network, hybrid.blocks, record_routing, state, hybrid.states)
            return cls(network, hybrid, runner)
        scheduler = Scheduler(cache_tokens, batch_tokens, stats, max_steps)
        runner = ModelRunner(network, scheduler.blocks, record_routing, state)
        return cls(network, scheduler, runner)


class Engine:
    """Generates responses with continuous batching. Only one thread may use it.

    The first step prepares the weights for decoding and starts a KV cache. Call `reset` before
    the weights change or the learner runs.
    """

    def __init__(
        self,
        network: Network,
        chat: ChatFormat,
        cache_tokens: int,
        record_routing: bool = False,
        peers: ParallelAxis | None = None,
        keep_weight_copies: bool = True,
    ) -> None:
        """Create an engine whose KV cache holds `cache_tokens`, or more if one request needs it.

        With `record_routing`, responses include the MoE experts that their tokens used. `peers` is
        the tensor-parallel axis. With `keep_weight_copies`, the 16-bit weights that CUDA graphs
        read stay in memory after `reset`, so that the graphs stay valid.
        """
        # CUDA graph replay skips the hooks that record MoE routing, so disable capture.
        self.network = network.with_kernels(capture=None) if record_routing else network
        self.chat, self.cache_tokens, self.peers = chat, cache_tokens, peers or ParallelAxis()
        self.stats = EngineStats()
        self._record_routing, self._keep_weight_copies = record_routing, keep_weight_copies
        self._sequences: dict[int, SequenceState] = {}
        self._core: EngineCore | None = None
        self._decoding, self._state = ExitStack(), DecodeState()

    @property
    def has_unfinished(self) -> bool:
        return bool(self._sequences)

    def tokens_so_far(self, request: Request) -> TokenIds:
        """Return the tokens of an unfinished response. Any thread may call this."""
        sequences = list(self._sequences.values())
        return next((tuple(x.response) for x in sequences if x.request is request), ())

    def add_request(self, request_id: int, request: Request) -> None:
        """Queue a request. Among those of one priority, a lower `request_id` goes first."""
        self._sequences[request_id] = sequence = SequenceState(request_id, request)
        self.stats.prompt_tokens += len(request.prompt_ids)
        if self._core:
            self._core.scheduler.add(sequence)

    def step(self) -> dict[int, ResponseChunk]:
        """Schedule and run one batch. Returns the responses that have finished, by request id."""
        if not self._sequences:
            return {}
        batch = retry_on_oom(self._run_batch, self._reduce_memory, self.network.device)
        return {x.id: self._remove(x) for x in batch.sampled if x.finish}

    def abort(self, request_id: int) -> ResponseChunk | None:
        """End a request, and return its tokens so far. Returns None if it has already finished."""
        sequence = self._sequences.get(request_id)
        return self._remove(sequence) if sequence else None

    def reset(self) -> None:
        """Drop all requests and the KV cache, and restore the model's own weights and layers."""
        self._sequences = {}
        self._stop_core()

    def _run_batch(self) -> ScheduledBatch:
        network, scheduler, runner = self._core or self._start_core()
        batch = scheduler.schedule()
        with network.inference_context():
            logits = runner.run(batch)
            if batch.sampled:
                steps = [self._sample(logits, batch.sampled)]
                while len(steps) < batch.steps:  # These steps do not synchronize with the GPU.
                    steps.append(self._sample(runner.decode_next(steps[-1].tokens), batch.sampled))
                self._append(batch.sampled, steps)
        scheduler.finish_pass(batch)
        return batch

    def _sample(self, logits: Tensor, sequences: Sequence[SequenceState]) -> SampledTokens:
        distributions = [sequence.request.sampling.distribution for sequence in sequences]
        rngs = [sequence.rng for sequence in sequences]
        return sample_tokens(logits, distributions, rngs, self.network.kernels.sample_rows)

    def _append(self, sequences: Sequence[SequenceState], steps: list[SampledTokens]) -> None:
        """Copy the sampled tokens to the host, and add them to each sequence until it ends."""
        tokens, logprobs = (torch.stack(x, 1).tolist() for x in zip(*steps, strict=True))
        for sequence, *sampled in zip(sequences, tokens, logprobs, strict=True):
            for token, logprob in zip(*sampled, strict=True):
                if math.isnan(logprob):  # One non-finite logit makes its whole row NaN.
                    is_float16 = self.network.dtype == torch.float16
                    raise Diverged(
                        "The model's logits are no longer finite. Start a new run with a lower "
                        f"`train.lr`{', or with model.dtype=float32' * is_float16}."
                    )
                sequence.tokens.append(token)
                sequence.logprobs.append(logprob)
                count = len(sequence.logprobs)
                sequence.finish = check_finish(sequence.tokens, count, sequence.request, self.chat)
                if sequence.finish:
                    break

    def _remove(self, sequence: SequenceState) -> ResponseChunk:
        del self._sequences[sequence.id]
        if not self._core:
            return ResponseChunk(sequence.response, sequence.logprobs)
        routes = (
            self._core.runner.routes_of(sequence) if sequence.request.sampling.for_training else ()
        )
        self._core.scheduler.remove(sequence)
        return ResponseChunk(sequence.response, sequence.logprobs, routes)

    def _start_core(self) -> EngineCore:
        network = self.network
        release_memory(network.device)
        if any(sequence.request.sampling.for_training for sequence in self._sequences.values()):
            network = network.hook.for_rollout(network)
        network = self._decoding.enter_context(network.decoding(self._state.weight_copies))
        self._core = EngineCore.create(
            network,
            self.cache_tokens,
            self.stats,
            self._state,
            self._record_routing,
            self.peers.size,
        )
        for sequence in self._sequences.values():
            sequence.reset_rng()
            self._core.scheduler.add(sequence)
        return self._core

    def _stop_core(self) -> None:
        self._core = None
        self._decoding.close()
        self._state.free_for_training(self.network, self._keep_weight_copies)
        release_memory(self.network.device)

    def _reduce_memory(self) -> str | None:
        """After an OOM, drop the KV cache and lower a memory budget before the step is retried.

        Returns the config override for the lower budget, such as `rollout.cache_tokens=4096`, or
        None if no budget can be lowered. The requests keep their tokens, and are prefilled again.
        """
        lower = self._find_lower_cache_tokens()
        self._state = DecodeState()  # A capture or a resize may have been interrupted.
        self._stop_core()
        if self.peers.size > 1:  # The other ranks are still inside the pass that failed here.
            raise OutOfMemory(
                "A rank of the sampler ran out of memory. Start the same run again with a "
                f"`rollout.cache_tokens` under {self.cache_tokens}."
            )
        if override := self.network.hook.free_memory():
            return override
        if not lower:
            return None
        self.cache_tokens = lower
        return f"rollout.cache_tokens={lower}"

    def _find_lower_cache_tokens(self) -> int | None:
        """Return a `cache_tokens` with which the failed step needs less memory, if there is one."""
        if not self._core:
            return None
        _, scheduler, runner = self._core
        failed = min(self.cache_tokens, runner.allocated_tokens)
        if isinstance(scheduler, PlainScheduler):
            if len(scheduler.running) == 1:
                return None
        elif self.cache_tokens <= max(
            len(x.tokens) + x.tokens_left for x in self._sequences.values()
        ):
            # The cache always fits one request, so only a shorter prefill chunk can save memory.
            failed = min(failed, _BATCH_TOKENS[self.network.device.type])
        return failed // 2 if failed > PAGE else None
