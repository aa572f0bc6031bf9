"""An episode's other side: its environment and tools, which answer each of the model's replies."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from burnish.chat.thinking import after_thinking
from burnish.chat.tool_calls import ToolCall, find_calls
from burnish.config.schema import EnvConfig
from burnish.envs.env import Env, Step
from burnish.envs.tools import Tool
from burnish.errors import UserError, did_you_mean, first_line
from burnish.plugins.arguments import Signature
from burnish.plugins.awaiting import settled
from burnish.plugins.finding import Given, Plugin, find
from burnish.plugins.results import finite, numbers_in
from burnish.redaction import redact
from burnish.types import Message, Metrics, Task

BUILTIN = {"guess": "burnish.envs.guess:Guess"}

_MOST_CALLS = 16
"""In one reply."""


class EnvSpec:
    """What `env` names, from which each episode's world is made."""

    def __init__(self, config: EnvConfig, given: Given) -> None:
        self.config = config
        self.where = f"The environment `{config.name}`"
        self.factory: Plugin | None = None
        if config.name:
            self.factory = find(config.name, "env.name", given, BUILTIN)
            Signature(self.factory, self.where).check_options(config.options)
        self.tools: dict[str, Tool] = {}
        for tool in (Tool(entry, given) for entry in config.tools):
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise UserError(f"`env.tools`: two are called `{tool.name}`. Rename one.")

    def make_env(self) -> Any:
        return self.factory and Signature(self.factory, self.where).call(self.config.options)

    def reset_columns(self) -> list[str] | None:
        """Return the names that the environment's `reset` takes, or None if it may use any."""
        if not isinstance(self.factory, type):  # a function may return any class
            return None
        reset = getattr(self.factory, "reset", None)
        parameters = inspect.signature(reset).parameters.values() if reset else ()
        if any(p.kind is p.VAR_KEYWORD or p.name == "columns" for p in parameters):
            return None
        return [p.name for p in parameters if p.name not in ("self", "prompt")]

    def check(self, task: Task) -> None:
        """Refuse, before any work, an environment that cannot start on tasks like this one."""
        try:
            env = self.make_env()
        except Exception as error:
            raise UserError(
                f"{self.where} cannot be made: {type(error).__name__}: {first_line(error)}. Its "
                "arguments come from `env.options`."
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
            Signature(env.reset, f"{self.where}, in `reset`,").check(_offer(task), task.origin)
        with suppress(Exception):  # it may only close what `reset` opens
            settled(env.close())


@dataclass(frozen=True)
class EnvResponse:
    messages: list[Message] = field(default_factory=list)
    """What the model is told. There are none if the episode is over."""
    reward: float | None = 0.0
    metrics: Metrics = field(default_factory=dict)
    calls: int = 0
    errors: int = 0
    """Of the calls."""
    done: bool = False


class EnvAdapter:
    """Its methods run the user's code, so they may raise anything, or never return."""

    def __init__(self, setting: EnvSpec, task: Task) -> None:
        self._setting = setting
        self._task = task
        self._env: Any = None

    def open(self) -> list[Message]:
        """The prompt."""
        self._env = self._setting.make_env()
        opening = None
        if hasattr(self._env, "reset"):
            reset = Signature(self._env.reset, self._setting.where)
            opening = settled(reset.call(_offer(self._task)))
        return _messages(opening or self._task.prompt, "`reset` and the row give no prompt")

    def react(self, text: str, marked: str, prompt_text: str, last: bool) -> EnvResponse:
        """`marked` is `text` with its special tokens. After the `last` reply, no tool is run."""
        said = after_thinking(marked, prompt_text) if self._setting.tools else None
        if calls := find_calls(said or ""):
            if last:
                return EnvResponse()
            results = [self._run(call, number) for number, call in enumerate(calls)]
            errors = sum(failed for _, failed in results)
            return EnvResponse([message for message, _ in results], calls=len(calls), errors=errors)
        if self._env is None:
            return EnvResponse(done=True)
        step = settled(self._env.step(text))
        if not isinstance(step, Step):
            raise TypeError(f"`step` should return a burnish.Step, not {step!r:.60}")
        reward = finite(step.reward)
        if reward is None and step.reward is not None:
            raise TypeError(f"a step's reward should be a finite number, not {step.reward!r:.60}")
        told = (
            [] if step.done else _messages(step.observation, "a step is not done, and says nothing")
        )
        return EnvResponse(told, reward, numbers_in(step.metrics or {}), done=bool(step.done))

    def close(self) -> None:
        if hasattr(self._env, "close"):
            settled(self._env.close())

    def _run(self, call: ToolCall, number: int) -> tuple[Message, bool]:
        """A tool's error is for the model to read, and to learn from."""
        tools, failed = self._setting.tools, False
        try:
            if number >= _MOST_CALLS:
                raise ValueError(f"a reply may make at most {_MOST_CALLS} calls")
            if call.problem:
                raise ValueError(call.problem)
            if call.name not in tools:
                raise ValueError(
                    f"there is no tool `{call.name}`. {did_you_mean(call.name, tools)}"
                )
            tool = tools[call.name]
            content = tool.call(_typed(call, tool) if call.all_text else call.arguments)
        except (Exception, SystemExit) as error:
            content, failed = redact(f"{type(error).__name__}: {error}"), True
        return {"role": "tool", "name": call.name, "content": content}, failed


def _offer(task: Task) -> dict[str, Any]:
    return {**task.columns, "columns": task.columns, "prompt": task.prompt, "answer": task.answer}


def _typed(call: ToolCall, tool: Tool) -> Mapping[str, Any]:
    kinds: Any = tool.schema["function"]
    arguments = dict(call.arguments)
    for name, kind in kinds["parameters"]["properties"].items():
        if name in arguments and "string" not in (k.get("type") for k in kind.get("anyOf", [kind])):
            with suppress(ValueError):
                arguments[name] = json.loads(arguments[name])
    return arguments


def _messages(value: Any, if_empty: str) -> list[Message]:
    if value is None or value == [] or value == "":
        raise ValueError(if_empty)
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(messages, list) or not all(
        isinstance(m, dict) and isinstance(m.get("role"), str) and isinstance(m.get("content"), str)
        for m in messages
    ):
        raise TypeError(f"the model can be told text or a list of messages, not {value!r:.60}")
    return [dict(message) for message in messages]
