"""Connects an episode to the user's environment and tools, which respond to each model reply.

Each episode has a thread, so that its environment can block and can be abandoned on a timeout.
"""

import inspect
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path, PurePath
from queue import SimpleQueue
from typing import Any, TypeVar

from burnish.chat.chat_format import Reply
from burnish.chat.image_files import is_image_object
from burnish.chat.image_parts import image_arguments, load_images
from burnish.chat.messages import parse_messages
from burnish.chat.tool_calls import ParsedCall
from burnish.config.env import OPENENV_PREFIX, EnvConfig, McpServerConfig
from burnish.envs.env import Env, Step
from burnish.envs.mcp_tools import McpServer, McpTool
from burnish.envs.openenv import ActionTool, OpenEnvServer, OpenEnvSession
from burnish.envs.tools import ServerLost, Tool, to_parts
from burnish.errors import UserError, did_you_mean, first_line
from burnish.plugins.awaiting import Clock, await_if_needed, run_concurrently, track_timeout
from burnish.plugins.calling import Signature, extract_metrics, to_finite_float
from burnish.plugins.finding import PassedObjects, Plugin, find
from burnish.redaction import public_name, redact
from burnish.types import Message, Metrics, Task

BUILTIN = {"guess": "burnish.envs.builtin:Guess"}

_MAX_CALLS_PER_REPLY = 16


class EnvSpec:
    """The environment class and the tools that the `env` config section names, loaded once."""

    def __init__(self, config: EnvConfig, given: PassedObjects) -> None:
        self.config = config
        self.where = f"The environment `{public_name(config.name or '')}`"
        self.factory: Plugin | None = None
        self.sources: dict[str, bytes] = {}
        """Extra source files to fingerprint. Always empty, since only an `AgentSpec` has any."""
        self.needs_prompts = not config.name
        """Whether each row must have a prompt. An environment may write its own instead."""
        self._openenv: OpenEnvServer | None = None
        if config.name and config.name.startswith(OPENENV_PREFIX):
            self._openenv = OpenEnvServer(config, self.where)
            self.factory = partial(OpenEnvSession, self._openenv)
        elif config.name:
            self.factory = find(config.name, "env.name", given, BUILTIN)
            Signature(self.factory, self.where).check_options(config.options)
        self._tool_sources = [
            McpServer(x, config.timeout) if isinstance(x, McpServerConfig) else Tool(x, given)
            for x in config.tools
        ]
        self.mcp_servers = [x for x in self._tool_sources if isinstance(x, McpServer)]

    @cached_property
    def tools(self) -> dict[str, Tool | McpTool | ActionTool]:
        """Every tool that the model may call, by name. The first use contacts any servers."""
        listed: list[Tool | McpTool | ActionTool] = [*self._openenv.tools] if self._openenv else []
        for source in self._tool_sources:
            listed += source.list_tools() if isinstance(source, McpServer) else [source]
        tools = {tool.name: tool for tool in listed}
        if repeated := [tool.name for tool in listed if tools[tool.name] is not tool]:
            raise UserError(
                f"`env.tools`: two tools are named `{repeated[0]}`. Rename one, or leave it out of "
                "its server's `allowed_tools`."
            )
        return tools

    def make_env(self) -> Any:
        """Create an environment for one episode. Returns None if there are only tools."""
        return self.factory and Signature(self.factory, self.where).call(self.config.options)

    @property
    def user_code(self) -> dict[str, Plugin]:
        """Maps `env.name` to the environment's class, for fingerprinting. Empty for OpenEnv."""
        name = self.config.name
        return {name: self.factory} if name and self.factory and not self._openenv else {}

    def columns_taken(self) -> list[str] | None:
        """Return the dataset columns that the environment's `reset` takes, or None for any."""
        if self._openenv:
            return ["seed", *self._openenv.options.columns_taken]
        if not isinstance(self.factory, type):
            return None if self.factory else []  # A function may return any class.
        reset = getattr(self.factory, "reset", None)
        parameters = inspect.signature(reset).parameters.values() if reset else ()
        if any(p.kind is p.VAR_KEYWORD or p.name == "columns" for p in parameters):
            return None
        return [p.name for p in parameters if p.name not in ("self", "prompt")]

    def check(self, task: Task) -> None:
        """Raise `UserError` at start-up if the environment cannot run on tasks like this one."""
        if self._openenv:
            self._openenv.check(task)
            return
        try:
            env = self.make_env()
        except Exception as error:
            raise UserError(
                f"{self.where} cannot be created: {type(error).__name__}: {first_line(error)}. "
                "Its arguments come from `env.options`."
            ) from error
        if not self.factory:
            return
        if not hasattr(env, "step") or getattr(type(env), "step", None) is Env.step:
            raise UserError(f"{self.where} has no `step` method.")
        try:
            inspect.signature(env.step).bind("")
        except TypeError:
            raise UserError(f"{self.where} should have `step(self, response)`.") from None
        if hasattr(env, "reset"):
            reset = Signature(env.reset, f"{self.where}, in `reset`,")
            reset.check(_reset_arguments(task, reset), task.origin)
        with suppress(Exception):  # `close` may fail because `reset` was not called.
            await_if_needed(env.close())


