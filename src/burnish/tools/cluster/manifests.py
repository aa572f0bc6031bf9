"""Builds the Kubernetes manifests of a cluster.

They are built as Python data and not from text templates, so no user value is ever parsed as YAML.
"""

import base64
import hashlib
import json
from typing import Any

from burnish.errors import UserError
from burnish.tools.cluster.fetch import download_command
from burnish.tools.cluster.file import Cluster
from burnish.tools.cluster.job import CONFIG_FILE, METRICS_PORT, JobBundle
from burnish.tools.cluster.rayjobs import job_environment

Manifest = dict[str, Any]

LABEL = "burnish/cluster"
TOKEN_KEY = "auth_token"
DASHBOARD_PORT = 8265
_RAY_METRICS_PORT = 8080
_JOB_FOLDER = "/burnish-job"
_MAX_CONFIG_MAP_BYTES = 180_000
"""The size limit of a RayJob's files. `kubectl apply` keeps a base64 copy of them in an annotation,
which holds at most 256 KiB."""
_GPU_RESOURCES = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}


def token_secret_name(cluster: Cluster) -> str:
    """Return the name of the Secret that holds Ray's authentication token."""
    return f"{cluster.name}-token"


def build_manifests(cluster: Cluster, job: JobBundle | None = None) -> list[Manifest]:
    """Build every Kubernetes object that the cluster needs, except Secrets.

    With a `job`, a RayJob replaces the RayCluster. A RayJob starts its own Ray cluster, and removes
    that cluster when the job ends.
    """
    spec = _ray_cluster_spec(cluster)
    ray_cluster = _manifest(cluster, "ray.io/v1", "RayCluster", spec=spec)
    ray = _ray_job(cluster, job, spec) if job else [ray_cluster]
    supporting = [_service_account(cluster), _volume_claim(cluster), _download_job(cluster)]
    return [*filter(None, supporting), *ray, _metrics_service(cluster), _pod_monitor(cluster)]


def _manifest(cluster: Cluster, version: str, kind: str, name: str = "", **body: Any) -> Manifest:
    namespace, labels = cluster.kubernetes.namespace, {LABEL: cluster.name}
    metadata = {"name": name or cluster.name, "namespace": namespace, "labels": labels}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _service_account(cluster: Cluster) -> Manifest:
    account = _manifest(cluster, "v1", "ServiceAccount")
    if role := cluster.kubernetes.role_arn:
        account["metadata"]["annotations"] = {"eks.amazonaws.com/role-arn": role}
    return account


def _volume_claim(cluster: Cluster) -> Manifest | None:
    """Build the PersistentVolumeClaim, or None if no storage class is set.

    Without a storage class, the user must already have the claim.
    """
    storage = cluster.storage
    spec = {
        "accessModes": ["ReadWriteMany"],
        "storageClassName": storage.storage_class,
        "resources": {"requests": {"storage": storage.size}},
    }
    claim = _manifest(cluster, "v1", "PersistentVolumeClaim", storage.claim or "", spec=spec)
    return claim if storage.storage_class else None


def _download_job(cluster: Cluster) -> Manifest | None:
    """Build the Job that downloads models and data, or None if there is nothing to download."""
    if not (command := download_command(cluster)):
        return None
    command = list(map(_escape_dollars, command))
    resources = {"requests": {"cpu": "1", "memory": "4Gi"}}
    container = {"name": "download", "command": command, "resources": resources}
    pod = _pod_template(cluster, container, cluster.kubernetes.head.node_selector, in_ray=False)
    pod["spec"]["restartPolicy"] = "Never"
    # A Job is immutable, so its name includes a hash of its pod template.
    name = f"{cluster.name}-download-{hashlib.sha256(repr(pod).encode()).hexdigest()[:8]}"
    return _manifest(cluster, "batch/v1", "Job", name, spec={"backoffLimit": 4, "template": pod})


def _ray_cluster_spec(cluster: Cluster) -> Manifest:
    """Build the spec of a RayCluster: one head and a fixed number of workers."""
    nodes, settings = cluster.nodes, cluster.kubernetes
    devices = {_GPU_RESOURCES[nodes.vendor]: nodes.gpus, "vpc.amazonaws.com/efa": nodes.efa}
    ports = {"gcs-server": 6379, "dashboard": DASHBOARD_PORT, "training": METRICS_PORT}

    def container(name: str, amounts: dict[str, Any], extra_ports: dict[str, int]) -> Manifest:
        requests = {kind: amount for kind, amount in amounts.items() if amount}
        named = (extra_ports | {"metrics": _RAY_METRICS_PORT}).items()
        return {
            "name": name,
            "ports": [{"name": name, "containerPort": port} for name, port in named],
            "resources": {"requests": requests, "limits": requests},
        }

    head = container("ray-head", {"cpu": settings.head.cpus, "memory": settings.head.memory}, ports)
    worker = container("ray-worker", {"cpu": nodes.cpus, "memory": nodes.memory} | devices, {})
    if nodes.efa:  # RDMA needs permission to pin memory.
        worker["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    metrics_params = {"metrics-export-port": str(_RAY_METRICS_PORT)}
    return {
        "rayVersion": settings.ray_version,
        "authOptions": {"mode": "token", "secretName": token_secret_name(cluster)},
        "headGroupSpec": {
            # The head runs the training loop and holds no model, so it offers Ray no resources.
            "rayStartParams": {"num-cpus": "0", "num-gpus": "0", **metrics_params},
            "template": _pod_template(cluster, head, settings.head.node_selector),
        },
        "workerGroupSpecs": [
            {
                "groupName": "workers",
                **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), nodes.count),
                "rayStartParams": {"num-gpus": str(nodes.gpus), **metrics_params},
                "template": _pod_template(cluster, worker, settings.node_selector),
            }
        ],
    }


