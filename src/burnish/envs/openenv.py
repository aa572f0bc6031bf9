"""An OpenEnv server as an environment. Each episode has a WebSocket session of its own.

The server's action schema decides how the model acts. If the action has a single text field, the
model's reply fills it. An MCP environment's tools are offered to the model as tools. Any other
action is offered as one tool, named `act`.
"""

import json
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import Field, TypeAdapter, ValidationError

from burnish.chat.literals import is_blank, to_text
from burnish.config.env import OPENENV_PREFIX, EnvConfig
from burnish.config.fields import ColumnNames, Text
from burnish.envs.env import Step
from burnish.envs.mcp_tools import format_result
from burnish.envs.schemas import ArgumentValidator, make_tool_schema, remove_titles
from burnish.envs.tools import ServerLost, ToolError
from burnish.errors import UserError, did_you_mean, first_line, import_extra
from burnish.plugins.awaiting import pause_timeout, run_coroutine
from burnish.plugins.options import Builtin, configure
from burnish.types import Prompt, Task, ToolSchema

_RETRY_SECONDS = 0.05
"""The delay between attempts to open a session on a server that is at its session limit."""


class OpenEnvOptions(Builtin):
    """The `env.options` of an OpenEnv environment. They are described in
    docs/guides/ecosystem.md."""

    action_field: Text | None = None
    observation_fields: ColumnNames = ()
    reset: dict[str, Any] = Field(default={})
    columns_taken: ColumnNames = ()
    headers: dict[str, str] = Field(default={})


@dataclass(frozen=True)
class ActionTool:
    """A tool whose call is a step of the environment, so it may earn a reward or end an episode."""

    name: str
    schema: ToolSchema
    make_action: Callable[[Mapping[str, Any]], Mapping[str, Any]]


