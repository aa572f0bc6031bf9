"""Builds a job: the run's config as the cluster will see it, and the local files that it needs."""

import os
from pathlib import PurePosixPath
from typing import NamedTuple

from burnish.config.keys import flatten, nest
from burnish.config.load import Settings, config_tree, validate
from burnish.config.schema import Config
from burnish.config.syntax import format_yaml
from burnish.config.variables import redacted_keys
from burnish.errors import UserError
from burnish.tools.cluster.file import SECRET_SOURCES, Cluster
from burnish.tools.cluster.packing import FilePacker

CONFIG_FILE = "burnish-job.yaml"
METRICS_PORT = 9464
_NODE_WAIT_SECONDS = 900.0


class JobBundle(NamedTuple):
    """Everything that is sent to a cluster to start one run."""

    folder: str
    """The run folder."""
    files: dict[str, bytes]
    """File contents by path in the job's working directory, including `CONFIG_FILE`."""


def make_job(cluster: Cluster, config: Config) -> JobBundle:
    """Adapt a config to a cluster, and bundle it with the local files that it names.

    Under Slurm only the config is bundled, because the nodes see the user's files in place.
    """
    if config.model.name is None:
        raise UserError("There is no model. Give a recipe or a config file, or model=NAME.")
    settings = flatten(config_tree(config)) | _cluster_overrides(cluster, config)
    if keys := redacted_keys(settings):
        raise UserError(
            f"`{keys[0]}` holds a secret, which anyone who can list the cluster's jobs could read. "
            f"Write ${{NAME}} in its place, and {SECRET_SOURCES[cluster.kind]}."
        )
    validate(settings)
    packer = FilePacker(cluster.storage.path)
    if cluster.kind != "slurm":
        settings = packer.pack(settings)
    text = format_yaml(nest(settings)).encode()
    return JobBundle(settings["run.dir"], packer.files | {CONFIG_FILE: text})


def _cluster_overrides(cluster: Cluster, config: Config) -> Settings:
    """Return the settings that put the run on the cluster's storage, nodes and GPUs."""
    nodes, storage, defaults = cluster.nodes, cluster.storage.path, Config()
    folder = os.path.normpath(PurePosixPath(storage, config.run.dir or ""))
    if not PurePosixPath(folder).is_relative_to(storage) or "~" in folder:
        raise UserError(
            f"`run.dir` must be within {storage}, the cluster's persistent shared storage."
        )
    overrides: Settings = {"run.dir": folder, "placement.ray": "auto"}
    # The GPU nodes may not have joined when the run starts, so `auto` could choose the CPU.
    if nodes.gpus and config.run.device == "auto":
        overrides["run.device"] = "cuda"
    if nodes.gpus and nodes.cpus and not config.placement.cpus:
        overrides["placement.cpus"] = max(1, nodes.cpus // nodes.gpus)
    if cluster.kind != "ray" and config.placement.wait == defaults.placement.wait:
        overrides["placement.wait"] = _NODE_WAIT_SECONDS
    if cluster.kind == "kubernetes" and not config.monitor.port:
        overrides |= {"monitor.port": METRICS_PORT, "monitor.host": "0.0.0.0"}
    needed = config.devices
    if cluster.kind != "ray" and 0 < nodes.count * nodes.gpus < needed:
        raise UserError(
            f"The run needs {needed} GPUs, and the cluster has {nodes.count * nodes.gpus}."
        )
    return overrides
