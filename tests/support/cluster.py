"""A real Ray cluster of two nodes on the loopback, with token authentication.

Without these settings Ray would contact usage, metadata and DNS servers. `make test-servers` also
leaves it no other network.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.servers import require_loopback_only
from tests.support.workers import all_gone, eventually

HEAD, SECOND, PORT = "127.0.0.2", "127.0.0.3", 6379
ADDRESS = f"{HEAD}:{PORT}"
_CPUS = {HEAD: 1, SECOND: 2}
_TOKEN = os.urandom(16).hex()
"""All clusters share it, because Ray reads its token only once in a process."""
_RAY = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
main()
"""
"""The `ray` command. The switch that lets a node join would also make it ask a public resolver for
its address, even when that is given."""


class Cluster:
    def __init__(self, folder, dashboard):
        self._folder, self._nodes, self._dashboard = folder, {}, dashboard

    def start(self, address):
        head = [
            "--head",
            f"--port={PORT}",
            f"--include-dashboard={self._dashboard}",
            f"--temp-dir={self._folder}",
        ]
        command = [sys.executable, "-c", _RAY, "start", "--block", "--disable-usage-stats"]
        command += [f"--node-ip-address={address}", f"--num-cpus={_CPUS[address]}", "--num-gpus=0"]
        command += ["--object-store-memory=100000000"]
        command += head if address == HEAD else [f"--address={ADDRESS}"]
        log = self._folder / f"{address}.log"
        environment = os.environ | {"NODE": address[-1], "PYTHONUNBUFFERED": "1"}
        with log.open("w") as output:
            self._nodes[address] = node = subprocess.Popen(
                command, cwd=self._folder, env=environment, stdout=output, stderr=output
            )
        ready = eventually(lambda: "--block" in log.read_text() or node.poll() is not None, 120)
        assert ready
        assert node.poll() is None, log.read_text()
        assert "external connectivity" not in log.read_text()

    def processes(self, address):
        root = psutil.Process(self._nodes[address].pid)
        return [root, *root.children(recursive=True)]

    def arguments(self, address):
        """The command-line arguments of each process that is still running on a node."""
        for process in self.processes(address):
            with suppress(psutil.NoSuchProcess):  # A zombie raises a subclass of this.
                yield " ".join(process.cmdline()[1:])

    def kill(self, address):
        """As a power cut would."""
        processes = self.processes(address)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._nodes.pop(address).wait()
        assert all_gone([process.pid for process in processes])

    def close(self):
        for address, node in reversed(list(self._nodes.items())):
            if node.poll() is None:
                self.kill(address)


@contextmanager
def quiet_ray():
    """Gives a folder for it."""
    require_loopback_only()
    # Ray's sockets need a shorter path than pytest's.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray") as name:
        Path(name, "ray_bootstrap_config.yaml").write_text("{}")
        for variable, value in {
            "HOME": name,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_worker_niceness": "0",  # At the default of 15, other tests starve the workers.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _TOKEN,
        }.items():
            patch.setenv(variable, value)
        yield Path(name)


@contextmanager
def running_cluster(dashboard=False):
    with quiet_ray() as folder:
        cluster = Cluster(folder, dashboard)
        try:
            cluster.start(HEAD)
            cluster.start(SECOND)
            yield cluster
        finally:
            cluster.close()
