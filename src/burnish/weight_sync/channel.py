"""Broadcasts weights from a learner rank to one sampler, without hanging if the sampler dies.

NCCL does not reliably notice a dead peer: setting up a communicator blocks forever, and a running
broadcast keeps its GPU waiting. Only the driver knows of the death, so it cancels the channel.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.distributed.rendezvous import Rendezvous
from burnish.model.env_vars import environment_variable
from burnish.workers.handle import WorkerHandle
from burnish.workers.rpc import WorkerObject

T = TypeVar("T")

WEIGHT_CHANNELS: "WorkerObject[WeightChannels]" = WorkerObject("weight_channels")
_MAX_POLL_SECONDS = 0.01
_ENVIRONMENT_LOCK = threading.Lock()


class PendingBroadcast(Protocol):
    """The part of `torch.distributed.Work` that a channel uses."""

    def is_completed(self) -> bool:
        """Return whether the broadcast has finished or failed."""

    def wait(self) -> object:
        """Wait for the broadcast, and raise its error if it has failed."""


class BroadcastGroup(Protocol):
    """The part of a process group that a channel uses."""

    def broadcast(self, tensor: Tensor, root: int, /) -> PendingBroadcast: ...

    def abort(self) -> None:
        """End any running broadcast, and free the communicator."""


class WeightChannel:
    """One end of a process group in which rank 0 broadcasts weights to a sampler.

    Its methods do not raise, because the sending rank must go on gathering weights with the
    learner's other ranks. An error sets `failure`, and later transfers do nothing.
    """

    def __init__(self, seconds: float) -> None:
        """`seconds` limits each wait for the other end."""
        self.failure: str | None = None
        self._seconds = seconds
        self._canceled, self._lock = threading.Event(), threading.Lock()
        # Calls into the group run on this thread, which is abandoned if one never returns.
        self._thread = ThreadPoolExecutor(1, "burnish-channel")
        self._group: BroadcastGroup | None = None
        self._last_call: Future[Any] | None = None

    def connect(self, create_group: Callable[[], BroadcastGroup]) -> None:
        """Create the process group, which may wait for the other end to join."""

        def create() -> None:
            self._group = create_group()

        self._attempt(lambda: self._call(create))

    def transfer(self, tensor: Tensor) -> None:
        """Copy rank 0's `tensor` into the other end's, and wait until that is done."""

        def broadcast() -> None:
            assert self._group
            work = self._call(partial(self._group.broadcast, tensor, 0))
            self._wait_until(work.is_completed)
            work.wait()

        self._attempt(broadcast)

    def cancel(self) -> None:
        """Close the channel, interrupting any wait. Another thread may call this."""
        self._canceled.set()
        self._attempt(self._raise_if_canceled)

    def _attempt(self, action: Callable[[], object]) -> None:
        with self._lock:
            try:
                if not self.failure:
                    action()
            except Exception as error:
                self.failure = f"{type(error).__name__}: {error}"
                if self._last_call:  # Aborting is unsafe while a call is still inside the group.
                    self._last_call.add_done_callback(lambda _: self._abort())
                self._thread.shutdown(wait=False)

    def _abort(self) -> None:
        if self._group:
            self._group.abort()

    def _call(self, function: Callable[[], T]) -> T:
        self._last_call = future = self._thread.submit(function)
        self._wait_until(future.done)
        return future.result()

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        started = time.monotonic()
        while not is_done():
            self._raise_if_canceled()
            if (waited := time.monotonic() - started) > self._seconds:
                raise TimeoutError(f"the other end did not answer within {self._seconds:g} s")
            time.sleep(min(_MAX_POLL_SECONDS, waited / 10))

    def _raise_if_canceled(self) -> None:
        if self._canceled.is_set():
            raise ConnectionError("the sampler has failed")


class WeightChannels:
    """A learner rank's `WeightChannel`s, by name.

    Each sampler has its own channel, so one sampler's failure does not affect the others.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._channels: dict[str, WeightChannel] = {}

    def __getitem__(self, name: str) -> WeightChannel:
        """Return the channel with this name, and create it if it does not exist yet.

        The driver may cancel a channel before the rank has connected it. The rank then gets the
        canceled channel, so its attempt to connect fails at once.
        """
        return self._channels.setdefault(name, WeightChannel(self._seconds))

    def cancel(self, name: str) -> None:
        self[name].cancel()


def cancel_channel(rank: WorkerHandle, name: str) -> None:
    """From the driver, cancel a rank's channel, even while the rank is waiting for it."""
    rank.call(WEIGHT_CHANNELS.rpc(WeightChannels.cancel, name), queue=f"cancel-{name}")


def create_pair_group(
    rendezvous: Rendezvous, name: str, rank: int, device: torch.device
) -> BroadcastGroup:
    """Join the group `name`, which has a learner rank as rank 0 and a sampler worker as rank 1."""
    kind = "ProcessGroupGloo" if device.type == "cpu" else "ProcessGroupNCCL"
    store = rendezvous.store(name)
    with without_nccl_watchdog(device):
        return getattr(dist, kind)(store, rank, 2, rendezvous.timeout)


@contextmanager
def without_nccl_watchdog(device: torch.device) -> Iterator[None]:
    """Create NCCL groups without the watchdog, which would end the process on an error.

    Only an environment variable turns the watchdog off, so a lock lets in one thread at a time. The
    lock cannot cause a deadlock, because an NCCL group, unlike a gloo group, does not wait for its
    peers until it is first used.
    """
    if device.type == "cpu":
        yield
        return
    with _ENVIRONMENT_LOCK, environment_variable("TORCH_NCCL_BLOCKING_WAIT", "1"):
        yield
