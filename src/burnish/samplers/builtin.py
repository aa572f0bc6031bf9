"""The sampler that needs no server: it runs on the learner's own weights."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from burnish.errors import Diverged
from burnish.model.chat import ChatFormat
from burnish.model.decoding import make_decoder
from burnish.model.distribution import make_policy_
from burnish.model.head import Head
from burnish.model.memory import naming_the_remedy
from burnish.model.network import Network
from burnish.samplers.draw import draw
from burnish.samplers.scheduler import Response, Scheduler, plan_capacity
from burnish.types import Finish, NamedWeights, Request, Sampling, Trajectory


class BuiltinSampler:
    """The cache lives for one call of `sample`, so none can outlive the weights that filled it."""

    def __init__(self, network: Network, chat: ChatFormat, cache_tokens: int) -> None:
        self._network = network
        self._chat = chat
        self._cache_tokens = cache_tokens
        self._version = 0

    @torch.no_grad()
    def load(self, weights: NamedWeights, version: int) -> None:
        own = dict(self._network.module.named_parameters())
        for name, tensor in weights:
            if own[name] is not tensor:
                own[name].copy_(tensor)
        self._version = version

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Trajectory]]:
        with naming_the_remedy("`rollout.cache_tokens`"), self._network.decoding() as head:
            responses = list(self._generate(requests, sampling, head)) if requests else []
        prompts = [self._chat.decode(request.prompt_ids, special=True) for request in requests]
        groups: list[list[Trajectory]] = [[] for _ in requests]
        for response in sorted(responses, key=lambda response: response.sample):
            number = response.request
            groups[number].append(self._trajectory(requests[number], prompts[number], response))
        return groups

    def _generate(
        self, requests: Sequence[Request], sampling: Sampling, head: Head
    ) -> Iterator[Response]:
        shared = self._network.shared
        capacity = plan_capacity(requests, sampling, self._cache_tokens, shared)
        scheduler = Scheduler(requests, sampling.samples, capacity, shared)
        decoder = make_decoder(self._network, capacity)
        prompt_ends: dict[int, Tensor] = {}
        while scheduler.busy:
            cursors = [response.cursor for response in scheduler.running]
            features = [decoder.step(cursors)] if cursors else []
            prompts, started = scheduler.admit()
            if prompts:
                prompt_ends.update(zip(prompts, decoder.prefill(prompts).split(1), strict=True))
            features += [prompt_ends[response.slot] for response in started]
            self._extend(scheduler.running, head.logits(torch.cat(features)), sampling)
            yield from scheduler.retire()

    def _extend(self, responses: list[Response], logits: Tensor, sampling: Sampling) -> None:
        """Add one token to each response."""
        policy = make_policy_(logits, sampling.distribution)
        if policy.probs[:, 0].isnan().any():  # one bad logit spoils its whole row
            raise Diverged(
                "The model's logits are no longer finite. Start a new run with a lower `train.lr`."
            )
        if sampling.distribution.temperature == 0:
            tokens = policy.logprobs.argmax(-1)
        else:
            tokens = draw(policy.probs, [response.stream for response in responses])
        logprobs = policy.logprobs.gather(1, tokens[:, None])[:, 0]
        for response, token, logprob in zip(
            responses, tokens.tolist(), logprobs.tolist(), strict=True
        ):
            response.tokens.append(token)
            response.logprobs.append(logprob)
            response.finish = self._finish(response.tokens, sampling)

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
