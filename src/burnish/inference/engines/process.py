"""Runs a vLLM or SGLang server as a subprocess of a worker. The server ends with the worker.

Anyone who can call the server's HTTP API can replace its weights, and other users of a machine can
reach its loopback interface. So the server has a private Unix socket or an API key, and its worker
forwards the run's requests to it.
"""

import asyncio
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import httpx

from burnish.child_process import ProcessGroup, with_watchdog
from burnish.distributed.rendezvous import LOOPBACK
from burnish.errors import SamplerLost, UserError
from burnish.inference.engines.protocol import Protection
from burnish.redaction import redact, remember_secrets
from burnish.workers.handle import WorkerError, WorkerHandle, WorkerRaised
from burnish.workers.pool import WorkerPool
from burnish.workers.rpc import RpcCall, WorkerObject

R = TypeVar("R")

ENGINE: "WorkerObject[EngineProcess]" = WorkerObject("engine")
# Keep-alive is off, because httpx's search for an idle connection is quadratic in their number.
CONNECTION_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=0)
_LINES_SHOWN = 15
_LOG_SECONDS = 2
_GRACE_SECONDS = 10
_STOP_SECONDS = 20


class EngineProcess:
    """Runs a vLLM or SGLang server from a worker, writes its log, and forwards requests to it."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        rendezvous_variable: str | None,
        log: Path,
        protection: Protection | None = None,
    ) -> None:
        """Start the engine on a free loopback port, or on a Unix socket if `protection` says so.

        `rendezvous_variable` names an environment variable to point at a private file, through
        which the engine's ranks then find each other without opening a port.
        """
        if not (program := find_program(command[0])):
            raise UserError(
                f"There is no `{command[0]}` program on {socket.gethostname()}. Install the "
                "engine, set `engine.command`, attach to a running server with `engine.urls`, or "
                "set rollout.engine=builtin."
            )
        port = free_port(LOOPBACK)
        url, self._log = f"http://{LOOPBACK}:{port}", log
        self._scratch = TemporaryDirectory(prefix="burnish-")
        uds = f"{self._scratch.name}/http" if protection == "socket" else None
        transport = httpx.AsyncHTTPTransport(verify=False, limits=CONNECTION_LIMITS, uds=uds)
        self._http = httpx.AsyncClient(base_url=url, transport=transport, trust_env=False)
        self._requests: dict[int, asyncio.Task[Any]] = {}
        if rendezvous_variable:
            environment = {**environment, rendezvous_variable: f"file://{self._scratch.name}/store"}
        remember_secrets([list(command), dict(environment)])  # Engines print their arguments.
        log.parent.mkdir(exist_ok=True)
        full_command = [program, *command[1:], "--host", LOOPBACK, "--port", str(port)]
        full_command += ["--uds", uds] if uds else []
        full_command += self._create_key() if protection == "key" else []
        self._process = ProcessGroup(
            with_watchdog(full_command, _GRACE_SECONDS),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, **environment},
            encoding="utf-8",
            errors="replace",
        )
        self._log_thread = threading.Thread(target=self._write_log, name="burnish-log", daemon=True)
        self._log_thread.start()

    async def forward(
        self, request_id: int, method: str, path: str, /, **options: Any
    ) -> tuple[int, bytes]:
        """Send a request to the engine with httpx's `options`. Returns the status and the body."""
        task = asyncio.create_task(self._http.request(method, path, **options))
        self._requests[request_id] = task
        try:
            response = await task
        finally:
            del self._requests[request_id]
        return response.status_code, response.content

    async def cancel(self, request_id: int) -> None:
        """Close a request's connection, which makes the engine stop working on it."""
        if task := self._requests.get(request_id):
            task.cancel()

    def exit_reason(self) -> str | None:
        """Return the engine's exit status and last log lines, or None if it is still running."""
        if self._process.is_running():
            return None
        status = self._process.kill()  # Its own children may still run.
        status = status if status >= 0 else 128 - status  # This is how a shell reports a signal.
        self._log_thread.join(_LOG_SECONDS)
        lines = self._log.read_text(encoding="utf-8", errors="replace").splitlines()
        tail = "\n".join(lines[-_LINES_SHOWN:])
        return f"it exited with status {status}. The last lines of {self._log}:\n{tail}"

    def stop(self) -> None:
        """Stop the engine and every process that it started."""
        self._process.kill(_GRACE_SECONDS)
        self._log_thread.join(_LOG_SECONDS)
        self._scratch.cleanup()

    def _create_key(self) -> list[str]:
        """Create an API key in a private config file, and return SGLang's arguments to read it.

        The key is not passed as an argument, because other users can read the command line.
        """
        key, file = secrets.token_urlsafe(), Path(self._scratch.name, "key.yaml")
        settings = {"api-key": f"burnish-{key}"}
        file.write_text(json.dumps(settings), encoding="utf-8")
        remember_secrets(settings)
        self._http.headers["Authorization"] = f"Bearer {settings['api-key']}"
        return ["--config", str(file)]

    def _write_log(self) -> None:
        output = self._process.leader.stdout
        assert output
        with output, self._log.open("a", encoding="utf-8", buffering=1) as file:
            for line in output:
                file.write(redact(line))


