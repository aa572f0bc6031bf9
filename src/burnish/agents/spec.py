"""Finds the agent that a config names, and checks that it can run on the tasks."""

import os
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.agents.command import CommandAgent
from burnish.chat.image_parts import image_arguments, to_openai_prompt
from burnish.config.schema import Config
from burnish.data.verifiers_tasks import read_package_source
from burnish.envs.tools import Tool
from burnish.errors import UserError
from burnish.plugins.calling import Signature
from burnish.plugins.finding import PassedObjects, Plugin, find
from burnish.types import Task

_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".ts", ".sh")
_ENDPOINT_ARGUMENTS = ("base_url", "api_key", "model")


class AgentSpec:
    """The user's agent, loaded once. To the code that reads tasks, it looks like an `EnvSpec`."""

    def __init__(self, config: Config, given: PassedObjects) -> None:
        _bypass_proxy_for_loopback()  # An agent's module may create its client on import.
        agent = self._agent = config.agent
        self.tools: Mapping[str, Tool] = {}
        """Always empty, because an agent runs its own tools."""
        self.function: Plugin
        self._package = ""
        if agent.command:
            self.where = "`agent.command`"
            self.function = CommandAgent(agent, prints_reward=config.needs_agent_reward)
        elif agent.name:
            if ":" not in agent.name:
                raise UserError(
                    f"`agent` is `{agent.name}`, but should be file.py:function or "
                    "module:function. To run a program, set `agent.command`."
                )
            self.where = f"The agent `{agent.name}`"
            self.function = find(agent.name, "agent.name", given, {})
        else:
            from burnish.agents.verifiers import load_agent

            self.where = f"The environment `{config.env.name}`"
            self._package = str(config.env.name).partition(":")[2]
            self.function = load_agent(self._package, config.env.options)
        self._signature = Signature(self.function, self.where)
        self._signature.check_options(agent.options)
        has_only_seeds = config.data.train == "builtin:seeds" and not config.data.prompt_template
        if self.needs_prompts and has_only_seeds:
            raise UserError(f"{self.where} takes `prompt`, but there are no tasks. Give `data`.")

    @property
    def user_code(self) -> dict[str, Plugin]:
        """Maps `agent.name` to the agent's function, for fingerprinting. Empty for other agents."""
        return {self._agent.name: self.function} if self._agent.name else {}

    @property
    def sources(self) -> dict[str, bytes]:
        """The code to fingerprint: a verifiers package by name, or the scripts by their paths."""
        if self._package:
            return {self._package: read_package_source(self._package)}
        # Any other file that the command names may be an output.
        words = [word for word in self._agent.command if word.endswith(_SCRIPT_SUFFIXES)]
        # `Path.is_file` raises for a word that is too long to be a name, such as inline code.
        return {str(x): x.read_bytes() for x in map(Path, filter(os.path.isfile, words))}

    @property
    def needs_prompts(self) -> bool:
        """Whether each row must have a prompt.

        This is true if the agent takes `prompt`, and takes no column other than `answer`.
        """
        columns = self.columns_taken()
        takes_prompt = "prompt" in self._signature.names
        return takes_prompt and columns is not None and set(columns) <= {"answer"}

    def columns_taken(self) -> list[str] | None:
        """Return the names of the columns that the agent takes, or None if it may use any."""
        if self._agent.command:
            return None if self._agent.stdin == "row" else []
        if self._signature.has_var_kwargs or "columns" in self._signature.names:
            return None
        others = (*_ENDPOINT_ARGUMENTS, "prompt", *self._agent.options)
        return [name for name in self._signature.names if name not in others]

    def check(self, task: Task) -> None:
        """Raise `UserError` at start-up if the agent cannot run on tasks like this one."""
        if isinstance(self.function, CommandAgent):
            self.function.check()
            return
        self._signature.check(self._arguments(task, "", "", ""), task.origin)
        if "prompt" in self._signature.required and not task.prompt:
            raise UserError(
                f"{self.where} takes `prompt`, but {task.origin} has none. Name its column in "
                "`data.prompt_key`."
            )
        takes_endpoint = {"base_url", "api_key"} <= {*self._signature.names}
        if not takes_endpoint and not self._signature.has_var_kwargs:
            raise UserError(
                f"{self.where} should take `base_url` and `api_key`, and give them to its client. "
                "Each episode has its own."
            )

    def call(self, task: Task, base_url: str, api_key: str, model: str) -> Any:
        """Call the agent for one episode."""
        return self._signature.call(self._arguments(task, base_url, api_key, model))

    def _arguments(self, task: Task, base_url: str, api_key: str, model: str) -> dict[str, Any]:
        images = image_arguments(task, self._signature.names)
        # An agent that takes `image` or `images` gets a text prompt unchanged, and places the
        # images itself.
        is_text = isinstance(task.prompt, str) and (images or not task.images)
        prompt = task.prompt if is_text else to_openai_prompt(task.prompt, task.images)
        row = {"columns": task.columns, "prompt": prompt, "answer": task.answer, **images}
        endpoint = dict(zip(_ENDPOINT_ARGUMENTS, (base_url, api_key, model), strict=True))
        return {**task.columns, **row, **self._agent.options, **endpoint}


def _bypass_proxy_for_loopback() -> None:
    """Keep HTTP clients from sending the agent's requests, and its key, to the user's proxy."""
    proxies = urllib.request.getproxies()
    if proxies.keys() & {"http", "all"} and not urllib.request.proxy_bypass("127.0.0.1"):
        hosts = ",".join(filter(None, [proxies.get("no"), "127.0.0.1"]))
        os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