class OpenEnvServer:
    """What all episodes on one server share: its schemas, and the queue for its sessions."""

    def __init__(self, config: EnvConfig, where: str) -> None:
        import_extra("openenv", "openenv", where)
        self.where, self._seconds = where, config.timeout
        self._url = str(config.name).removeprefix(OPENENV_PREFIX).rstrip("/")
        if not self._url.startswith(("http://", "https://")):
            raise UserError(f"{where} needs a server's URL, as in openenv:http://localhost:8000.")
        self.options: OpenEnvOptions = configure(OpenEnvOptions, config.options, where)[0]
        self._queue = threading.Lock()
        self._clients: set[Any] = set()
        self._waiting_since: float | None = None
        """When this run began to wait for a session while other clients held all of them. It is
        None if the run is not waiting, or holds a session itself."""

    @cached_property
    def action_schema(self) -> dict[str, Any]:
        """The JSON schema of an action, without the `metadata` that every action may have."""
        import httpx

        try:
            url, headers = f"{self._url}/schema", self.options.headers
            response = httpx.get(url, headers=headers, timeout=self._seconds)
            schema = remove_titles(response.raise_for_status().json()["action"])
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError) as error:
            problem = f"{self.where} did not give its schema: {first_line(error).rstrip('.')}"
            raise UserError(f"{problem}. Check that an OpenEnv server runs there.") from None
        schema.setdefault("properties", {}).pop("metadata", None)
        return schema

    @cached_property
    def is_mcp(self) -> bool:
        """Whether the server's actions are MCP tool calls.

        An MCP environment may declare only the base `Action` class, so a schema with no fields also
        counts.
        """
        fields = self.action_schema["properties"]
        return not fields or fields.get("type", {}).get("const") in ("call_tool", "list_tools")

    @cached_property
    def text_field(self) -> str | None:
        """The field of an action that takes the model's reply, or None if the model calls tools."""
        fields, chosen = self.action_schema["properties"], self.options.action_field
        if chosen and chosen not in fields:
            hint = did_you_mean(chosen, fields)
            raise UserError(f"{self.where} has no `action_field` named `{chosen}`. {hint}")
        if chosen and (others := set(self.action_schema.get("required", ())) - {chosen}):
            raise UserError(f"{self.where} also needs `{min(others)}`. Remove `action_field`.")
        if chosen or self.is_mcp or len(fields) != 1:
            return chosen
        ((name, field),) = fields.items()
        return name if field.get("type") == "string" and "enum" not in field else None

    @cached_property
    def validate_action(self) -> ArgumentValidator:
        return ArgumentValidator(self.action_schema, self.where)

    @cached_property
    def tools(self) -> list[ActionTool]:
        """The tools through which the model acts. There are none if its reply is the action."""
        if self.text_field:
            return []
        if not self.is_mcp:
            parameters = dict(self.action_schema)
            description = parameters.pop("description", "Take an action in the environment.")
            schema = make_tool_schema("act", description, parameters)
            return [ActionTool("act", schema, self.validate_action)]
        listed = self._try_session(lambda session: session.list_tools())
        return [_make_mcp_tool(tool) for tool in sorted(listed, key=lambda tool: tool["name"])]

    def check(self, task: Task) -> None:
        """Raise `UserError` if the server cannot start an episode on this task."""
        if missing := [x for x in self.options.columns_taken if x not in task.columns]:
            raise UserError(
                f"{self.where} takes `{missing[0]}`, which is not a column of {task.origin}. "
                f"{did_you_mean(missing[0], task.columns)}"
            )
        if not self._try_session(lambda session: session.reset(task.prompt, task.columns)):
            raise UserError(
                f"{self.where} starts with an empty observation, so the model has no prompt. Give "
                "`data` with prompts, or set env.options.observation_fields=metadata."
            )

    def open_session(self) -> Any:
        """Return a client with a session. While the server is full, episodes wait in a queue."""
        with pause_timeout():
            if not self._queue.locked() and (client := self._connect()):
                return client
            with self._queue:
                while not (client := self._connect()):
                    since = None if self._clients else self._waiting_since or time.monotonic()
                    self._waiting_since = since
                    if since and time.monotonic() - since > self._seconds:
                        raise ServerLost("other clients hold all of the server's sessions")
                    time.sleep(_RETRY_SECONDS)
                return client

    def close_session(self, client: Any) -> None:
        self._clients.discard(client)
        _call(client.close)

    def _connect(self) -> Any:
        """Return a client with a new session, or None if the server is at its session limit."""
        client = self._client_class(
            self._url, self._seconds, self._seconds, headers=self.options.headers or None
        )
        _call(client.connect)
        try:
            _call(client.state)  # A refusal arrives as the answer to the first message.
        except Exception as error:
            # An environment that has not been reset may fail to report its state.
            if not str(error).endswith("(code: EXECUTION_ERROR)"):
                _call(client.close)
                if str(error).endswith("(code: CAPACITY_REACHED)"):
                    return None
                raise
        self._clients.add(client)
        self._waiting_since = None
        return client

    @cached_property
    def _client_class(self) -> Any:
        from openenv.core.generic_client import GenericEnvClient

        class SingleSessionClient(GenericEnvClient):  # type: ignore[misc,unused-ignore]
            async def _ensure_connected(self) -> None:
                """Never reconnect, since a new connection would get a fresh environment."""

        return SingleSessionClient

    def _try_session(self, use: Callable[["OpenEnvSession"], Any]) -> Any:
        try:
            with closing(OpenEnvSession(self)) as session:
                return use(session)
        except Exception as error:
            raise UserError(f"{self.where} failed at start-up: {first_line(error)}") from None