@dataclass(frozen=True)
class EnvResponse:
    """The response of the environment or the tools to one model reply."""

    messages: list[Message] = field(default_factory=list)
    """The observations for the model. Empty if the episode is over."""
    reward: float | None = 0.0
    metrics: Metrics = field(default_factory=dict)
    calls: int = 0
    errors: int = 0
    """How many of the tool calls failed."""
    done: bool = False


class EnvAdapter:
    """One episode's environment and tools.

    Its methods run the user's code, so they may raise any exception or never return.
    """

    def __init__(self, env_spec: EnvSpec, task: Task) -> None:
        self._spec = env_spec
        self._task = task
        self._env: Any = None

    def open(self) -> list[Message]:
        """Create and reset the environment, and return the episode's prompt."""
        self._env = self._spec.make_env()
        prompt = None
        if hasattr(self._env, "reset"):
            reset = Signature(self._env.reset, self._spec.where)
            prompt = await_if_needed(reset.call(_reset_arguments(self._task, reset)))
        prompt = self._task.prompt if _is_empty(prompt) else prompt
        return _to_messages(prompt, "neither `reset` nor the row gives a prompt")

    def respond(self, reply: Reply, last: bool) -> EnvResponse:
        """Run a reply's tool calls concurrently, or step the environment if it has no calls.

        If `last` is true, the model gets no further turn, so its calls are not run. Calls that
        include an `ActionTool` step the environment, so they always run, one after another.
        """
        if self._spec.tools and (calls := reply.calls):
            runs = [partial(self._run_tool, call, number) for number, call in enumerate(calls)]
            if any(isinstance(self._spec.tools.get(call.name), ActionTool) for call in calls):
                return _merge(_run_until_done(runs))
            if last:
                return EnvResponse()
            results = run_concurrently(runs[:_MAX_CALLS_PER_REPLY])
            # Each call over the limit returns an error, without running its tool.
            return _merge(results + [run() for run in runs[_MAX_CALLS_PER_REPLY:]])
        if self._env is None:
            return EnvResponse(done=True)
        step = await_if_needed(self._env.step(reply.text))
        if not isinstance(step, Step):
            raise TypeError(f"`step` should return a burnish.Step, not {step!r:.60}")
        reward = to_finite_float(step.reward)
        if reward is None and step.reward is not None:
            raise TypeError(f"a step's reward should be a finite number, not {step.reward!r:.60}")
        empty_error = "a step with `done=False` needs an `observation`"
        messages = [] if step.done else _to_messages(step.observation, empty_error)
        return EnvResponse(
            messages, reward, extract_metrics(step.metrics or {}), done=bool(step.done)
        )

    def close(self) -> None:
        for server in self._spec.mcp_servers:
            server.end_session(self)
        if hasattr(self._env, "close"):
            await_if_needed(self._env.close())

    def _run_tool(self, call: ParsedCall, number: int) -> EnvResponse:
        """Run one tool call. An error is returned to the model as the tool's result."""
        tools, failed = self._spec.tools, False
        try:
            if number >= _MAX_CALLS_PER_REPLY:
                raise ValueError(f"a reply may make at most {_MAX_CALLS_PER_REPLY} calls")
            if call.problem:
                raise ValueError(call.problem)
            if call.name not in tools:
                raise ValueError(
                    f"there is no tool `{call.name}`. {did_you_mean(call.name, tools)}"
                )
            if isinstance(tool := tools[call.name], ActionTool):
                step, failed = self._env.call_tool(tool, call.arguments)
            elif isinstance(tool, McpTool):
                step = Step(tool.call(call.arguments, episode=self))
            else:
                step = Step(tool.call(call.arguments))
        except ServerLost:
            raise
        except (Exception, SystemExit) as error:
            step, failed = Step(redact(f"{type(error).__name__}: {error}")), True
        content = step.observation if isinstance(step.observation, list) else str(step.observation)
        messages = parse_messages({"role": "tool", "name": call.name, "content": content})
        return EnvResponse(
            load_images(messages, None), step.reward, calls=1, errors=failed, done=step.done
        )


