"""Builds a job: the run's config as the cluster will see it, and the local files that it needs."""

import glob
import hashlib
import os
import re
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from burnish.config.keys import flatten, keys_under, nest
from burnish.config.load import SOURCE_KEYS, Settings, config_tree, validate
from burnish.config.schema import Config
from burnish.config.syntax import format_yaml
from burnish.config.variables import redacted_keys
from burnish.data.readers.hub_datasets import is_saved_dataset
from burnish.data.readers.opening import format_of, is_hub_dataset_id, list_local
from burnish.errors import UserError
from burnish.tools.cluster.file import SECRET_SOURCES, Cluster

CONFIG_FILE = "burnish-job.yaml"
METRICS_PORT = 9464
_NODE_WAIT_SECONDS = 900.0

_MAX_UPLOAD_BYTES = 95 * 2**20
"""The size limit of a job's files. Ray's dashboard accepts uploads of up to 100 MiB."""
_DATA_OPTIONS = re.compile(r"\?(?=(?:sheet|split|subset|revision)=)")
_MODEL_KEYS = (
    "model.name",
    "model.tokenizer",
    "model.chat_template",
    "model.lora.adapter",
    "algorithm.teacher",
)
_CODE_KEYS = (
    "env.name",
    "agent.name",
    "algorithm.estimator",
    "algorithm.loss",
    "algorithm.aggregation",
    "task_sampler.name",
    "train.optimizer",
    "train.schedule",
)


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
    packer = _FilePacker(cluster.storage.path)
    if cluster.kind != "slurm":
        settings = packer.pack(settings)
    text = format_yaml(nest(settings)).encode()
    return JobBundle(settings["run.dir"], packer.files | {CONFIG_FILE: text})


