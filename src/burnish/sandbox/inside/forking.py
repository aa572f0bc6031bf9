"""The sandbox side of a fork server, which runs each call in a new child process.

The server itself only imports libraries and prepares functions. It never unpickles a call's
arguments, so every child starts from a state that no earlier call has touched.
"""

import ctypes
import json
import os
import pickle
import resource
import sys
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, NoReturn

_PR_SET_DUMPABLE = 4
_MAX_RESULT_BYTES = 4096


def serve(
    prepare: Callable[[str], Callable[..., Any]],
    descriptor: int,
    seconds: float,
    scratch: list[str],
) -> None:
    """Answer requests until the host disconnects. `prepare` returns the function of a given name.

    A request is a function's name, a newline, and pickled arguments. Without arguments it only
    prepares the function. A reply is one byte that says whether to reuse the server, then JSON.
    """
    if sys.platform == "linux":  # Stop children from tracing this process or writing its memory.
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    host, prepare = Connection(descriptor), cache(prepare)
    while True:
        name, _, arguments = host.recv_bytes().partition(b"\n")
        function = prepare(name.decode())
        if not arguments:
            host.send_bytes(b"")
            continue
        before = _inherited_state(scratch)
        reader, writer = os.pipe()
        if not (child := os.fork()):
            host.close()
            _run_child(function, arguments, writer, seconds)
        os.close(writer)
        os.waitpid(child, 0)
        result = os.read(reader, _MAX_RESULT_BYTES)
        os.close(reader)
        reusable = _inherited_state(scratch) == before
        host.send_bytes(bytes([reusable]) + result)


def _run_child(
    function: Callable[..., Any], arguments: bytes, writer: int, seconds: float
) -> NoReturn:
    """Call the function and write its result as JSON. The child cannot start other processes."""
    try:
        discard = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(discard, stream)
        resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (int(seconds) + 1,) * 2)
        try:
            result = {"value": function(*pickle.loads(arguments))}
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"[:300]}
        os.write(writer, json.dumps(result).encode())
    finally:
        os._exit(0)


def _inherited_state(scratch: list[str]) -> list[Any]:
    """Return what a child could change for later children: files, limits and scheduling."""
    limits = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
    state: list[Any] = [*map(resource.getrlimit, limits), os.getpriority(os.PRIO_PROCESS, 0)]
    if sys.platform == "linux":
        state += [os.sched_getaffinity(0), os.sched_getscheduler(0)]
    for top in scratch:
        for folder, _, files in os.walk(top):
            paths = [folder, *(f"{folder}/{name}" for name in files)]
            state += [(path, os.lstat(path).st_ctime_ns) for path in paths]
    return state