def _run_until_done(runs: Sequence[Callable[[], EnvResponse]]) -> list[EnvResponse]:
    """Run calls in order, since each may change the environment, until one ends the episode."""
    results = []
    for run in runs:
        results.append(run())
        if results[-1].done:
            break
    return results


def _merge(results: list[EnvResponse]) -> EnvResponse:
    """Combine the results of one reply's tool calls."""
    done = results[-1].done
    return EnvResponse(
        [] if done else [message for result in results for message in result.messages],
        sum(result.reward or 0.0 for result in results),
        calls=len(results),
        errors=sum(result.errors for result in results),
        done=done,
    )


def _reset_arguments(task: Task, reset: Signature) -> dict[str, Any]:
    row = {"columns": task.columns, "prompt": task.prompt, "answer": task.answer}
    return {**task.columns, **row, **image_arguments(task, reset.names)}


def _is_empty(value: Any) -> bool:
    return not getattr(value, "ndim", 0) and not value  # An array has no truth value.


def _to_messages(value: Any, empty_error: str) -> list[Message]:
    if _is_empty(value):
        raise ValueError(empty_error)
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if parts := to_parts(value, lambda x: isinstance(x, bytes | PurePath) or is_image_object(x)):
        value = [{"role": "user", "content": parts}]
    expected = "a prompt or observation should be text, a PIL image or a list of messages"
    if not isinstance(value, list):
        raise TypeError(f"{expected}, not {value!r:.60}")
    try:
        return [message.copy() for message in load_images(parse_messages(value), Path())]
    except ValueError as error:
        raise TypeError(f"{expected}. {value!r:.60} {error}") from None


T = TypeVar("T")


class EpisodeTimeout(Exception):
    """The episode's calls have used up their time limit."""


class EpisodeThread:
    """Runs one episode's calls in order, with a time limit of `seconds` for all of them together.

    It is a daemon thread, because a thread that hangs cannot be killed.
    """

    def __init__(self, seconds: float) -> None:
        self._clock = Clock(seconds)
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._serve, name="burnish-episode", daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    async def wait_for(self, future: Future[Any]) -> None:
        """Wait for a submitted call, or raise `EpisodeTimeout` once the time limit is used up.

        The clock runs only while the thread is executing a call, so waiting late does not cause a
        timeout.
        """
        await self._clock.wait_for_any([future])
        if self._clock.left <= 0:
            raise EpisodeTimeout

    def stop(self) -> None:
        """End the thread after the calls that have already been submitted."""
        self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            try:
                with track_timeout(self._clock.run):
                    result = call()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
