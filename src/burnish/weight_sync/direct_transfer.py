"""Direct weight transfer: the first rank broadcasts, while the run tells the engine to receive.

The rank sends no HTTP requests itself, because an engine on another node is not reachable from it.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import torch

from burnish.config.schema import Config
from burnish.errors import SamplerLost
from burnish.inference.engines.protocol import HttpRequest, TensorSpec, TransferGroup
from burnish.inference.engines.server import EngineServer
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.weight_sync.broadcaster import Broadcaster, make_broadcaster
from burnish.weight_sync.engine_format import EngineWeightFormat, as_published
from burnish.workers.group import WorkerGroup


class WeightSender:
    """Gathers the weights on every rank, and broadcasts them from the first.

    `connect` and `send` return their error, because the learner outlives an engine that fails.
    """

    def __init__(
        self,
        config: Config,
        store: ModelCheckpointer,
        form: EngineWeightFormat,
        device: torch.device,
        first: bool,
    ) -> None:
        self._config, self._store, self._form = config, store, form
        self._device, self._first = device, first
        self._broadcasters: dict[TransferGroup, Broadcaster] = {}

    def describe_buckets(self) -> tuple[list[list[TensorSpec]], int]:
        """Return the tensors that `send` will broadcast, in buckets, and their size in bytes."""
        buckets = list(as_published(self._store, self._form, empty=True))
        specs = [
            [TensorSpec(n, str(x.dtype).removeprefix("torch."), [*x.shape]) for n, x in b.items()]
            for b in buckets
        ]
        return specs, sum(x.nbytes for bucket in buckets for x in bucket.values())

    def open_group(self, address: str) -> TransferGroup | None:
        if not self._first:
            return None
        broadcaster = make_broadcaster(self._config, address, self._device)
        self._broadcasters[broadcaster.group] = broadcaster
        return broadcaster.group

    def connect(self, group: TransferGroup) -> str | None:
        try:
            if self._first:
                self._broadcasters[group].connect()
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def send(self, group: TransferGroup) -> str | None:
        failure = None
        for bucket in as_published(self._store, self._form):
            try:
                for weight in bucket.values() if self._first and not failure else ():
                    self._broadcasters[group].broadcast(weight.to(self._device).contiguous())
            except Exception as error:  # the other ranks still need this one to gather
                failure = f"{type(error).__name__}: {error}"
        return failure


class DirectTransfer:
    """Coordinates the first rank's broadcast with the engine's HTTP requests."""

    def __init__(self, team: WorkerGroup, address_for: Callable[[EngineServer], str]) -> None:
        """`address_for` gives the address at which a server can reach the first rank."""
        self._team, self._address_for = team, address_for
        self._groups: dict[tuple[EngineServer, int], TransferGroup] = {}

    @property
    def size(self) -> int:
        """The bytes that each server receives."""
        _, size = self._buckets
        return size

    def send(self, server: EngineServer) -> None:
        dialect = server.dialect
        with server.loading():
            group = self._group_with(server)
            server.client.post(dialect.begin_update)
            buckets, _ = self._buckets
            posts = [dialect.receive(group, bucket) for bucket in buckets]
            self._call_while_posting("rank.sender.send", group, server, posts)
            server.client.post(dialect.end_update)

    @cached_property
    def _buckets(self) -> tuple[list[list[TensorSpec]], int]:
        return self._team.each("rank.sender.describe_buckets")[0]

    def _group_with(self, server: EngineServer) -> TransferGroup:
        key = (server, server.starts)
        if key not in self._groups:
            group = self._team.each("rank.sender.open_group", self._address_for(server))[0]
            posts = [server.dialect.join_group(group)]
            self._call_while_posting("rank.sender.connect", group, server, posts)
            self._groups[key] = group
        return self._groups[key]

    def _call_while_posting(
        self, target: str, group: TransferGroup, server: EngineServer, posts: Sequence[HttpRequest]
    ) -> None:
        """Run both ends of a collective, each of which blocks until the other takes part."""
        thread = ThreadPoolExecutor(1, "burnish-transfer")
        posted = thread.submit(lambda: [server.client.post(post) for post in posts])
        thread.shutdown(wait=False)
        if failure := self._team.each(target, group, patient=True)[0]:
            reply = f" {posted.exception()}" if posted.done() and posted.exception() else ""
            raise SamplerLost(
                f"{server.name} failed to receive the weights: {failure}{reply}\nIf that persists, "
                "set engine.transfer=storage."
            )
        posted.result()
