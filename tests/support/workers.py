"""Fixtures that fork workers from a preloaded server, and helpers to observe and break them."""

import os
import signal
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch
from transformers import core_model_loading

from burnish.distributed import sharded_checkpoint, tensor_parallel
from burnish.distributed.weights import local
from burnish.inference.engine import Engine
from burnish.launch.worker_roles import LearnerWorker
from burnish.weight_sync import dedicated
from burnish.weight_sync.channel import WeightChannel
from burnish.workers import local_launcher
from burnish.workers.handle import WorkerGroup
from burnish.workers.pool import WorkerPool
from burnish.workers.rpc import rpc
from tests.support import child

_noted = {"read": 0}
_GPUS = torch.cuda.device_count()


def _start(main, connection, environment):
    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(1)
    os.set_inheritable(connection.fileno(), False)
    main(connection)


class _ForkedProcess:
    """A `ChildProcess` that comes from the fork server."""

    def __init__(self, main, environment):
        self.connection, theirs = child.CONTEXT.Pipe()
        with theirs:
            self._process = child.CONTEXT.Process(target=_start, args=(main, theirs, environment))
            self._process.start()

    def kill(self):
        for kill in (os.killpg, os.kill):  # It may not lead its session yet.
            with suppress(ProcessLookupError, PermissionError):
                kill(self._process.pid, signal.SIGKILL)
        self._process.join()
        return self._process.exitcode


@pytest.fixture
def forked(request, monkeypatch):
    """Fork workers instead of spawning them, which skips their slow imports."""
    # CUDA does not survive a fork, and reads the visible GPUs only once.
    if "rank_device" not in request.fixturenames or request.getfixturevalue("rank_device") == "cpu":
        monkeypatch.setattr(local_launcher, "ChildProcess", _ForkedProcess)


@pytest.fixture
def rank_device(request, small_run, monkeypatch):
    """Move the test's runs to the GPUs, if there are at least two. Returns `run.device`.

    They compute in true float32, without TF32, so the CPU's tolerances hold for them as well.
    """
    if _GPUS < 2 or "cpu_only" in request.fixturenames:
        return "cpu"
    assign_gpus = local_launcher._assign_gpus

    def assign_or_skip(slots):
        if (needed := sum(slot.gpus for slot in slots)) > _GPUS:
            pytest.skip(f"it needs {needed} GPUs. CUDA_VISIBLE_DEVICES= runs it on the CPU.")
        return assign_gpus(slots)

    monkeypatch.setattr(local_launcher, "_assign_gpus", assign_or_skip)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    small_run.update({"run.device": "cuda", "model.dtype": "float32"})
    return "cuda"


@pytest.fixture
def cpu_only():
    """Keep a test on the CPU, as it compares bits, measures host memory or has short waits."""


@pytest.fixture
def needs_bfloat16(rank_device):
    if rank_device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("the GPU has no bfloat16")


@pytest.fixture
def worker_pids(monkeypatch):
    """Record the process ids of each slot's workers, by name, and check that none is left."""
    found, start = {}, WorkerPool.start

    def recording(worker_pool, slot):
        worker = start(worker_pool, slot)

        def note(call):
            if not call.exception():
                found.setdefault(worker.name, []).append(call.result())

        worker.call(rpc(os.getpid), queue="test").add_done_callback(note)
        return worker

    monkeypatch.setattr(WorkerPool, "start", recording)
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
    """Run `calls[n]` just before the nth call of a method, counting from 1."""
    original, numbers, lock = getattr(owner, method), iter(range(1, 10**9)), threading.Lock()

    def wrapped(*arguments, **options):
        with lock:
            number = next(numbers)
        calls.get(number, lambda: None)()
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, wrapped)


def before_ranks(monkeypatch, function):
    """Make each rank call a module-level function before it builds its `LearnerWorker`."""
    call_per_rank = WorkerGroup.call_per_rank

    def intercept(ranks, calls, **options):
        if calls[0].function is LearnerWorker:
            ranks.call_all(rpc(function))
        return call_per_rank(ranks, calls, **options)

    monkeypatch.setattr(WorkerGroup, "call_per_rank", intercept)


def write_small_files():
    """In a worker: split its checkpoint shard into many files, as for a large model."""
    sharded_checkpoint.FILE_BYTES = 20_000


class MemoryWatch:
    """In a worker: track its peak memory growth, not counting memory-mapped files."""

    def __init__(self):
        self._start = self._peak = self._own()
        threading.Thread(target=self._watch, daemon=True).start()

    def growth(self):
        return self._peak - self._start

    def _watch(self):
        while not time.sleep(0.002):
            self._peak = max(self._peak, self._own())

    def _own(self):
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared


def note_rank():
    """In a worker, before its `LearnerWorker` is built: record what `held` reports."""
    make, materialize = LearnerWorker.__init__, core_model_loading._materialize_copy

    def noting_rank(rank, *arguments):
        make(rank, *arguments)
        _noted["rank"] = rank

    def noting_read(*arguments):
        values = materialize(*arguments)
        _noted["read"] += values.numel()
        return values

    LearnerWorker.__init__, core_model_loading._materialize_copy = noting_rank, noting_read


def held():
    """In a worker: count the values that it read from files, and holds as weights and moments."""
    tensors = _noted["rank"].models.policy.tensors()
    sizes = {n: local(x).untyped_storage().nbytes() // 4 for n, x in tensors.items() if x.dim()}
    moments = sum(size for name, size in sizes.items() if "/" in name)
    return _noted["read"], sum(sizes.values()) - moments, moments


def stored_dtypes():
    """In a worker: return the dtype of each weight that it stores, for each of its models."""
    models = {x: getattr(_noted["rank"].models, x) for x in ("policy", "reference", "teacher")}
    return {
        role: {name: x.dtype for name, x in model.forward_backward.weights.local_weights().items()}
        for role, model in models.items()
        if model
    }


def corrupt_weight_transfer():
    """In a worker: corrupt one value of each bucket of weights that it receives."""
    transfer = WeightChannel.transfer
    WeightChannel.transfer = lambda channel, values: (transfer(channel, values), values[:1].zero_())


def die_amid_weight_transfer():
    """In a sampler: die as soon as it has received one bucket."""
    transfer = WeightChannel.transfer
    WeightChannel.transfer = lambda *x: (transfer(*x), os.kill(os.getpid(), signal.SIGKILL))


def ignore_dead_peers():
    """In a rank: like NCCL, keep waiting for a broadcast whose receiver has died."""
    create = dedicated.create_pair_group

    def like_nccl(*arguments):
        group = create(*arguments)

        def broadcast(tensor, root):
            try:
                (work := group.broadcast(tensor, root)).wait()
            except RuntimeError:
                return SimpleNamespace(is_completed=lambda: False, wait=threading.Event().wait)
            return work

        return SimpleNamespace(broadcast=broadcast, abort=group.abort)

    if not os.environ["CUDA_VISIBLE_DEVICES"]:  # Otherwise it has the real NCCL.
        dedicated.create_pair_group = like_nccl


def slow_down_decoding():
    """In a worker: slow down decoding, so that its responses outlast an update."""
    step = Engine.step
    Engine.step = lambda engine: time.sleep(0.1) or step(engine)


def forget_sums():
    """In a worker: make tensor-parallel ranks skip the all-reduce of their partial sums."""
    tensor_parallel._all_reduce_output = lambda *arguments: arguments[-1]
