"""The sampler that needs no engine. In one process, it runs on the learner's own weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache

import torch

from burnish.chat.chat_format import ChatFormat
from burnish.distributed.collectives import ParallelAxis
from burnish.errors import OutOfMemory
from burnish.inference.generation import Generation
from burnish.inference.prefix_cache import PrefixCache
from burnish.inference.routing_recorder import RoutedDecoder
from burnish.inference.scheduler import Response, Scheduler, plan_capacity
from burnish.memory.oom_retry import retry_on_oom
from burnish.model import moe_experts
from burnish.model.activation_cache import ActivationCache
from burnish.model.decoder import Decoder, decoders
from burnish.model.device import release_memory
from burnish.model.kv_cache import PAGE, CacheCapacity
from burnish.model.network import Network
from burnish.types import Deliver, NamedWeights, Request, Round, Sampling, Trajectory


class BuiltinSampler:
    """What is cached lives for one session, so none of it can outlive the weights that made it."""

    def __init__(
        self,
        network: Network,
        chat: ChatFormat,
        cache_tokens: int,
        tape: ActivationCache | None = None,
        routed: bool = False,
        peers: ParallelAxis | None = None,
    ) -> None:
        """If `routed`, trajectories have their routes. `peers` share the network's weights."""
        # A graph would run the routers unheard.
        self.network = (
            replace(network, kernels=replace(network.kernels, capture=None)) if routed else network
        )
        self.routed, self.peers = routed, peers or ParallelAxis()
        self.chat = chat
        self.cache_tokens = cache_tokens
        self.tape = tape or ActivationCache(0)
        self.version = 0
        self.stopped: Callable[[], bool] = lambda: False
        """Asked between tokens. A yes ends the round, with its responses cut short."""

    @torch.no_grad()
    def load(self, weights: NamedWeights, version: int) -> None:
        own = dict(self.network.module.named_parameters())
        for name, tensor in weights:
            if own[name] is not tensor:
                own[name].copy_(tensor)
        self.version = version

    @contextmanager
    def session(self, sampling: Sampling, turns: bool = False) -> Iterator[Round]:
        release_memory(self.network.device)
        session = _Session(self, sampling, keeps=turns and self.network.shared and not self.routed)
        try:
            yield session.round
        finally:
            session.close()
        release_memory(self.network.device)

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Trajectory]]:
        """One round, as a group for each request."""
        groups: list[dict[int, Trajectory]] = [{} for _ in requests]
        with self.session(sampling) as run:
            run(requests, lambda place, sample, made: groups[place].update({sample: made}))
        return [[group[sample] for sample in sorted(group)] for group in groups]


class _Session:
    def __init__(self, sampler: BuiltinSampler, sampling: Sampling, keeps: bool) -> None:
        """If it `keeps` sequences for the next round, those have half of the cache's budget."""
        self._sampler = sampler
        self._sampling = sampling
        self._keeps = keeps
        self._stack = ExitStack()
        self._open: tuple[Callable[[CacheCapacity], Decoder], PrefixCache] | None = None

    def round(self, requests: Sequence[Request], deliver: Deliver) -> None:
        sampler = self._sampler
        delivered = set()

        @cache
        def prompt_text(place: int) -> str:
            return sampler.chat.decode(requests[place].prompt_ids, special=True)

        def attempt() -> None:
            for response in self._generate(requests):
                place, sample = response.request, response.sample
                if (place, sample) not in delivered:  # by an attempt that ran out of memory
                    delivered.add((place, sample))
                    made = self._trajectory(requests[place], prompt_text(place), response)
                    deliver(place, sample, made)

        if requests:
            retry_on_oom(attempt, lambda: self._shrink(requests), sampler.network.device)

    def close(self) -> None:
        self._open = None
        self._stack.close()

    def _generate(self, requests: Sequence[Request]) -> Iterator[Response]:
        sampler, sampling = self._sampler, self._sampling
        network, tape = sampler.network, sampler.tape
        if self._open is None:
            recorded = tape.tokens and sampling.trained
            recording = tape.record(network.module, network.head) if recorded else None
            pasts = PrefixCache(sampler.cache_tokens // 2 if self._keeps else 0)
            self._open = self._stack.enter_context(decoders(network, recording)), pasts
        make_decoder, pasts = self._open
        capacity = self._capacity(requests)
        decoder, routed = make_decoder(capacity), None
        if sampler.routed and sampling.trained:
            decoder = routed = RoutedDecoder(decoder, moe_experts.switches(network.module))
        generation = Generation(network, decoder, sampler.chat, sampling, pasts, sampler.stopped)
        scheduler = Scheduler(requests, sampling, capacity, network.shared)
        for response in generation.run(requests, scheduler):
            response.routes = routed.routes(response.cursor) if routed else ()
            yield response

    def _capacity(self, requests: Sequence[Request]) -> CacheCapacity:
        budget = self._sampler.cache_tokens // (1 + self._keeps)
        return plan_capacity(requests, self._sampling, budget, self._sampler.network.shared)

    def _shrink(self, requests: Sequence[Request]) -> str | None:
        sampler, failed = self._sampler, self._capacity(requests)
        self.close()
        if sampler.peers.size > 1:  # they are still in the pass that failed here
            raise OutOfMemory(
                "A rank of the sampler ran out of memory. Start the same run again with a "
                f"`rollout.cache_tokens` under {sampler.cache_tokens}."
            )
        if sampler.tape.give_up():
            return "rollout.reuse_tokens=0"
        used = min(sampler.cache_tokens, failed.pages * PAGE * (1 + self._keeps))
        if failed.rows == 1 and not (self._keeps and used > failed.prompt_tokens):
            return None
        sampler.cache_tokens = used // 2
        return f"rollout.cache_tokens={sampler.cache_tokens}"

    def _trajectory(self, request: Request, prompt_text: str, response: Response) -> Trajectory:
        return Trajectory(
            request.prompt_ids,
            tuple(response.tokens),
            tuple(response.logprobs),
            prompt_text,
            self._sampler.chat.reply_text(response.tokens),
            response.finish or "length",
            self._sampler.version,
            routes=response.routes,
        )
