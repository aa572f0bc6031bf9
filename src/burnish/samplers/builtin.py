"""The sampler that needs no server: it runs on the learner's own weights."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from burnish.errors import Diverged
from burnish.model.cache import PAGE, Capacity
from burnish.model.chat import ChatFormat
from burnish.model.decoding import Decoder, open_decoder
from burnish.model.device import release_memory
from burnish.model.network import Network
from burnish.model.shortage import with_less_if_short
from burnish.model.tape import Tape
from burnish.samplers.draw import Choice, choose
from burnish.samplers.scheduler import Response, Scheduler, plan_capacity, prefill_passes
from burnish.types import Finish, NamedWeights, Request, Sampling, Trajectory

_BURST = 16
"""With graphs, how many passes go by before the host looks at their tokens. A response that ends
within a burst keeps its row to the burst's end, and what is drawn for it there is dropped."""


class BuiltinSampler:
    """The cache lives for one call of `sample`, so none can outlive the weights that filled it."""

    def __init__(
        self, network: Network, chat: ChatFormat, cache_tokens: int, tape: Tape | None = None
    ) -> None:
        self._network = network
        self._chat = chat
        self._cache_tokens = cache_tokens
        self._tape = tape or Tape(0)
        self._version = 0

    @torch.no_grad()
    def load(self, weights: NamedWeights, version: int) -> None:
        own = dict(self._network.module.named_parameters())
        for name, tensor in weights:
            if own[name] is not tensor:
                own[name].copy_(tensor)
        self._version = version

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Trajectory]]:
        if not requests:
            return []
        device = self._network.device
        release_memory(device)
        responses = with_less_if_short(
            lambda: list(self._generate(requests, sampling)),
            partial(self._shrink, requests, sampling),
            device,
        )
        release_memory(device)
        prompts = [self._chat.decode(request.prompt_ids, special=True) for request in requests]
        groups: list[list[Trajectory]] = [[] for _ in requests]
        for response in sorted(responses, key=lambda response: response.sample):
            number = response.request
            groups[number].append(self._trajectory(requests[number], prompts[number], response))
        return groups

    def _capacity(self, requests: Sequence[Request], sampling: Sampling) -> Capacity:
        return plan_capacity(requests, sampling, self._cache_tokens, self._network.shared)

    def _shrink(self, requests: Sequence[Request], sampling: Sampling) -> str | None:
        if self._tape.give_up():
            return "rollout.reuse_tokens=0"
        failed = self._capacity(requests, sampling)
        if failed.rows == 1:
            return None
        self._cache_tokens = min(self._cache_tokens, failed.pages * PAGE) // 2
        return f"rollout.cache_tokens={self._cache_tokens}"

    def _generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Response]:
        capacity = self._capacity(requests, sampling)
        scheduler = Scheduler(requests, sampling.samples, capacity, self._network.shared)
        first_logits: dict[int, Tensor] = {}
        network, tape = self._network, self._tape
        recording = (
            tape.record(network.module, network.head) if tape.tokens and sampling.trained else None
        )
        with open_decoder(network, capacity, recording) as decoder:
            while scheduler.busy:
                prompts, started = scheduler.admit()
                for some in prefill_passes(prompts):
                    first_logits.update(zip(some, decoder.prefill(some), strict=True))
                if started:
                    logits = torch.stack([first_logits[response.slot] for response in started])
                    self._extend(started, [_choose(logits, started, sampling)], sampling)
                else:
                    running = scheduler.running
                    self._extend(running, self._burst(decoder, running, sampling), sampling)
                yield from scheduler.retire()

    def _burst(self, decoder: Decoder, running: list[Response], sampling: Sampling) -> list[Choice]:
        """Some more tokens for each response. Between passes, nothing waits for the device."""
        left = sampling.max_new_tokens - max(len(response.tokens) for response in running)
        steps = min(left, _BURST if self._network.kernels.capture else 1)
        decoder.seat([response.cursor for response in running], steps)
        tokens = self._network.ids([response.tokens[-1] for response in running])
        choices = []
        for _ in range(steps):
            choices.append(_choose(decoder.step(tokens), running, sampling))
            tokens = choices[-1].tokens
        return choices

    def _extend(self, responses: list[Response], choices: list[Choice], sampling: Sampling) -> None:
        tokens, logprobs = (torch.stack(x, 1).tolist() for x in zip(*choices, strict=True))
        for response, *drawn in zip(responses, tokens, logprobs, strict=True):
            for token, logprob in zip(*drawn, strict=True):
                if math.isnan(logprob):  # one bad logit spoils its whole row
                    raise Diverged(
                        "The model's logits are no longer finite. Start a new run with a lower "
                        "`train.lr`."
                    )
                response.tokens.append(token)
                response.logprobs.append(logprob)
                response.finish = self._finish(response.tokens, sampling)
                if response.finish:
                    break

    def _finish(self, tokens: list[int], sampling: Sampling) -> Finish | None:
        if tokens[-1] in self._chat.end_tokens:
            return "stop"
        if sampling.stop:
            # A token is a byte or more, and decoding may drop the first one's leading space.
            window = max(len(stop.encode()) for stop in sampling.stop) + 1
            tail = self._chat.decode(tokens[-window:], special=True)
            if any(stop in tail for stop in sampling.stop):
                return "stop"
        return "length" if len(tokens) == sampling.max_new_tokens else None

    def _trajectory(self, request: Request, prompt_text: str, response: Response) -> Trajectory:
        assert response.finish is not None
        tokens = response.tokens
        text = self._chat.decode(tokens[:-1] if tokens[-1] in self._chat.end_tokens else tokens)
        return Trajectory(
            request.prompt_ids,
            tuple(tokens),
            tuple(response.logprobs),
            prompt_text,
            text,
            response.finish,
            self._version,
        )


def _choose(logits: Tensor, responses: Sequence[Response], sampling: Sampling) -> Choice:
    return choose(logits, sampling.distribution, [response.stream for response in responses])
