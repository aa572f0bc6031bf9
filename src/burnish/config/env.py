"""The config of environments and tools, and the limits of multi-turn episodes."""

import json
import shlex
from collections.abc import Callable
from typing import Annotated, Any, Self
from urllib.parse import quote

from pydantic import Field, WrapValidator, model_validator

from burnish.config.fields import (
    Count,
    JsonOptions,
    OneOrMany,
    PluginConfig,
    Seconds,
    Section,
    Text,
)
from burnish.errors import UserError
from burnish.redaction import map_text, redact_settings

OPENENV_PREFIX = "openenv:"
VERIFIERS_PREFIX = "verifiers:"


class McpServerConfig(Section):
    """An entry of `env.tools` that names an MCP server, whose tools the model may call."""

    mcp: Text | tuple[Text, ...]
    """The server's URL, or the command that starts it."""
    allowed_tools: Annotated[tuple[Text, ...], OneOrMany] = ()
    """The tools to offer to the model. By default, all of them."""
    headers: dict[str, str] = Field(default={})
    """The HTTP headers to send to the server, if `mcp` is a URL."""
    env: dict[str, str] = Field(default={})
    """Environment variables for the server's process, if `mcp` is a command."""
    concurrency: Count = 64
    """The maximum number of calls that the server is sent at once."""
    shared: bool = False
    """Whether all episodes use one MCP session. That is faster, but the episodes then share the
    server's state."""
    images: bool = False
    """Whether the model sees the images in tool results. If not, a short note replaces each
    image."""

    @property
    def url(self) -> str | None:
        is_url = isinstance(self.mcp, str) and self.mcp.startswith(("http://", "https://"))
        return str(self.mcp) if is_url else None

    @property
    def command(self) -> list[str]:
        return shlex.split(self.mcp) if isinstance(self.mcp, str) else list(self.mcp)

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if self.url and self.env:
            raise ValueError("`env` is for a command, and an MCP server at a URL takes `headers`")
        if not self.url and self.headers:
            raise ValueError("`headers` is for a URL, and an MCP server's command takes `env`")
        if not self.url and not self.command:
            raise ValueError("`mcp` should be a URL or a command")
        return self


def _validate_tool(value: Any, _: Callable[[Any], Any]) -> Any:
    """Validate an entry of `env.tools` as either an MCP server or a function.

    The entry's keys select the form, so that an error describes only the form that the user wrote.
    """
    is_server = isinstance(value, dict) and "mcp" in value and "name" not in value
    kind = McpServerConfig if is_server or isinstance(value, McpServerConfig) else PluginConfig
    return kind.model_validate(value)


def comparable_tool(entry: Any) -> Any:
    """Return the fields of an `env.tools` entry that must stay the same when a run resumes.

    An MCP server's `shared` may change, so it is left out. Options that are false are left out too,
    so that adding a boolean option to the schema does not change the digests of existing runs.
    """
    if not (isinstance(entry, dict) and "mcp" in entry):
        return entry
    return {name: x for name, x in entry.items() if name != "shared" and x is not False}


ToolConfig = Annotated[PluginConfig | McpServerConfig, WrapValidator(_validate_tool)]


class EnvConfig(Section):
    """The `env` section: the environment and tools of multi-turn episodes, and their limits."""

    name: Text | None = None
    """The environment: `guess`, `file.py:Class`, `module:Class`, `openenv:URL` or
    `verifiers:ID`."""
    options: JsonOptions = Field(default={})
    """Keyword arguments for the environment's constructor, or the options of an `openenv:` or
    `verifiers:` environment."""
    tools: Annotated[tuple[ToolConfig, ...], OneOrMany] = ()
    """The tools that the model may call: `calculator`, `python`, `file.py:function` or
    `module:function`; or a list of those, or of `{name: ..., OPTION: ...}`. The option
    `tool_schema` gives a function's OpenAI-style schema. `{mcp: URL_OR_COMMAND}` adds the tools of
    an MCP server."""
    max_turns: Count = 8
    """The maximum number of assistant turns in an episode. For an agent, it counts every sampled
    reply, and the default is 32."""
    max_tokens: Count = 4096
    """The maximum episode length in tokens, including the prompt and observations. The model's
    context window caps it. For an agent, it applies to each request with its reply."""
    max_observation_tokens: Count = 1024
    """The maximum length of an observation or a tool result, in tokens. A longer one is truncated
    in the middle."""
    timeout: Seconds = 60.0
    """The total time that an episode may spend in its environment and tools, or in its agent's own
    code, in seconds."""
    concurrency: Count = 256
    """The maximum number of episodes that run at once. With `agent.command`, the default is 32."""

    def locate_tasks(self, sources: dict[str, Any]) -> dict[str, Any]:
        """Return the data `sources`, with `data.train` defaulting to this verifiers environment.

        `env.options` decides which tasks the environment has, so it is encoded in the location as
        `NAME?options=JSON`. Options that are already in a stored location are replaced.
        """
        # The location appears in logs and tables, so it must hold no secret.
        if redact_settings(self.options) != self.options:
            raise UserError(
                "`env.options` holds a secret. Give a verifiers environment its keys in "
                "environment variables."
            )
        options = quote(json.dumps(self.options, sort_keys=True, separators=(",", ":")), '{}[]":,/')
        location = f"{self.name}?options={options}" if self.options else self.name
        return map_text(
            {"data.train": self.name} | sources,
            lambda text: location if text.partition("?options=")[0] == self.name else text,
        )
