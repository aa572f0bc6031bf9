"""Answers an agent's requests in one episode, and records the replies that the agent receives."""

import asyncio
import hashlib
import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from burnish.agents.call_tree import CallTree, SampledReply
from burnish.agents.prompts import build_conversation, check_vocabulary
from burnish.chat.chat_format import ChatFormat
from burnish.config.schema import Config
from burnish.endpoint.protocol import (
    PROMPT_TOO_LONG,
    ChatChoice,
    ChatRequest,
    ChatResult,
    RequestError,
)
from burnish.endpoint.replies import build_choice
from burnish.errors import UserError
from burnish.images import images_in, plain_ids
from burnish.plugins.awaiting import Clock
from burnish.rollout.context import TokenContext, is_surely_too_long
from burnish.rollout.episode import Generate
from burnish.types import Task

log = logging.getLogger(__name__)

TURN_LIMIT = "`env.max_turns`"
"""The text by which the "too many turns" error is recognized. Its error code cannot be used for
that, because some clients keep only the message."""
TOKEN_LIMIT = "`env.max_tokens`"
"""The text by which the "no room for a reply" error is recognized."""


@dataclass
class SessionSettings:
    """What the sessions of all of a run's episodes share."""

    config: Config
    chat: ChatFormat
    max_tokens: int
    """The maximum length of a request's prompt and reply together."""
    vocab_size: int
    _has_reported: bool = False

    def report_ignored_sampling(self, request: ChatRequest) -> None:
        """Say once that the client's sampling parameters have no effect."""
        is_set = any(x is not None for x in (request.temperature, request.top_p, request.top_k))
        if is_set and not self._has_reported:
            self._has_reported = True
            log.info(
                "The agent's `temperature`, `top_p` and `top_k` are ignored. Sampling follows "
                "`rollout` and `eval`, because the learner must use the same distribution."
            )


@dataclass(eq=False)
class _ModelCall:
    """One of the agent's requests, with the task that samples its replies. Retries share it."""

    request: ChatRequest
    sampling_task: asyncio.Task[list[tuple[SampledReply, ChatChoice]]]
    waiting: int = 0
    """How many HTTP connections are waiting for the replies."""
    delivered: bool = False


