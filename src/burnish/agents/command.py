"""`agent.command`: runs a program as the agent, with the endpoint in its environment variables."""

import asyncio
import json
import os
import shlex
import shutil
from collections.abc import Mapping
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any

from burnish.agents.running import kill_process_tree
from burnish.child_process import kill_process_group, with_watchdog
from burnish.config.agent import AgentConfig
from burnish.errors import UserError
from burnish.types import Prompt

_KEPT_BYTES = 2**20
"""How many bytes are kept from the end of the program's stdout, and of its stderr."""
_DRAIN_SECONDS = 2
"""How long to wait for the program's output pipes to close after it ends. A descendant that has
left the process group may keep them open."""


class CommandFailed(Exception):
    """The agent's program exited with an error, or did not print its reward."""


class CommandAgent:
    """An `async` agent function that runs the program once, and returns what it printed."""

    def __init__(self, config: AgentConfig, prints_reward: bool) -> None:
        self._command, self._stdin = config.command, config.stdin
        self._prints_reward = prints_reward

    def check(self) -> None:
        """Raise `UserError` if the program cannot be found."""
        if not shutil.which(self._command[0]):
            raise UserError(f"`agent.command`: there is no program `{self._command[0]}`.")

    async def __call__(
        self,
        base_url: str,
        api_key: str,
        model: str,
        prompt: Prompt,
        answer: Any,
        columns: Mapping[str, Any],
    ) -> Any:
        row = {"prompt": prompt, "answer": answer, "columns": columns}
        given = row if self._stdin == "row" else prompt
        text = given if isinstance(given, str) else json.dumps(given, default=str)
        output = await self._run(text, _endpoint_variables(base_url, api_key, model))
        if not self._prints_reward:
            return output.strip() or None
        last_line = output.strip().rpartition("\n")[2]
        with suppress(ValueError):
            if not isinstance(reward := json.loads(last_line), str | list):
                return reward
        raise CommandFailed(
            "there is no `reward` in the config, so the program's last line should be a number or "
            f"a JSON object with a `reward`, not {last_line!r:.60}"
        )

    async def _run(self, stdin: str, variables: Mapping[str, str]) -> str:
        """Run the program, and return its stdout. Its child processes are killed afterward."""
        with TemporaryFile() as file:
            file.write(stdin.encode(errors="replace"))
            file.seek(0)
            transport, process = await asyncio.get_running_loop().subprocess_exec(
                _OutputCollector,
                *with_watchdog(self._command),
                stdin=file,
                env={**os.environ, **variables},
                start_new_session=True,
            )
        try:
            await process.exited.wait()
        finally:
            # This also kills descendants that have left the process group.
            if not process.exited.is_set():
                kill_process_tree(transport.get_pid())
            kill_process_group(transport.get_pid())
            with suppress(TimeoutError):
                await asyncio.wait_for(process.closed.wait(), _DRAIN_SECONDS)
            transport.close()
        if status := transport.get_returncode():
            errors = process.text(2).strip()
            last_line = errors.rpartition("\n")[2]
            failure = CommandFailed(
                f"`{shlex.join(self._command)}` exited with status {status}: {last_line}"
            )
            failure.add_note(errors[-3000:])
            raise failure
        return process.text(1)


class _OutputCollector(asyncio.SubprocessProtocol):
    """Keeps the end of a process's output, and reports its exit even while its pipes are open."""

    def __init__(self) -> None:
        self.exited, self.closed = asyncio.Event(), asyncio.Event()
        self._streams = {1: bytearray(), 2: bytearray()}

    def text(self, descriptor: int) -> str:
        return self._streams[descriptor].decode(errors="replace")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._streams[fd] += data
        del self._streams[fd][:-_KEPT_BYTES]

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


def _endpoint_variables(base_url: str, api_key: str, model: str) -> dict[str, str]:
    """Return the endpoint's environment variables for OpenAI, Anthropic and LiteLLM clients."""
    root = base_url.removesuffix("/v1")
    return {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), root),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), api_key),
        **dict.fromkeys(("OPENAI_MODEL", "ANTHROPIC_MODEL"), model),
    }
