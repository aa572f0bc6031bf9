"""The built-in sampler's step: admit, prefill, draw, retire."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.chat.chat_format import ChatFormat
from burnish.errors import Diverged
from burnish.inference.prefix_cache import PrefixCache
from burnish.inference.sampling import SampledTokens, choose
from burnish.inference.scheduler import Response, Scheduler, prefill_passes
from burnish.model.decoder import Decoder
from burnish.model.network import Network
from burnish.types import Finish, Request, Sampling

_BURST = 16
"""With graphs, how many passes go by before the host looks at their tokens. A response that ends
within a burst keeps its row to the burst's end, and what is drawn for it there is dropped."""


@dataclass(frozen=True)
class Generation:
    network: Network
    decoder: Decoder
    chat: ChatFormat
    sampling: Sampling
    pasts: PrefixCache
    stopped: Callable[[], bool]

    def run(self, requests: Sequence[Request], scheduler: Scheduler) -> Iterator[Response]:
        """Each response, as soon as it ends. Once `stopped`, those under way, with no finish."""
        self.pasts.begin_round(requests)
        first_logits: dict[int, Tensor] = {}
        while scheduler.busy:
            if self.stopped():
                yield from scheduler.running
                return
            admitted, started = scheduler.admit()
            first_logits |= self._prefill(admitted, requests)
            if started:
                logits = torch.stack([first_logits[response.slot] for response in started])
                self._extend(started, [self._choose(logits, started)])
            else:
                self._extend(scheduler.running, self._burst(scheduler.running))
            for response in scheduler.retire():
                sequence = (*requests[response.request].prompt_ids, *response.tokens)
                if self.pasts.wants(sequence):
                    self.pasts.keep(sequence, self.decoder.past(response.cursor))
                yield response

    def _prefill(self, admitted: dict[int, int], requests: Sequence[Request]) -> dict[int, Tensor]:
        logits: dict[int, Tensor] = {}
        for resumed in self.pasts.passes(admitted, requests):
            slots = [prompt.slot for prompt in resumed]
            logits.update(zip(slots, self.decoder.resume(resumed), strict=True))
        rest = {slot: requests[n].prompt_ids for slot, n in admitted.items() if slot not in logits}
        for some in prefill_passes(rest):
            logits.update(zip(some, self.decoder.prefill(some), strict=True))
        return logits

    def _burst(self, running: list[Response]) -> list[SampledTokens]:
        """Some more tokens for each response. Between passes, nothing waits for the device."""
        left = min(response.limit - len(response.tokens) for response in running)
        steps = min(left, _BURST if self.network.kernels.capture else 1)
        self.decoder.seat([response.cursor for response in running], steps)
        tokens = self.network.ids([response.tokens[-1] for response in running])
        choices = []
        for _ in range(steps):
            choices.append(self._choose(self.decoder.step(tokens), running))
            tokens = choices[-1].tokens
        return choices

    def _choose(self, logits: Tensor, responses: Sequence[Response]) -> SampledTokens:
        return choose(logits, self.sampling.distribution, [r.stream for r in responses])

    def _extend(self, responses: list[Response], choices: list[SampledTokens]) -> None:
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
                response.finish = finish_of(
                    response.tokens, self.chat, self.sampling.stop, response.limit
                )
                if response.finish:
                    break


def finish_of(
    tokens: list[int], chat: ChatFormat, stop: Sequence[str], limit: int
) -> Finish | None:
    if tokens[-1] in chat.end_tokens:
        return "stop"
    if stop:
        # A token is a byte or more, and decoding may drop the first one's leading space.
        window = max(len(text.encode()) for text in stop) + 1
        tail = chat.decode(tokens[-window:], special=True)
        if any(text in tail for text in stop):
            return "stop"
    return "length" if len(tokens) == limit else None