class AgentSession:
    """The `ChatSession` of one episode. Only the replies that reach the agent are trained on."""

    def __init__(self, settings: SessionSettings, task: Task, generate: Generate) -> None:
        self._settings, self._task, self._generate = settings, task, generate
        self._chat, self._limits = settings.chat, settings.config.env
        self.model = str(settings.config.model.name)
        self.tree = CallTree(self._chat)
        self.counts: Counter[str] = Counter()
        self.clock = Clock(self._limits.timeout)
        """Counts time toward `env.timeout`. It is paused while the agent waits for a reply."""
        self.last_reply: tuple[SampledReply, ChatChoice] | None = None
        """The latest reply that the agent has received, or the first of them if `n` was above 1."""
        self.limit_error: str | None = None
        """The message of the latest error for a turn or token limit, without its final period."""
        self.refusals = 0
        """How many such errors the agent has received since its last accepted request."""
        self.aborted: Future[None] = Future()
        """A future that completes when the agent must be stopped. It holds any sampling error."""
        self._calls: list[_ModelCall] = []
        self._samples_by_prompt: Counter[bytes] = Counter()
        self._waiting = 0

    async def complete(self, request: ChatRequest) -> ChatResult:
        call = self._find_retried_call(request) or self._start_call(request)
        with self._waiting_for(call):
            # Sampling goes on if the client disconnects, so that its retry does not start over.
            await asyncio.wait([call.sampling_task])
        if call.sampling_task.cancelled() or call.sampling_task.exception():
            raise RequestError("The episode has ended.", 409, "episode_ended")
        sampled = call.sampling_task.result()
        if not call.delivered:
            call.delivered, self.last_reply = True, sampled[0]
            for reply, choice in sampled:
                self.tree.add(reply)
                is_own_limit = len(reply.trajectory.response_ids) == request.max_tokens
                self.counts["truncated_turns"] += choice.finish == "length" and not is_own_limit
                self.counts.update(turns=1, tool_calls=len(choice.message.get("tool_calls", ())))
        return ChatResult([choice for _, choice in sampled])

    async def aclose(self) -> None:
        """Stop sampling the replies that nobody will receive."""
        for call in self._calls:
            call.sampling_task.cancel()
        await asyncio.gather(*(call.sampling_task for call in self._calls), return_exceptions=True)

    def is_limit_error(self, error: BaseException) -> bool:
        """Return whether a turn or token limit is the likely cause of the agent's exception.

        A later, accepted request shows that the agent recovered from a limit, unless its requests
        were concurrent. In that case, the exception quotes the limit's message.
        """
        is_quoted = any(limit in repr(error) for limit in (TURN_LIMIT, TOKEN_LIMIT))
        return bool(self.refusals or (self.limit_error and is_quoted))

    def _find_retried_call(self, request: ChatRequest) -> _ModelCall | None:
        """Return the earlier call whose reply this request asks for again, if there is one.

        An agent may also repeat a request on purpose, to get another reply. So a call is reused
        only if its client gave up on it, or if the request says that it is a retry.
        """
        original = replace(request, is_retry=False)
        same = [call for call in self._calls if call.request == original]
        abandoned = [call for call in same if not call.delivered and not call.waiting]
        if abandoned:
            return abandoned[0]
        return same[-1] if same and request.is_retry else None

    def _start_call(self, request: ChatRequest) -> _ModelCall:
        max_turns = self._limits.max_turns
        if sum(call.request.n for call in self._calls) + request.n > max_turns:
            problem = f"An episode may sample at most {max_turns} replies ({TURN_LIMIT})"
            raise self._refuse(problem, "max_turns_exceeded")
        context, parent = self._tokenize(request)
        self.refusals = 0
        self._settings.report_ignored_sampling(request)
        # A reply's random stream depends on its prompt, and on how often that has been sampled. So
        # it does not matter in which order concurrent requests arrive.
        ids = np.array(plain_ids(context.tokens), "<u4").tobytes()
        images = "".join(image.digest for image in images_in(context.tokens))
        digest = hashlib.sha256(ids + images.encode()).digest()
        first = self._samples_by_prompt[digest]
        self._samples_by_prompt[digest] += request.n
        seeds = [(int.from_bytes(digest[:7]), first + n) for n in range(request.n)]
        sampling = asyncio.create_task(self._sample(request, context, parent, seeds))
        self._calls.append(call := _ModelCall(replace(request, is_retry=False), sampling))
        return call

    def _tokenize(self, request: ChatRequest) -> tuple[TokenContext, SampledReply | None]:
        max_tokens = self._settings.max_tokens
        conversation = build_conversation(self._chat, request, self._task.system)
        text = "".join(m["content"] for m in request.messages if m["role"] != "assistant")
        if not is_surely_too_long(self._chat, text, max_tokens):
            try:
                context, parent = self.tree.tokenize(conversation)
            except UserError as error:
                raise RequestError(str(error), param="messages") from None
            check_vocabulary(context.tokens, self._settings.vocab_size)
            if len(context.tokens) < max_tokens:
                return context, parent
        raise self._refuse(
            f"The messages leave no room for a reply within {max_tokens} tokens "
            f"({TOKEN_LIMIT}, or the model's context window)",
            PROMPT_TOO_LONG,
        )

    def _refuse(self, problem: str, code: str) -> RequestError:
        """Return the error for a request that exceeds the turn or token limit.

        After more than `env.max_turns` such errors in a row, this also stops the agent.
        """
        self.limit_error = problem
        self.refusals += 1
        if self.refusals > self._limits.max_turns:
            self._abort()
        return RequestError(f"{problem}.", code=code)

    async def _sample(
        self,
        request: ChatRequest,
        context: TokenContext,
        parent: SampledReply | None,
        seeds: list[tuple[int, int]],
    ) -> list[tuple[SampledReply, ChatChoice]]:
        position = self.tree.next_position(parent)
        room = self._settings.max_tokens - len(context.tokens)
        limit = min(room, request.max_tokens or room)
        try:
            trajectories = await asyncio.gather(
                *(self._generate(context.tokens, seed, limit, request.stop) for seed in seeds)
            )
        except Exception as error:  # This is the sampler's failure, and not the agent's.
            self._abort(error)
            raise
        chat, sampled = self._chat, []
        stop = (*request.stop, *self._settings.config.rollout.stop)
        for seed, trajectory in zip(seeds, trajectories, strict=True):
            parsed = chat.parse_reply(
                trajectory.response_ids, trajectory.prompt_text, request.tools
            )
            self.counts["tool_errors"] += sum(bool(call.problem) for call in parsed.calls)
            trajectory = replace(trajectory, text=parsed.text)
            build = partial(build_choice, chat, trajectory, parsed, call_id_seed=str(seed))
            choice = build(stop)
            uncut = build(()) if choice.stop_string else choice
            reply = SampledReply(context, trajectory, uncut.message, parent, (*position, *seed))
            sampled.append((reply, choice))
        return sampled

    def _abort(self, error: Exception | None = None) -> None:
        if self.aborted.done():
            return
        if error:
            self.aborted.set_exception(error)
        else:
            self.aborted.set_result(None)

    @contextmanager
    def _waiting_for(self, call: _ModelCall) -> Iterator[None]:
        """Count one connection as waiting for `call`, and pause the agent's clock meanwhile."""
        call.waiting += 1
        self._waiting += 1
        self.clock.run(False)
        try:
            yield
        finally:
            call.waiting -= 1
            self._waiting -= 1
            self.clock.run(not self._waiting)
