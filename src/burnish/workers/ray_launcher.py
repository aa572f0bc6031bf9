"""Starts workers as actors in one placement group of a running Ray cluster. It never starts Ray."""

import logging
import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from burnish.config.schema import Config
from burnish.distributed.rendezvous import LOOPBACK, LOOPBACK_INTERFACES, start_tcp_store
from burnish.errors import BurnishError, UserError, first_line
from burnish.workers.node import environment_for_cpus
from burnish.workers.pool import WorkerSlot, assign_bundles_by_node
from burnish.workers.rpc_server import WorkerActor

log = logging.getLogger(__name__)

_FORWARDED_VARIABLES = ("HF_TOKEN", "HF_HUB_OFFLINE")
_OTHER_CALLS = 1000
"""How many concurrent calls an actor accepts in addition to `engine.concurrency` requests."""


@contextmanager
def attached(address: str) -> Iterator[None]:
    """Connect to Ray within the block. A connection that the user already made is left open."""
    if ray.is_initialized():
        yield
        return
    if address != "auto":  # Probe first, since Ray would retry for many minutes.
        host, _, port = address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise UserError(f"`placement.ray`: nothing answers at {address}: {error}.") from None
    try:
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:
        token = " Set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN." * ("token" in str(error).lower())
        cause = first_line(error).rstrip(".")
        raise UserError(f"`placement.ray`: cannot attach to {address}: {cause}.{token}") from None
    try:
        yield
    finally:
        ray.shutdown()


class _ActorChannel:
    """The RPC connection to a worker that is a Ray actor."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def send(self, queue: str, message: bytes) -> Future[bytes]:
        return self._actor.call.remote(queue, message).future()

    def kill(self) -> None:
        if ray.is_initialized():  # Otherwise `ray.kill` would start a cluster.
            ray.kill(self._actor)


class RayLauncher:
    """Starts workers as Ray actors, each in its own bundle of a placement group."""

    def __init__(self, config: Config, slots: Sequence[WorkerSlot], restarting: bool) -> None:
        """Reserve a placement group with one bundle for each of `slots`.

        The wait for resources is limited by `placement.wait`. If the run is `restarting`, the limit
        is `placement.timeout` instead, to give a lost node time to come back.
        """
        placement, device = config.placement, config.run.device
        on_gpus = bool(ray.cluster_resources().get("GPU")) if device == "auto" else device != "cpu"
        self.device = "cuda" if on_gpus else "cpu"
        self.cpus = placement.cpus or 1
        self._closed = False
        self._max_calls = config.engine.concurrency + _OTHER_CALLS
        self._bundles = [{"CPU": self.cpus} | ({"GPU": s.gpus} if on_gpus else {}) for s in slots]
        self._group = ray.util.placement_group(self._bundles, strategy="PACK")
        try:
            key, kind = ("timeout", BurnishError) if restarting else ("wait", UserError)
            self._wait_for_resources(getattr(placement, key), key, kind)
            nodes = ray.util.placement_group_table(self._group)["bundles_to_node_id"]
            self._bundle_indices = assign_bundles_by_node(
                self._bundles, [nodes[n] for n in range(len(slots))]
            )
            used = set(nodes.values())
            sends_elsewhere = config.engine.urls and config.engine.transfer == "direct"
            self._interfaces = LOOPBACK_INTERFACES if len(used) == 1 and not sends_elsewhere else {}
            all_here = used == {ray.get_runtime_context().get_node_id()}
            address = LOOPBACK if all_here else ray.util.get_node_ip_address()
            self.rendezvous, self._store = start_tcp_store(address, 2 * placement.timeout + 30)
        except BaseException:
            self.close()
            raise

    def open(self, slot: int) -> _ActorChannel:
        """Start worker number `slot` as an actor.

        If the slot's node was lost, the actor starts once Ray has found another node for it.
        """
        if self._closed:
            raise BurnishError("The run has stopped.")
        bundle = self._bundles[slot]
        passed = {name: os.environ[name] for name in _FORWARDED_VARIABLES if name in os.environ}
        options = ray.remote(WorkerActor).options(
            num_cpus=bundle["CPU"],
            num_gpus=bundle.get("GPU", 0),
            scheduling_strategy=PlacementGroupSchedulingStrategy(
                self._group, self._bundle_indices[slot]
            ),
            runtime_env={"env_vars": environment_for_cpus(self.cpus) | self._interfaces | passed},
            max_concurrency=self._max_calls,
        )
        return _ActorChannel(options.remote(ray.util.get_node_ip_address))

    def close(self) -> None:
        self._closed = True
        with suppress(Exception):  # The cluster may be gone.
            ray.util.remove_placement_group(self._group)

    def _wait_for_resources(self, seconds: float, key: str, kind: type[BurnishError]) -> None:
        deadline, logged = time.monotonic() + seconds, False
        while not self._group.wait(2):
            if time.monotonic() > deadline:
                raise kind(
                    f"Ray could not reserve the run's resources in {seconds:g} s "
                    f"(`placement.{key}`). {self._describe_resources()} Lower `parallel`, "
                    "`placement.samplers` or `placement.cpus`, or add nodes."
                )
            if not logged:
                log.info("Waiting up to %g s for Ray. %s", seconds, self._describe_resources())
            logged = True

    def _describe_resources(self) -> str:

        def amounts(found: Sequence[Mapping[str, float]], combine: Any = sum) -> str:
            kinds = self._bundles[0]
            return " and ".join(f"{combine([x.get(k, 0) for x in found]):g} {k}" for k in kinds)

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return (
            f"The run needs {amounts(self._bundles)}, for {len(self._bundles)} workers of up to "
            f"{amounts(self._bundles, max)}. The cluster has {amounts(nodes)}, with "
            f"{amounts([ray.available_resources()])} free, and at most {amounts(nodes, max)} on "
            "a node."
        )
