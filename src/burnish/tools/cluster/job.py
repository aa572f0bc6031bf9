"""A run's config as it will be on a cluster, and the user's files that must go with it."""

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
from burnish.tools.cluster.packing import Packer

CONFIG_FILE = "burnish-job.yaml"
METRICS_PORT = 9464
_WAIT = 900.0


class JobBundle(NamedTuple):
    folder: str
    """The run folder."""
    files: dict[str, bytes]
    """By their paths in the job's working directory. One is the config."""


def make_job(cluster: Cluster, config: Config) -> JobBundle:
    """Slurm's nodes see the user's files where they are. For any other cluster they are packed."""
    if config.model.name is None:
        raise UserError("There is no model. Give a recipe or a config file, or model=NAME.")
    settings = flatten(config_tree(config)) | _placed(cluster, config)
    if keys := redacted_keys(settings):
        raise UserError(
            f"`{keys[0]}` holds a secret, which anyone who can list the cluster's jobs could read. "
            f"Write ${{NAME}} in its place, and {SECRET_SOURCES[cluster.kind]}."
        )
    validate(settings)
    packer = Packer(cluster.storage.path)
    if cluster.kind != "slurm":
        settings = packer.pack(settings)
    text = format_yaml(nest(settings)).encode()
    return JobBundle(settings["run.dir"], packer.files | {CONFIG_FILE: text})


def _placed(cluster: Cluster, config: Config) -> Settings:
    nodes, storage, usual = cluster.nodes, cluster.storage.path, Config()
    folder = os.path.normpath(PurePosixPath(storage, config.run.dir or ""))
    if not PurePosixPath(folder).is_relative_to(storage) or "~" in folder:
        raise UserError(
            f"`run.dir` must be within {storage}, which the nodes share and which lasts."
        )
    found: Settings = {"run.dir": folder, "placement.ray": "auto"}
    if nodes.gpus and config.run.device == "auto":  # the GPUs' nodes may not have joined yet
        found["run.device"] = "cuda"
    if nodes.gpus and nodes.cpus and not config.placement.cpus:
        found["placement.cpus"] = max(1, nodes.cpus // nodes.gpus)
    if cluster.kind != "ray" and config.placement.wait == usual.placement.wait:
        found["placement.wait"] = _WAIT
    if cluster.kind == "kubernetes" and not config.monitor.port:
        found |= {"monitor.port": METRICS_PORT, "monitor.host": "0.0.0.0"}
    needed = config.devices
    if cluster.kind != "ray" and 0 < nodes.count * nodes.gpus < needed:
        raise UserError(
            f"The run needs {needed} GPUs, and the cluster has {nodes.count * nodes.gpus}."
        )
    return found
