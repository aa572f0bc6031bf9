"""The `ChatSession` of `burnish serve`, which samples as each request asks and records nothing."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace

from burnish.agents.prompts import build_conversation, check_vocabulary
from burnish.config.schema import RolloutConfig
from burnish.endpoint.protocol import (
    PROMPT_TOO_LONG,
    ChatChoice,
    ChatRequest,
    ChatResult,
    RequestError,
)
from burnish.endpoint.replies import build_choice
from burnish.errors import UserError
from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.inference.engine import Engine
from burnish.rollout.context import is_surely_too_long
from burnish.types import Distribution, Request, Sampling, TokenIds, ToolSchema, Trajectory

_MIN_TEMPERATURE = 1e-4
"""A temperature below this means greedy decoding, since dividing the logits by it may overflow."""
_CACHED_CONVERSATIONS = 16
_MIN_STREAM_INTERVAL, _SECONDS_PER_STREAM = 0.05, 0.005
"""These set the seconds between a stream's updates.

The interval is `_SECONDS_PER_STREAM` times the number of open streams, and at least
`_MIN_STREAM_INTERVAL`. It grows with the number of streams because each update parses the whole
reply.
"""
_HELD_CHARACTERS = 16
"""The number of characters at the end of an unfinished reply that are not streamed yet, because
they may be the start of a marker such as `</think>`."""


class ServingSession:
    """Answers all clients' chat requests. `defaults` fills in unset sampling parameters."""

    def __init__(
        self, model: str, engine: Engine, defaults: RolloutConfig, max_length: int
    ) -> None:
        self.model, self.max_length, self.sampler = model, max_length, BuiltinSampler(engine)
        self._engine, self._chat, self._defaults = engine, engine.chat, defaults
        self._vocabulary = engine.network.module.config.get_text_config().vocab_size
        self._streams = 0

    async def complete(self, request: ChatRequest) -> ChatResult:
        prompt, sampling = self._tokenize(request), self._sampling(request)
        seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
        room = self.max_length - len(prompt)
        requests = [
            Request(prompt, sampling, (seed, n), room, concurrent_episodes=_CACHED_CONVERSATIONS)
            for n in range(request.n)
        ]
        # With tools, do not stream: only a finished reply can be split into text and tool calls.
        report = request.on_progress if request.n == 1 and not request.tools else None
        async with asyncio.TaskGroup() as group:
            replies = [group.create_task(self.sampler.generate(x)) for x in requests]
            if report:
                await self._report_progress(requests[0], replies[0], report)
        return ChatResult(
            [self._parse(x.result(), request.tools, sampling.stop, bool(report)) for x in replies]
        )

    def _tokenize(self, request: ChatRequest) -> TokenIds:
        try:
            text = self._chat.render(conversation := build_conversation(self._chat, request))
            is_oversized = is_surely_too_long(self._chat, text, self.max_length)
            prompt = () if is_oversized else self._chat.tokenize_conversation(conversation, text)
        except UserError as error:
            raise RequestError(str(error), param="messages") from None
        if is_oversized or len(prompt) >= self.max_length:
            problem = f"The prompt leaves no room for a reply in {self.max_length} tokens."
            raise RequestError(problem, code=PROMPT_TOO_LONG, param="messages")
        check_vocabulary(prompt, self._vocabulary)
        return prompt

    def _sampling(self, request: ChatRequest) -> Sampling:
        defaults = self._defaults
        temperature = defaults.temperature if request.temperature is None else request.temperature
        distribution = Distribution(
            temperature if temperature >= _MIN_TEMPERATURE else 0.0,
            request.top_p or defaults.top_p,
            defaults.top_k if request.top_k is None else request.top_k or None,
        )
        max_tokens = request.max_tokens or defaults.max_new_tokens
        return Sampling(distribution, request.n, max_tokens, (*request.stop, *defaults.stop))

    def _parse(
        self,
        trajectory: Trajectory,
        tools: Sequence[ToolSchema],
        stop: Sequence[str],
        is_live: bool,
    ) -> ChatChoice:
        tokens, prompt_text = trajectory.response_ids, trajectory.prompt_text
        reply = self._chat.parse_reply(tokens, prompt_text, tools)
        return build_choice(self._chat, trajectory, reply, stop, secrets.token_hex(), is_live)

    async def _report_progress(
        self,
        request: Request,
        reply: asyncio.Task[Trajectory],
        report: Callable[[ChatResult], None],
    ) -> None:
        """Report the text of `reply` at intervals, until it is done."""
        prompt_text = self._chat.decode(request.prompt_ids, special=True)
        stop = request.sampling.stop
        held = max(_HELD_CHARACTERS, *map(len, stop), 0)
        self._streams += 1
        try:
            while not reply.done():
                if tokens := self._engine.tokens_so_far(request):
                    partial = Trajectory(
                        request.prompt_ids, tokens, (), prompt_text, "", "length", 0
                    )
                    choice = self._parse(partial, (), stop, is_live=True)
                    report(ChatResult([_hold_back(choice, held)]))
                interval = max(_MIN_STREAM_INTERVAL, self._streams * _SECONDS_PER_STREAM)
                await asyncio.wait([reply], timeout=interval)
        finally:
            self._streams -= 1


def _hold_back(choice: ChatChoice, characters: int) -> ChatChoice:
    """Remove the end of an unfinished reply, which later tokens may change."""

    def settled(text: str) -> str:
        return text.rstrip("\N{REPLACEMENT CHARACTER}")[:-characters].rstrip()

    message = choice.message.copy()
    if message["content"].strip():
        message["content"] = settled(message["content"])
    else:
        message |= {
            "content": "",
            "reasoning_content": settled(message.get("reasoning_content", "")),
        }
    return replace(choice, message=message)
