"""Runs one multi-turn episode as a coroutine: the model and the environment take turns."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Protocol, TypeVar

from burnish.chat.chat_format import ChatFormat, Reply
from burnish.chat.image_parts import list_images
from burnish.config.schema import GradingConfig
from burnish.envs.adapter import EnvAdapter, EnvResponse, EnvSpec, EpisodeThread, EpisodeTimeout
from burnish.plugins.awaiting import wait_for_any
from burnish.plugins.calling import describe_fault
from burnish.rewards.grading import sum_grades, timeout_grade
from burnish.rollout.context import TokenContext, is_surely_too_long
from burnish.rollout.transcript import Transcript
from burnish.types import (
    Episode,
    Fault,
    FinishReason,
    Grade,
    Message,
    RewardInput,
    Task,
    TokenIds,
    Trajectory,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

_CLOSE_SECONDS = 10
"""How long a canceled episode waits for its environment to close."""
COUNTS = ("turns", "tool_calls", "tool_errors", "crashed", "split")
"""The keys of `Episode.counts` that every multi-turn episode has."""


class Generate(Protocol):
    """Samples one of an episode's replies."""

    async def __call__(
        self, prompt_ids: TokenIds, key: tuple[int, ...], limit: int, stop: tuple[str, ...] = ()
    ) -> Trajectory:
        """Sample a reply of at most `limit` tokens.

        `key` is a part of the reply's random seed, and must differ for each reply of an episode.
        """


class RunnableEpisode(Protocol):
    """One multi-turn episode, with an environment or an agent."""

    async def run(self, generate: Generate, grade: Callable[[RewardInput], None]) -> None:
        """Play the episode to its end, and pass it to `grade` if the rewards apply to it."""

    def episode(self, graded: Grade | None) -> Episode:
        """Return the finished episode, given the grade from its reward functions."""


class EpisodeFactory(ABC):
    """Creates a run's multi-turn episodes."""

    @property
    @abstractmethod
    def concurrency(self) -> int:
        """The most episodes that run at once."""

    @cached_property
    def slots(self) -> asyncio.Semaphore:
        """The semaphore that enforces `env.concurrency`. Steps that overlap share it."""
        return asyncio.Semaphore(self.concurrency)

    @abstractmethod
    def new_episode(self, task: Task) -> RunnableEpisode: ...


@dataclass(frozen=True)
class EnvEpisodes(EpisodeFactory):
    """The `EpisodeFactory` of a run with an environment or tools."""

    env_spec: EnvSpec
    chat: ChatFormat
    max_tokens: int
    """The maximum length of an episode, in tokens."""
    grading: GradingConfig

    @property
    def concurrency(self) -> int:
        return self.env_spec.config.concurrency

    def new_episode(self, task: Task) -> "EpisodeRunner":
        return EpisodeRunner(self, task)