class OpenEnvSession:
    """One episode's environment on an OpenEnv server. It has the methods of an `Env`."""

    def __init__(self, server: OpenEnvServer) -> None:
        self._server, self._options = server, server.options
        self._client = server.open_session()

    def reset(self, prompt: Prompt, columns: Mapping[str, Any]) -> Prompt:
        """Reset the environment. The prompt is the row's own, followed by the first observation."""
        seed = {"seed": _read_seed(columns)}
        passed = {name: seed.get(name, columns[name]) for name in self._options.columns_taken}
        result = _call(self._client.reset, **seed | self._options.reset | passed)
        text = self._format(result.observation)
        if not (text and prompt):
            return text or prompt
        if isinstance(prompt, str):
            return f"{prompt}\n\n{text}"
        *earlier, last = prompt
        if last["role"] != "user":
            return [*prompt, {"role": "user", "content": text}]
        return [*earlier, {**last, "content": f"{last['content']}\n\n{text}"}]

    def step(self, response: str) -> Step:
        """Send a reply to the server as the action.

        If actions are tool calls, this is reached only by a reply with no call, which ends the
        episode.
        """
        if not (field := self._server.text_field):
            return Step(done=True)
        try:
            action = self._server.validate_action({field: response})
        except ValueError as error:
            return Step(f"The action is not valid: {error}")
        result = _call(self._client.step, action)
        return Step(self._format(result.observation) or "{}", result.reward or 0.0, result.done)

    def call_tool(self, tool: ActionTool, arguments: Mapping[str, Any]) -> tuple[Step, bool]:
        """Step the environment with a tool call. Returns the step, and whether the tool failed."""
        action = dict(tool.make_action(arguments))
        try:
            result = _call(self._client.step, action)
        except RuntimeError as error:  # The server has answered with an error.
            raise ToolError(first_line(error)) from None
        except Exception as error:
            raise ServerLost(f"The OpenEnv server stopped answering: {first_line(error)}") from None
        observation, failed = result.observation, False
        if self._server.is_mcp and "tool_name" in observation:
            text, failed = _read_tool_result(observation)
        else:
            text = self._format(observation)
        return Step(text, result.reward or 0.0, result.done), failed

    def list_tools(self) -> list[dict[str, Any]]:
        _call(self._client.reset, **self._options.reset)
        if tools := _call(self._client.step, {"type": "list_tools"}).observation.get("tools"):
            return tools
        raise ValueError("it lists no tools")

    def close(self) -> None:
        self._server.close_session(self._client)

    def _format(self, observation: Mapping[str, Any]) -> str:
        """Format an observation for the model: a single field as its value, and several as JSON."""
        # Environments keep debugging data in `metadata`, which may give the answer away.
        names = self._options.observation_fields or [x for x in observation if x != "metadata"]
        shown = {name: observation[name] for name in names if name in observation}
        if names and not shown:
            hint = did_you_mean(names[0], observation)
            raise KeyError(f"The observation has no field `{names[0]}`. {hint}")
        return to_text(shown if len(shown) > 1 else next(iter(shown.values()), ""))


def _read_seed(columns: Mapping[str, Any]) -> int:
    """Return a row's `seed` column as an integer. The dataset may store it as text or a float.

    If the row has no seed, a checksum of the row is used, because all episodes of a group must
    start from the same state.
    """
    if is_blank(seed := columns.get("seed")):
        return zlib.crc32(json.dumps(columns, sort_keys=True, default=str).encode()) >> 1
    try:
        return TypeAdapter(int).validate_python(seed)
    except ValidationError:
        raise ValueError(f"the row's `seed` should be an integer, not {seed!r:.60}") from None


def _make_mcp_tool(tool: Mapping[str, Any]) -> ActionTool:
    name = tool["name"]
    schema = make_tool_schema(name, tool["description"], remove_titles(tool["input_schema"]))
    return ActionTool(
        name, schema, lambda given: {"type": "call_tool", "tool_name": name, "arguments": given}
    )


def _read_tool_result(observation: Mapping[str, Any]) -> tuple[str, bool]:
    """Return the text of a `CallToolObservation`, and whether it is an error."""
    if error := observation.get("error"):
        return error["message"], True
    result = observation.get("result")
    if isinstance(result, dict) and "is_error" in result:  # This is FastMCP's `CallToolResult`.
        text = format_result({**result, "structuredContent": result.get("structured_content")})
        return text, result["is_error"]
    return to_text(result), False


def _call(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run an OpenEnv client's method on the shared event loop, and return its result.

    Called from synchronous code, the client would start a thread with an event loop of its own.
    """

    async def call() -> Any:
        return await method(*args, **kwargs)

    return run_coroutine(call())
