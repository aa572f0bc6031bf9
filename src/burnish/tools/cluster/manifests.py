"""A cluster as Kubernetes objects. They are built as data, so no value is ever read as YAML."""

import base64
import hashlib
from typing import Any

from burnish.errors import UserError
from burnish.tools.cluster import fetch
from burnish.tools.cluster.file import Cluster
from burnish.tools.cluster.job import CONFIG_FILE, METRICS_PORT, JobBundle

Object = dict[str, Any]

LABEL = "burnish/cluster"
TOKEN_KEY = "auth_token"
DASHBOARD_PORT = 8265
_RAY_METRICS_PORT = 8080
_JOB_FOLDER = "/burnish-job"
_MOST_CONFIG_MAP_BYTES = 180_000
"""`kubectl apply` keeps a copy, in base64, in an annotation of at most 256 KiB."""
_GPU = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu"}


def token_secret(cluster: Cluster) -> str:
    return f"{cluster.name}-token"


def objects(cluster: Cluster, job: JobBundle | None = None) -> list[Object]:
    """With a `job`, a RayJob takes the RayCluster's place. It has a cluster while it runs."""
    ray = (
        _ray_job(cluster, job)
        if job
        else [_object(cluster, "ray.io/v1", "RayCluster", spec=_ray(cluster))]
    )
    around = [_account(cluster), _claim(cluster), _download(cluster)]
    return [*filter(None, around), *ray, _metrics_service(cluster), _pod_monitor(cluster)]


def _object(cluster: Cluster, version: str, kind: str, name: str = "", **body: Any) -> Object:
    metadata = {
        "name": name or cluster.name,
        "namespace": cluster.kubernetes.namespace,
        "labels": {LABEL: cluster.name},
    }
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **body}


def _account(cluster: Cluster) -> Object:
    account = _object(cluster, "v1", "ServiceAccount")
    if role := cluster.kubernetes.role_arn:
        account["metadata"]["annotations"] = {"eks.amazonaws.com/role-arn": role}
    return account


def _claim(cluster: Cluster) -> Object | None:
    """Only if there is a class to make it from. Otherwise the claim is the user's own."""
    storage = cluster.storage
    spec = {
        "accessModes": ["ReadWriteMany"],
        "storageClassName": storage.storage_class,
        "resources": {"requests": {"storage": storage.size}},
    }
    made = _object(cluster, "v1", "PersistentVolumeClaim", storage.claim or "", spec=spec)
    return made if storage.storage_class else None


def _download(cluster: Cluster) -> Object | None:
    if not (command := fetch.command(cluster)):
        return None
    resources = {"requests": {"cpu": "1", "memory": "4Gi"}}
    own = {"name": "download", "command": list(map(_literal, command)), "resources": resources}
    pod = _pod(cluster, own, cluster.kubernetes.head.node_selector, in_ray=False)
    pod["spec"]["restartPolicy"] = "Never"
    # A Job cannot be changed, so each version has a name of its own.
    name = f"{cluster.name}-download-{hashlib.sha256(repr(pod).encode()).hexdigest()[:8]}"
    return _object(cluster, "batch/v1", "Job", name, spec={"backoffLimit": 4, "template": pod})


def _ray(cluster: Cluster) -> Object:
    nodes, settings = cluster.nodes, cluster.kubernetes
    devices = {_GPU[nodes.vendor]: nodes.gpus, "vpc.amazonaws.com/efa": nodes.efa}
    ports = {"gcs-server": 6379, "dashboard": DASHBOARD_PORT, "training": METRICS_PORT}

    def container(name: str, amounts: dict[str, Any], more: dict[str, int]) -> Object:
        asked = {kind: amount for kind, amount in amounts.items() if amount}
        named = (more | {"metrics": _RAY_METRICS_PORT}).items()
        return {
            "name": name,
            "ports": [{"name": name, "containerPort": port} for name, port in named],
            "resources": {"requests": asked, "limits": asked},
        }

    head = container("ray-head", {"cpu": settings.head.cpus, "memory": settings.head.memory}, ports)
    worker = container("ray-worker", {"cpu": nodes.cpus, "memory": nodes.memory} | devices, {})
    if nodes.efa:  # RDMA pins memory
        worker["securityContext"] = {"capabilities": {"add": ["IPC_LOCK"]}}
    exporting = {"metrics-export-port": str(_RAY_METRICS_PORT)}
    return {
        "rayVersion": settings.ray_version,
        "authOptions": {"mode": "token", "secretName": token_secret(cluster)},
        "headGroupSpec": {
            # The head has the loop and no model.
            "rayStartParams": {"num-cpus": "0", "num-gpus": "0", **exporting},
            "template": _pod(cluster, head, settings.head.node_selector),
        },
        "workerGroupSpecs": [
            {
                "groupName": "workers",
                **dict.fromkeys(("replicas", "minReplicas", "maxReplicas"), nodes.count),
                "rayStartParams": {"num-gpus": str(nodes.gpus), **exporting},
                "template": _pod(cluster, worker, settings.node_selector),
            }
        ],
    }