class EpisodeRunner:
    """Runs one episode with an environment or tools.

    The environment's methods may block, so they are called in a separate thread.
    """

    def __init__(self, context: EnvEpisodes, task: Task) -> None:
        self._context = context
        self._task = task
        self._subject = f"On {task.origin}, the episode"
        self._history: list[Message] = []
        """The replies and observations before the last reply, as rewards receive them."""
        self._messages: list[Message] = []
        """The conversation including the last reply, in the form passed to the chat template."""
        self._reply: Reply
        self._steps: list[Grade] = []
        self._counts: Counter[str] = Counter()
        self._fixed_grade: Grade | None = None
        """The grade of an episode that crashed or timed out, which no reward function sees."""
        self._transcript: Transcript | None = None
        self._finish: FinishReason | None = None

    async def run(self, generate: Generate, grade: Callable[[RewardInput], None]) -> None:
        """Play the episode to its end, pass it to `grade`, and close its environment."""
        spec = self._context.env_spec
        async with self._context.slots:
            env, thread = EnvAdapter(spec, self._task), EpisodeThread(spec.config.timeout)
            try:
                await self._call_env(thread, env.open, self._begin)
                while not self._finish and (transcript := self._transcript):
                    turn = self._counts["turns"]
                    key = (turn,) if turn else ()
                    reply = await generate(transcript.context.tokens, key, self._tokens_left)
                    self._reply = transcript.add_reply(reply)
                    self._messages = [*transcript.context.conversation.messages, self._reply.turn]
                    self._counts["turns"] += 1
                    respond = partial(env.respond, self._reply, self._is_last)
                    await self._call_env(thread, respond, partial(self._apply_response, transcript))
            finally:
                closing = thread.submit(env.close)
                thread.stop()
                if not self._finish:  # The rollout is being canceled, and the process may soon end.
                    await wait_for_any([closing], _CLOSE_SECONDS)
            if not self._fixed_grade:
                grade(self._reward_input())
            await self._wait_until_closed(thread, closing)

    def episode(self, graded: Grade | None) -> Episode:
        """Return the finished episode, given the grade from its reward functions."""
        assert self._finish
        trajectories = self._transcript.trajectories if self._transcript else []
        steps = self._steps if self._context.env_spec.factory and not self._fixed_grade else []
        grade = sum_grades([*steps, *filter(None, [graded])])
        if steps:
            grade = replace(grade, scores={"env": sum_grades(steps).reward, **grade.scores})
        self._counts["split"] = len(trajectories) > 1
        counts = {name: float(self._counts[name]) for name in COUNTS}
        return Episode(
            trajectories,
            self._fixed_grade or grade,
            self._finish,
            counts,
            self._turn_lengths,
            step_rewards=tuple(step.reward or 0.0 for step in steps),
            messages=self._messages,
        )

    async def _call_env(
        self, thread: EpisodeThread, call: Callable[[], T], apply: Callable[[T], None]
    ) -> None:
        """Run `call` in the thread, and `apply` its result. A failure ends the episode."""
        result = thread.submit(call)
        try:
            await thread.wait_for(result)
        except EpisodeTimeout:
            if self._transcript:
                self._end("length", timeout_grade(self._context.grading, self._subject))
            else:
                self._crash(Fault(f"{self._subject} did not start within `env.timeout`."))
            return
        if error := result.exception():
            self._crash(describe_fault(error, self._subject))
            return
        try:
            apply(result.result())
        except Exception as error:  # The chat template may fail on what the environment returned.
            self._crash(describe_fault(error, self._subject))

    async def _wait_until_closed(self, thread: EpisodeThread, closing: Future[None]) -> None:
        with suppress(EpisodeTimeout):
            await thread.wait_for(closing)
            if (error := closing.exception()) and self._finish != "error":
                log.warning("%s", describe_fault(error, f"{self._subject}'s `close`").message)

    def _reward_input(self) -> RewardInput:
        assert self._transcript
        assert self._finish
        last = self._transcript.replies[-1]
        tokens = tuple(token for reply in self._transcript.replies for token in reply.response_ids)
        return RewardInput(
            self._task,
            last.text,
            tokens,
            self._finish,
            last.prompt_text,
            self._history,
            last.version,
            self._reply.message,
            self._turn_lengths,
        )

    @property
    def _turn_lengths(self) -> tuple[int, ...]:
        replies = self._transcript.replies if self._transcript else []
        return tuple(len(reply.response_ids) for reply in replies)

    @property
    def _tokens_left(self) -> int:
        """The most tokens that the next reply may have."""
        used = len(self._transcript.context.tokens) if self._transcript else 0
        return self._context.max_tokens - used

    @property
    def _is_last(self) -> bool:
        assert self._transcript
        cut_off = self._transcript.replies[-1].finish == "length"
        return cut_off or self._counts["turns"] >= self._context.env_spec.config.max_turns

    def _begin(self, prompt: list[Message]) -> None:
        if prompt != [{"role": "user", "content": self._task.prompt}]:
            images = tuple(list_images(prompt)) or self._task.images
            self._task = replace(self._task, prompt=_as_given(prompt, self._task), images=images)
        chat = self._context.chat
        conversation = chat.conversation(self._task, prompt)
        text = chat.render(conversation)
        if not is_surely_too_long(chat, text, self._context.max_tokens):
            tokens = chat.tokenize_conversation(conversation, text)
            self._transcript = Transcript(TokenContext(chat, conversation, text, tokens))
        if not self._transcript or self._tokens_left < 1:
            self._crash(Fault(f"{self._subject} has a prompt that fills `env.max_tokens`."))

    def _apply_response(self, transcript: Transcript, response: EnvResponse) -> None:
        self._steps.append(Grade(response.reward, response.metrics))
        self._counts.update(tool_calls=response.calls, tool_errors=response.errors)
        reply = transcript.replies[-1]
        if response.done or self._is_last:
            self._end(reply.finish if response.done else "length")
            return
        max_tokens = self._context.env_spec.config.max_observation_tokens
        transcript.observe(self._reply.turn, response.messages, max_tokens)
        if self._tokens_left < 1:
            self._end("length")
        else:
            self._history += [self._reply.message, *response.messages]

    def _crash(self, fault: Fault) -> None:
        self._counts["crashed"] = 1
        self._end("error", Grade(None, fault=fault))

    def _end(self, finish: FinishReason, grade: Grade | None = None) -> None:
        self._finish, self._fixed_grade = finish, grade


def _as_given(prompt: list[Message], task: Task) -> str | list[Message]:
    """Return `prompt` as text if it is one text-only user message and `task.prompt` is text."""
    is_text = len(prompt) == 1 and prompt[0]["role"] == "user" and isinstance(task.prompt, str)
    return prompt[0]["content"] if is_text and "images" not in prompt[0] else prompt
