"""The built-in sampler's decode loop: admit requests, prefill, sample tokens, retire."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.chat.chat_format import ChatFormat
from burnish.errors import Diverged
from burnish.inference.prefix_cache import PrefixCache
from burnish.inference.sampling import SampledTokens, choose
from burnish.inference.scheduler import Response, Scheduler, prefill_batches
from burnish.model.decoder import Decoder
from burnish.model.network import Network
from burnish.types import FinishReason, Request, Sampling

_BURST = 16
"""With CUDA graphs, the number of decode steps between host synchronizations. A response that ends
within a burst keeps its row until the burst ends, and its extra tokens are dropped."""


@dataclass(frozen=True)
class Generation:
    """Runs the decode loop for one round of requests."""

    network: Network
    decoder: Decoder
    chat: ChatFormat
    sampling: Sampling
    prefix_cache: PrefixCache
    should_stop: Callable[[], bool]

    def run(self, requests: Sequence[Request], scheduler: Scheduler) -> Iterator[Response]:
        """Yield each response as it ends. On `should_stop`, yield the unfinished ones too."""
        self.prefix_cache.begin_round(requests)
        first_logits: dict[int, Tensor] = {}
        while scheduler.busy:
            if self.should_stop():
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
                if self.prefix_cache.should_keep(sequence):
                    self.prefix_cache.keep(sequence, self.decoder.past(response.cursor))
                yield response

    def _prefill(self, admitted: dict[int, int], requests: Sequence[Request]) -> dict[int, Tensor]:
        logits: dict[int, Tensor] = {}
        for resumed in self.prefix_cache.pop_batches(admitted, requests):
            slots = [prompt.slot for prompt in resumed]
            logits.update(zip(slots, self.decoder.resume(resumed), strict=True))
        rest = {slot: requests[n].prompt_ids for slot, n in admitted.items() if slot not in logits}
        for batch in prefill_batches(rest):
            logits.update(zip(batch, self.decoder.prefill(batch), strict=True))
        return logits

    def _burst(self, running: list[Response]) -> list[SampledTokens]:
        """Run one or more decode steps for all responses, without waiting for the device."""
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
        for response, *sampled in zip(responses, tokens, logprobs, strict=True):
            for token, logprob in zip(*sampled, strict=True):
                if math.isnan(logprob):  # One non-finite logit makes its whole row NaN.
                    raise Diverged(
                        "The model's logits are no longer finite. Start a new run with a lower "
                        "`train.lr`."
                    )
                response.tokens.append(token)
                response.logprobs.append(logprob)
                response.finish = check_finish(
                    response.tokens, self.chat, self.sampling.stop, response.limit
                )
                if response.finish:
                    break


def check_finish(
    tokens: list[int], chat: ChatFormat, stop: Sequence[str], limit: int
) -> FinishReason | None:
    """Return the finish reason if the response ends at its last token, and otherwise None."""
    if tokens[-1] in chat.end_tokens:
        return "stop"
    if stop:
        # A token is a byte or more, and decoding may drop the first one's leading space.
        window = max(len(text.encode()) for text in stop) + 1
        tail = chat.decode(tokens[-window:], special=True)
        if any(text in tail for text in stop):
            return "stop"
    return "length" if len(tokens) == limit else None
