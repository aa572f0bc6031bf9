"""The config of a user's own agent, which is trained through the HTTP endpoint."""

import shlex
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from burnish.config.fields import JsonOptions, Section, Text

_SplitWords = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)


class AgentConfig(Section):
    """The `agent` section: an agent that calls the model itself. Its limits are set in `env`."""

    name: Text | None = None
    """The agent's function: `file.py:function` or `module:function`."""
    options: JsonOptions = Field(default={})
    """Keyword arguments for the agent's function."""
    command: Annotated[tuple[str, ...], _SplitWords] = ()
    """A program to run for each episode instead of a function, such as `python agent.py`. No shell
    is involved. The program gets the endpoint's URL and API key in the environment variables that
    the OpenAI and Anthropic clients read."""
    stdin: Literal["prompt", "row"] = "prompt"
    """What the program reads from its standard input: the prompt, or a JSON object with the
    `prompt`, the `answer` and the row's `columns`."""