def _pod_template(
    cluster: Cluster, container: Manifest, selector: dict[str, str], in_ray: bool = True
) -> Manifest:
    """Wrap a container in a pod template that has the image, environment and shared storage.

    With `in_ray`, the pod also gets Ray's token, shared memory and the cluster's label.
    """
    settings, storage, plain_env = cluster.kubernetes, cluster.storage, cluster.environment
    secrets = {"HF_TOKEN": {"name": settings.hub_secret, "key": "token", "optional": True}}
    claim = {"persistentVolumeClaim": {"claimName": storage.claim}}
    volumes: dict[str, tuple[str, Manifest]] = {"storage": (storage.path, claim)}
    if in_ray:
        plain_env = plain_env | {"RAY_AUTH_MODE": "token"}
        secrets["RAY_AUTH_TOKEN"] = {"name": token_secret_name(cluster), "key": TOKEN_KEY}
        memory = {"medium": "Memory", "sizeLimit": cluster.nodes.shared_memory}
        volumes["shm"] = ("/dev/shm", {"emptyDir": memory})
    env: list[Manifest] = [{"name": k, "value": _escape_dollars(x)} for k, x in plain_env.items()]
    for name, reference in secrets.items():
        if name not in plain_env:
            env.append({"name": name, "valueFrom": {"secretKeyRef": reference}})
    mounts = [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()]
    if settings.secrets:
        container = container | {"envFrom": [{"secretRef": {"name": x}} for x in settings.secrets]}
    spec = {
        "serviceAccountName": cluster.name,
        "nodeSelector": selector,
        "tolerations": [x.model_dump(exclude_none=True) for x in settings.tolerations],
        "imagePullSecrets": [{"name": settings.pull_secret}] if settings.pull_secret else None,
        "containers": [{**container, "image": cluster.image, "env": env, "volumeMounts": mounts}],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }
    return {
        "metadata": {"labels": {LABEL: cluster.name}} if in_ray else {},
        "spec": {key: value for key, value in spec.items() if value},
    }


def _ray_job(cluster: Cluster, job: JobBundle, ray: Manifest) -> list[Manifest]:
    """Build a RayJob on the cluster spec `ray`, with a ConfigMap as the pods' working directory."""
    if sum(map(len, job.files.values())) > _MAX_CONFIG_MAP_BYTES:
        raise UserError(
            "The job's files do not fit in a ConfigMap. Copy its data into "
            f"{cluster.storage.path}, or use `burnish cluster submit`."
        )
    name, paths = f"{cluster.name}-job", {f"file-{n}": path for n, path in enumerate(job.files)}
    contents = {key: base64.b64encode(job.files[path]).decode() for key, path in paths.items()}
    items = [{"key": key, "path": path} for key, path in paths.items()]
    for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        pod["volumes"].append({"name": "job", "configMap": {"name": name, "items": items}})
        pod["containers"][0]["volumeMounts"].append({"name": "job", "mountPath": _JOB_FOLDER})
        pod["containers"][0]["workingDir"] = _JOB_FOLDER
    spec = {
        "entrypoint": f"cd {_JOB_FOLDER} && exec burnish train {CONFIG_FILE}",
        "runtimeEnvYAML": json.dumps({"env_vars": job_environment(cluster)}),
        "submissionMode": "HTTPMode",  # The other modes pass the entrypoint through a second shell.
        "backoffLimit": 3,  # Each retry resumes from the last checkpoint.
        "shutdownAfterJobFinishes": True,
        "ttlSecondsAfterFinished": 60,
        "rayClusterSpec": ray,
    }
    return [
        _manifest(cluster, "v1", "ConfigMap", name, binaryData=contents),
        _manifest(cluster, "ray.io/v1", "RayJob", name, spec=spec),
    ]


def _metrics_service(cluster: Cluster) -> Manifest:
    """Build a Service that gives metrics a fixed address, for collectors without PodMonitors."""
    spec = {
        "selector": {LABEL: cluster.name, "ray.io/node-type": "head"},
        "ports": [{"name": "training", "port": METRICS_PORT}],
    }
    return _manifest(cluster, "v1", "Service", f"{cluster.name}-metrics", spec=spec)


def _pod_monitor(cluster: Cluster) -> Manifest:
    """Build the PodMonitor that has Prometheus scrape Burnish's and Ray's metrics."""
    token = {"credentials": {"name": token_secret_name(cluster), "key": TOKEN_KEY}}
    spec = {
        "selector": {"matchLabels": {LABEL: cluster.name}},
        "podMetricsEndpoints": [{"port": "training"}, {"port": "metrics", "authorization": token}],
    }
    monitor = _manifest(cluster, "monitoring.coreos.com/v1", "PodMonitor", spec=spec)
    monitor["metadata"]["labels"] |= cluster.kubernetes.monitor_labels
    return monitor


def _escape_dollars(text: str) -> str:
    """Escape `$`, because Kubernetes expands `$(NAME)` in commands and environment values."""
    return text.replace("$", "$$")