@dataclass
class ManagedEngine:
    """Starts and stops an `EngineProcess` in a worker, from the driver."""

    worker_pool: WorkerPool
    slot: int
    has_own_slot: bool
    """Whether the worker exists only for this engine, and so can be restarted after a failure.

    False if the worker is a learner rank, which cannot be replaced on its own.
    """
    create_process: RpcCall[None]
    _started: bool = False

    def start(self) -> "WorkerTransport":
        """Start or restart the engine, and return an httpx transport that reaches it."""
        self.stop()
        if self._worker.failure and self.has_own_slot:
            self.worker_pool.start(self.slot)
        self.call(self.create_process)
        self._started = True
        return WorkerTransport(self._worker)

    def exit_reason(self) -> str | None:
        return self.call(ENGINE.rpc(EngineProcess.exit_reason))

    def stop(self) -> None:
        if self._started:
            self._started = False
            with suppress(WorkerError, TimeoutError):
                stopping = self._worker.call(ENGINE.rpc(EngineProcess.stop), queue="engine")
                stopping.result(_STOP_SECONDS)

    def call(self, call: RpcCall[R]) -> R:
        """Run a call in the engine's worker, and wait for its result."""
        try:
            return self._worker.call(call, queue="engine").result()
        except WorkerError as error:
            raise error.burnish_error or SamplerLost(str(error)) from None

    @property
    def _worker(self) -> WorkerHandle:
        return self.worker_pool.workers[self.slot]


class WorkerTransport(httpx.AsyncBaseTransport):
    """An httpx transport that sends requests by RPC to a worker, which relays to its engine."""

    def __init__(self, worker: WorkerHandle) -> None:
        self._worker = worker
        self._numbers = count()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        number = next(self._numbers)
        call = ENGINE.rpc(
            EngineProcess.forward,
            number,
            request.method,
            request.url.raw_path.decode(),
            headers={name: value for name, value in request.headers.items() if name != "host"},
            content=request.content,
            timeout=httpx.Timeout(**request.extensions["timeout"]),
        )
        try:
            status, content = await asyncio.wrap_future(self._worker.call_async(call))
        except asyncio.CancelledError:
            self._worker.call_async(ENGINE.rpc(EngineProcess.cancel, number))
            raise
        except WorkerRaised as error:
            timed_out = error.failure.kind == httpx.ReadTimeout.__name__
            kind = httpx.ReadTimeout if timed_out else httpx.NetworkError
            raise kind(error.failure.message or error.failure.kind) from None
        except WorkerError as error:
            raise httpx.NetworkError(str(error)) from None
        return httpx.Response(status, content=content)


def find_program(name: str) -> str | None:
    """Look for a program beside this Python interpreter, and then on the PATH."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    return shutil.which(os.path.expanduser(name), path=path)  # noqa: PTH111  # keeps a leading ./


def free_port(address: str) -> int:
    """Return a TCP port that is currently unused on `address`."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return probe.getsockname()[1]
