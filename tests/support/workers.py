"""Workers forked from a server that has imported everything, and ways to watch and harm them."""

import os
import threading
import time

import psutil
import pytest
import torch
from transformers import core_model_loading

from burnish.distributed import sharded_checkpoint, tensor_parallel
from burnish.distributed.dtensor import local
from burnish.distributed.rendezvous import WeightChannel
from burnish.inference.generation import Generation
from burnish.launch.learner_worker import LearnerWorker
from burnish.workers import local_launcher
from burnish.workers.group import WorkerGroup
from burnish.workers.local_main import serve
from burnish.workers.pool import WorkerPool
from tests.support import child

_noted = {"read": 0}


def _serve(theirs, environment):
    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(1)
    serve(theirs.detach())


def _fork(theirs, environment):
    process = child.CONTEXT.Process(target=_serve, args=(theirs, environment))
    process.start()

    def wait():
        process.join()
        return process.exitcode

    return process.pid, wait


@pytest.fixture
def forked(monkeypatch):
    monkeypatch.setattr(local_launcher, "spawn", _fork)


@pytest.fixture
def seats(monkeypatch):
    """The process ids that each seat has had, by its name. None may outlive the test."""
    found, start = {}, WorkerPool.start

    def noting(crew, seat):
        worker = start(crew, seat)

        def note(call):
            if not call.exception():
                found.setdefault(worker.name, []).append(call.result())

        worker.call("os:getpid", lane="test").add_done_callback(note)
        return worker

    monkeypatch.setattr(WorkerPool, "start", noting)
    yield found
    assert all_gone([pid for pids in found.values() for pid in pids])


def all_gone(pids, seconds=15):
    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return eventually(lambda: not any(map(running, pids)), seconds)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def once_at(monkeypatch, owner, method, calls):
    """Before a call of a method, run what `calls` has under that call's number, from 1."""
    original, numbers, lock = getattr(owner, method), iter(range(1, 10**9)), threading.Lock()

    def wrapped(*arguments, **options):
        with lock:
            number = next(numbers)
        calls.get(number, lambda: None)()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, wrapped)


def before_ranks(monkeypatch, function):
    """Each worker calls this function of ours before it becomes a rank."""
    run_on_ranks = WorkerGroup.map

    def first(team, target, *arguments, **options):
        if target.endswith(":LearnerWorker"):
            team.each(f"{function.__module__}:{function.__name__}")
        return run_on_ranks(team, target, *arguments, **options)

    monkeypatch.setattr(WorkerGroup, "map", first)


def write_small_files():
    """For a worker: its part of a checkpoint takes many files, as a large model's does."""
    sharded_checkpoint.FILE_BYTES = 20_000


class MemoryWatch:
    """For a worker: the most memory that it gains, leaving out files that are only mapped."""

    def __init__(self):
        self._start = self._most = self._own()
        threading.Thread(target=self._watch, daemon=True).start()

    def growth(self):
        return self._most - self._start

    def _watch(self):
        while not time.sleep(0.002):
            self._most = max(self._most, self._own())

    def _own(self):
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared


def note_rank():
    """For a worker, before its rank is made: see `held`."""
    make, materialise = LearnerWorker.__init__, core_model_loading._materialize_copy

    def noting_rank(rank, *arguments):
        make(rank, *arguments)
        _noted["rank"] = rank

    def noting_read(*arguments):
        values = materialise(*arguments)
        _noted["read"] += values.numel()
        return values

    LearnerWorker.__init__, core_model_loading._materialize_copy = noting_rank, noting_read


def held():
    """How many values its rank has read from files, and has in its weights and its moments."""
    tensors = _noted["rank"].models.policy.tensors()
    sizes = {n: local(x).untyped_storage().nbytes() // 4 for n, x in tensors.items() if x.dim()}
    moments = sum(size for name, size in sizes.items() if "/" in name)
    return _noted["read"], sum(sizes.values()) - moments, moments


def spoil_links():
    """For a worker: one value of each bucket is lost on its way."""
    carry = WeightChannel.carry
    WeightChannel.carry = lambda link, values: (carry(link, values), values[:1].zero_())


def slow_down_decoding():
    """For a worker, so that its responses outlast an update."""
    burst = Generation._burst
    Generation._burst = lambda *arguments: time.sleep(0.1) or burst(*arguments)


def forget_sums():
    """For a worker: tensor-parallel ranks no longer add up their parts."""
    tensor_parallel._add_up = lambda *arguments: arguments[-1]