def _cluster_overrides(cluster: Cluster, config: Config) -> Settings:
    """Return the settings that put the run on the cluster's storage, nodes and GPUs."""
    nodes, storage, defaults = cluster.nodes, cluster.storage.path, Config()
    folder = os.path.normpath(PurePosixPath(storage, config.run.dir or ""))
    if not PurePosixPath(folder).is_relative_to(storage) or "~" in folder:
        raise UserError(f"`run.dir` must be within {storage}, the cluster's shared storage.")
    overrides: Settings = {"run.dir": folder, "placement.ray": "auto"}
    if parent := config.run.fork_from:
        overrides["run.fork_from"] = os.path.normpath(PurePosixPath(storage, parent))
        if not PurePosixPath(overrides["run.fork_from"]).is_relative_to(storage) or "~" in parent:
            raise UserError(f"`run.fork_from` must be within {storage}, the shared storage.")
    # The GPU nodes may not have joined when the run starts, so `auto` could choose the CPU.
    if nodes.gpus and config.run.device == "auto":
        overrides["run.device"] = "cuda"
    if nodes.gpus and nodes.cpus and not config.placement.cpus:
        overrides["placement.cpus"] = max(1, nodes.cpus // nodes.gpus)
    if cluster.kind != "ray" and config.placement.wait == defaults.placement.wait:
        overrides["placement.wait"] = _NODE_WAIT_SECONDS
    if cluster.kind == "kubernetes" and not config.monitor.port:
        overrides |= {"monitor.port": METRICS_PORT, "monitor.host": "0.0.0.0"}
    if cluster.kind != "ray" and 0 < (gpus := nodes.count * nodes.gpus) < config.devices:
        raise UserError(f"The run needs {config.devices} GPUs, and the cluster has {gpus}.")
    return overrides


class _FilePacker:
    """Collects the local files that a config names, so that they can be uploaded with its job.

    A file is packed if it exists on this machine and is outside the shared storage. Each `_pack_`
    method returns its argument with the paths of packed files rewritten, and other names unchanged.
    """

    def __init__(self, storage: str) -> None:
        self._storage, self._bytes = storage, 0
        self.files: dict[str, bytes] = {}

    def pack(self, settings: Settings) -> Settings:
        """Fill `files`, and return the settings with local paths replaced by paths in the job."""
        names = {key: settings[key] for key in _MODEL_KEYS if settings[key]}
        settings = settings | {key: self._locate_model_files(key, x) for key, x in names.items()}
        for keys, pack in (
            (_CODE_KEYS, self._pack_code),
            (("reward", "env.tools", *keys_under("callbacks")), self._pack_plugins),
            (SOURCE_KEYS, self._pack_sources),
            (("env.options", "agent.options", "task_sampler.options"), self._pack_options),
            (("agent.command",), self._pack_command),
        ):
            settings |= {key: pack(settings[key]) for key in keys if settings[key]}
        return settings

    def _locate_model_files(self, key: str, name: str) -> str:
        """Return the name under which the cluster finds a model or a chat template.

        A local template file is packed. A local model folder is too large, so it is refused.
        """
        if "{{" in name or "{%" in name:  # The text of a chat template is not a path.
            return name
        path = Path(name).expanduser()
        if key == "model.chat_template" and self._is_local_file(str(path)):
            return self._add(path)
        if path.suffix in (".jinja", ".j2"):
            _refuse_missing_file(path)
        if self._is_local(path.absolute()):
            remedy = f"Copy it into {self._storage}, and name it there."
            raise UserError(f"`{key}` is a folder on this machine. {remedy}")
        return str(path.absolute()) if path.exists() else name

    def _pack_sources(self, given: Any) -> Any:
        if isinstance(given, str):
            return self._pack_data(given)
        packed = [source | {"path": self._pack_data(source["path"])} for source in given]
        return [x | {"reward": x["reward"] and self._pack_plugins(x["reward"])} for x in packed]

    def _pack_plugins(self, given: Any) -> Any:
        if isinstance(given, str):
            return self._pack_code(given)
        # An MCP server has no `name`. Its command must work on the nodes as it stands.
        return [
            self._pack_options(x) | {"name": self._pack_code(x["name"])} if "name" in x else x
            for x in given
        ]

    def _pack_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Pack the files that a reward's, tool's or environment's options name, such as a schema.

        Executables are not packed, because they are assumed to be installed on the nodes too.
        """
        return {
            key: self._add(Path(x))
            if key != "name" and self._is_local_file(x) and not os.access(x, os.X_OK)
            else x
            for key, x in options.items()
        }

    def _pack_command(self, words: list[str]) -> list[str]:
        """Pack the local files that a command names, and the modules beside a Python script."""
        program, *arguments = words
        for script in (x for x in words if x.endswith(".py") and self._is_local_file(x)):
            self._add_modules(Path(script).parent)
        if not Path(program).is_absolute() and self._is_local_file(program):
            raise UserError(
                f"`agent.command`: {program} would not be executable on the cluster. Start it "
                f"through its interpreter, as in `python {program}` or `sh {program}`."
            )
        return [program, *(self._add(Path(x)) if self._is_local_file(x) else x for x in arguments)]

    def _pack_data(self, location: str) -> str:
        """Pack a data file, the matches of a glob, or a folder's shards or saved dataset."""
        name, *options = _DATA_OPTIONS.split(location, maxsplit=1)
        path, (found, folder, _) = Path(name).expanduser(), list_local(name)
        if folder and not is_saved_dataset(name):
            found = [file for file in found if format_of(file) == "parquet"]
        if not (local := list(filter(self._is_local_file, found))):
            if folder and not path.is_absolute():
                raise UserError(f"{path.absolute()} is a folder with no Parquet files.")
            if ":" not in name and not is_hub_dataset_id(location):
                _refuse_missing_file(path)
            return location
        # The folders `.` and `..` have no name to keep in the job.
        roots = (path,) if path.name in ("", "..") else path.parents
        root = next(p for p in roots if not glob.has_magic(str(p)) or p.is_dir())
        for file in local:
            self._add(Path(file), root)
        return "?".join([str(_path_in_job(root) / path.relative_to(root)), *options])

    def _pack_code(self, name: str) -> str:
        """Pack the code of `file.py:name` or `module:name`, with the modules beside it."""
        module, _, attribute = name.rpartition(":")
        if module.endswith(".py"):
            file = Path(module).expanduser()
            _refuse_missing_file(file)
            if not self._is_local(file):
                return name
            self._add_modules(file.parent)
            return f"{self._add(file)}:{attribute}"
        top = module.partition(".")[0]
        if top and (Path(f"{top}.py").is_file() or Path(top).is_dir()):
            self._add_modules(Path())
            for file in Path(top).rglob("*.py"):  # A namespace package has no `__init__.py`.
                self._add(file, Path())
        return name

    def _add_modules(self, folder: Path) -> None:
        """Pack what a script in `folder` could import: the modules and packages in that folder."""
        packages = [marker.parent for marker in folder.glob("*/__init__.py")]
        files = chain(folder.glob("*.py"), *(package.rglob("*.py") for package in packages))
        for file in filter(Path.is_file, files):
            self._add(file, folder)

    def _add(self, file: Path, root: Path | None = None) -> str:
        """Pack one file, keeping its path below `root`, and return its path in the job."""
        root = root or file.parent
        name = str(_path_in_job(root) / file.relative_to(root))
        if name not in self.files:
            self._bytes += file.stat().st_size
            if self._bytes > _MAX_UPLOAD_BYTES:
                raise UserError(
                    f"With {file}, the job's files are over {_MAX_UPLOAD_BYTES >> 20} MiB. "
                    f"Copy the large ones into {self._storage}, and name them there."
                )
            try:
                self.files[name] = file.read_bytes()
            except OSError as error:
                raise UserError(f"Cannot read {file}: {error.strerror}.") from None
        return name

    def _is_local_file(self, value: Any) -> bool:
        return isinstance(value, str) and os.path.isfile(value) and self._is_local(Path(value))  # noqa: PTH113

    def _is_local(self, path: Path) -> bool:
        return path.exists() and not path.is_relative_to(self._storage)


def _refuse_missing_file(file: Path) -> None:
    """Raise `UserError` if a local file does not exist.

    A path that is absolute or starts with `${NAME}` is accepted, since it may exist on the cluster.
    """
    if not (file.is_file() or file.is_absolute() or str(file).startswith("${")):
        raise UserError(f"There is no file at {file.absolute()}.")


def _path_in_job(folder: Path) -> PurePosixPath:
    """Map a local folder to its path in the job's working directory.

    The result is the same at each submission, so that a resumed run sees the same paths.
    """
    if not folder.is_absolute() and ".." not in folder.parts:
        return PurePosixPath(folder)
    return PurePosixPath("outside", hashlib.sha256(os.fsencode(folder)).hexdigest()[:8])