def _pod(cluster: Cluster, own: Object, selector: dict[str, str], in_ray: bool = True) -> Object:
    settings, plain = cluster.kubernetes, cluster.environment
    secrets: dict[str, Object] = {
        "HF_TOKEN": {"name": settings.hub_secret, "key": "token", "optional": True}
    }
    volumes: dict[str, tuple[str, Object]] = {
        "storage": (
            cluster.storage.path,
            {"persistentVolumeClaim": {"claimName": cluster.storage.claim}},
        )
    }
    if in_ray:
        plain = plain | {"RAY_AUTH_MODE": "token"}
        secrets["RAY_AUTH_TOKEN"] = {"name": token_secret(cluster), "key": TOKEN_KEY}
        memory = {"medium": "Memory", "sizeLimit": cluster.nodes.shared_memory}
        volumes["shm"] = ("/dev/shm", {"emptyDir": memory})
    env: list[Object] = [{"name": name, "value": _literal(x)} for name, x in plain.items()]
    env += [
        {"name": n, "valueFrom": {"secretKeyRef": x}} for n, x in secrets.items() if n not in plain
    ]
    mounts = [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()]
    if settings.secrets:
        own = own | {"envFrom": [{"secretRef": {"name": name}} for name in settings.secrets]}
    spec = {
        "serviceAccountName": cluster.name,
        "nodeSelector": selector,
        "tolerations": [x.model_dump(exclude_none=True) for x in settings.tolerations],
        "imagePullSecrets": [{"name": settings.pull_secret}] if settings.pull_secret else None,
        "containers": [{**own, "image": cluster.image, "env": env, "volumeMounts": mounts}],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }
    return {
        "metadata": {"labels": {LABEL: cluster.name}} if in_ray else {},
        "spec": {key: value for key, value in spec.items() if value},
    }


def _ray_job(cluster: Cluster, job: JobBundle) -> list[Object]:
    """The job's files are in a ConfigMap, which is each pod's working directory."""
    if sum(map(len, job.files.values())) > _MOST_CONFIG_MAP_BYTES:
        raise UserError(
            "The job's files do not fit in a ConfigMap. Copy its data into "
            f"{cluster.storage.path}, or use `burnish cluster submit`."
        )
    name, paths = f"{cluster.name}-job", {f"file-{n}": path for n, path in enumerate(job.files)}
    contents = {key: base64.b64encode(job.files[path]).decode() for key, path in paths.items()}
    ray, items = _ray(cluster), [{"key": key, "path": path} for key, path in paths.items()]
    for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        pod["volumes"].append({"name": "job", "configMap": {"name": name, "items": items}})
        pod["containers"][0]["volumeMounts"].append({"name": "job", "mountPath": _JOB_FOLDER})
        pod["containers"][0]["workingDir"] = _JOB_FOLDER
    spec = {
        "entrypoint": f"cd {_JOB_FOLDER} && exec burnish train {CONFIG_FILE}",
        "submissionMode": "HTTPMode",  # the other modes pass it through a second shell
        "backoffLimit": 3,  # each try resumes
        "shutdownAfterJobFinishes": True,
        "ttlSecondsAfterFinished": 60,
        "rayClusterSpec": ray,
    }
    return [
        _object(cluster, "v1", "ConfigMap", name, binaryData=contents),
        _object(cluster, "ray.io/v1", "RayJob", name, spec=spec),
    ]


def _metrics_service(cluster: Cluster) -> Object:
    """A fixed name, for collectors that do not read PodMonitors."""
    spec = {
        "selector": {LABEL: cluster.name, "ray.io/node-type": "head"},
        "ports": [{"name": "training", "port": METRICS_PORT}],
    }
    return _object(cluster, "v1", "Service", f"{cluster.name}-metrics", spec=spec)


def _pod_monitor(cluster: Cluster) -> Object:
    token = {"credentials": {"name": token_secret(cluster), "key": TOKEN_KEY}}
    spec = {
        "selector": {"matchLabels": {LABEL: cluster.name}},
        "podMetricsEndpoints": [{"port": "training"}, {"port": "metrics", "authorization": token}],
    }
    monitor = _object(cluster, "monitoring.coreos.com/v1", "PodMonitor", spec=spec)
    monitor["metadata"]["labels"] |= cluster.kubernetes.monitor_labels
    return monitor


def _literal(text: str) -> str:
    """Kubernetes would fill in `$(NAME)`."""
    return text.replace("$", "$$")
