"""The schema and loader of the cluster file. docs/guides/clusters.md describes each key."""

import re
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from burnish.config.fields import Count, NonNegativeInt, Section, Text
from burnish.config.syntax import ConfigBudget, parse_yaml
from burnish.errors import UserError
from burnish.redaction import redact_settings

SECRET_SOURCES = {
    "kubernetes": "put the variable in a Secret that `kubernetes.secrets` names",
    "slurm": "export the variable in the shell that submits the job",
    "ray": "export the variable on the nodes before Ray starts",
}
"""For each kind of cluster, advice on passing a secret without writing it into a job."""

_POD_KEYS = "nodes.shared_memory storage.claim storage.storage_class storage.size"
_UNUSED_KEYS = {
    "kubernetes": "address slurm",
    "slurm": f"address kubernetes {_POD_KEYS}",
    "ray": f"image download kubernetes slurm nodes.count nodes.vendor nodes.memory {_POD_KEYS} "
    "nodes.efa",
}
"""For each kind of cluster, the keys that it would ignore."""


def _matching(pattern: str, description: str) -> AfterValidator:
    """Build a validator that requires a full match. Its error gives `description`."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"should be {description}")
        return value

    return AfterValidator(check)


def _as_text(value: Any) -> Any:
    """Accept a YAML integer or boolean as a string. Floats are refused, since they lose digits."""
    if isinstance(value, float):
        raise ValueError("should be in quotes, or 1.10 would become 1.1")
    return str(value).lower() if isinstance(value, bool | int) else value


def _check_relative_path(path: str) -> str:
    if path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise ValueError("should be a path within `storage.path`, such as data/train.parquet")
    return path


Value = Annotated[str, BeforeValidator(_as_text), _matching(r"[^\0]*", "text")]
Label = Annotated[str, _matching(r"[a-z]([a-z0-9-]{0,33}[a-z0-9])?", "up to 35 of a-z, 0-9 and -")]
ObjectName = Annotated[str, _matching(r"[a-z0-9][a-z0-9.-]*", "the name of a Kubernetes object")]
Size = Annotated[str, _matching(r"\d+[MGT]i", "a size such as 512Mi, 64Gi or 1Ti")]
Variable = Annotated[str, _matching(r"[A-Za-z_]\w*", "the name of an environment variable")]
# These values go into #SBATCH lines and mount lists, which have no reliable quoting.
Word = Annotated[Value, _matching(r"[\w.,:+@=/&|\[\]*-]+", "one word, with no quote, $ or #")]
Folder = Annotated[
    str, _matching(r"(/[\w.+@=-]+)+", "an absolute path of letters, digits and ._+@=-")
]
Flag = Annotated[str, _matching(r"[a-z][a-z-]*", "a flag of sbatch")]
Address = Annotated[str, _matching(r"https?://[^/@\s]+/?", "such as http://127.0.0.1:8265")]


class Nodes(Section):
    """The `nodes` section: the number of worker nodes, and the resources of each."""

    count: Count = 1
    gpus: NonNegativeInt = 0
    vendor: Literal["nvidia", "amd"] = "nvidia"
    cpus: Count | None = None
    memory: Size | None = None
    shared_memory: Size = "16Gi"
    efa: NonNegativeInt = 0


class Storage(Section):
    """The `storage` section: the file system that all nodes share."""

    path: Folder
    claim: ObjectName | None = None
    storage_class: ObjectName | None = None
    size: Size = "1200Gi"


class Download(Section):
    """The `download` section: what to fetch into the shared storage before training."""

    models: tuple[Text, ...] = ()
    datasets: tuple[Text, ...] = ()
    files: dict[Annotated[Text, AfterValidator(_check_relative_path)], Text] = Field(default={})


class HeadNode(Section):
    """The `kubernetes.head` section: the resources of Ray's head pod."""

    cpus: Count = 4
    memory: Size = "32Gi"
    node_selector: dict[Text, Value] = Field(default={})


class Toleration(Section):
    """A Kubernetes toleration, which lets the pods run on tainted nodes."""

    key: Text | None = None
    operator: Literal["Exists", "Equal"] = "Equal"
    value: Value | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class KubernetesSection(Section):
    """The `kubernetes` section: settings for `kind: kubernetes` only."""

    context: Text | None = None
    namespace: ObjectName = "default"
    node_selector: dict[Text, Value] = Field(default={})
    tolerations: tuple[Toleration, ...] = ()
    head: HeadNode = HeadNode()
    role_arn: Annotated[str, _matching(r"arn:\S+", "an IAM role's ARN")] | None = None
    hub_secret: ObjectName = "hf-token"
    secrets: tuple[ObjectName, ...] = ()
    pull_secret: ObjectName | None = None
    monitor_labels: dict[Text, Value] = Field(default={})
    ray_version: Annotated[str, _matching(r"\d+\.\d+\.\d+", "such as 2.61.0")] = "2.61.0"


class SlurmSection(Section):
    """The `slurm` section: settings for `kind: slurm` only."""

    options: dict[Flag, Word] = Field(default={})
    runtime: Literal["pyxis", "apptainer"] = "pyxis"
    setup: Value = ""


class Cluster(Section):
    """A parsed cluster file."""

    format: Literal[1] = 1
    kind: Literal["kubernetes", "slurm", "ray"]
    name: Label = "burnish"
    image: Annotated[str, _matching(r"[^\s\0-][^\s\0]*", "an image's name")] | None = None
    address: Address = "http://127.0.0.1:8265"
    nodes: Nodes = Nodes()
    storage: Storage
    env: dict[Variable, Value] = Field(default={})
    download: Download = Download()
    grace: Annotated[Count, Field(le=65535)] = 600
    kubernetes: KubernetesSection = KubernetesSection()
    slurm: SlurmSection = SlurmSection()

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables of every node. The user's `env` overrides the defaults."""
        efa = {
            "FI_PROVIDER": "efa",
            "FI_EFA_FORK_SAFE": "1",
            "FI_EFA_USE_HUGE_PAGE": "0",  # A container has no huge pages unless it is granted them.
            "NCCL_SOCKET_IFNAME": "^lo,docker,veth",
        }
        defaults = {"HF_HOME": f"{self.storage.path}/huggingface", "RAY_USAGE_STATS_ENABLED": "0"}
        return defaults | (efa if self.nodes.efa else {}) | self.env


def load_cluster(path: Path) -> Cluster:
    """Read and validate a cluster file. Keys that its `kind` does not use are refused."""
    try:
        tree = parse_yaml(ConfigBudget().read_file(path), str(path))
    except OSError as error:
        raise UserError(f"Cannot read the cluster file {path}: {error.strerror}.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} should be a YAML mapping with a `kind`. See deploy/clusters.")
    try:
        cluster = Cluster.model_validate(tree)
    except ValidationError as error:
        problems = (f"{path}: {_explain_error(problem)}." for problem in error.errors())
        raise UserError("\n".join(problems)) from None
    for key in _UNUSED_KEYS[cluster.kind].split():
        section, _, name = key.rpartition(".")
        if name in (tree.get(section, {}) if section else tree):
            raise UserError(f"{path}: `{key}` would do nothing with `kind: {cluster.kind}`.")
    for key in ("image", "storage.claim", "nodes.cpus", "nodes.memory"):
        if cluster.kind == "kubernetes" and not attrgetter(key)(cluster):
            raise UserError(f"{path}: `kind: kubernetes` needs `{key}`.")
    return cluster


def refuse_secrets(cluster: Cluster, path: Path) -> None:
    """Refuse a secret in the values that are copied into manifests, job scripts and jobs."""
    values = {
        **{f"env.{name}": value for name, value in cluster.env.items()},
        **{f"slurm.options.{name}": value for name, value in cluster.slurm.options.items()},
        "download.files": list(cluster.download.files.values()),
        "download.datasets": list(cluster.download.datasets),
        "image": cluster.image,
        "slurm.setup": cluster.slurm.setup,
    }
    for key, redacted in redact_settings(values).items():
        if redacted != values[key]:
            hint = " A download can refer to it as ${NAME}." if key.startswith("download") else ""
            raise UserError(
                f"{path}: `{key}` holds a secret, which anyone who can list the cluster's jobs "
                f"could read. Remove it, and {SECRET_SOURCES[cluster.kind]}.{hint}"
            )


def _explain_error(problem: Any) -> str:
    """Describe a pydantic error without its value, which may be a misplaced secret."""
    key = ".".join(str(part) for part in problem["loc"] if part != "[key]")
    known = {"missing": "is missing", "extra_forbidden": "is not a key of a cluster file"}
    if key == "format":
        return "its `format` should be the number 1. A higher one is for a newer Burnish"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    message = "should be a section of keys" if problem["type"] == "model_type" else message
    return f"`{key}` {known.get(problem['type'], message)}"
