"""Runs a Ray cluster on Kubernetes, through kubectl and the KubeRay operator."""

import base64
import json
import logging
import re
import secrets
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from burnish.config.syntax import format_yaml
from burnish.errors import BurnishError, UserError
from burnish.tools.cluster import manifests
from burnish.tools.cluster.file import Cluster
from burnish.tools.cluster.job import JobBundle
from burnish.tools.cluster.manifests import DASHBOARD_PORT, LABEL, TOKEN_KEY, Manifest
from burnish.tools.cluster.programs import run_program
from burnish.tools.cluster.rayjobs import JobApi, RayCluster

log = logging.getLogger(__name__)

_HELM_INSTALL_COMMAND = (
    "helm install kuberay-operator kuberay-operator --version 1.6.2 "
    "--repo https://ray-project.github.io/kuberay-helm --namespace kuberay --create-namespace"
)
_RAY_CLUSTERS, _RAY_JOBS, _JOBS = "rayclusters.ray.io", "rayjobs.ray.io", "jobs.batch"
_POD_MONITORS = "podmonitors.monitoring.coreos.com"
_MAX_WAIT_SECONDS = 3600
"""How long `submit` waits for a node to start, pull its image and finish the download."""


class KubeRayCluster(RayCluster):
    """The backend for `kind: kubernetes`. It reaches Ray's job API by `kubectl port-forward`."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._kubectl = _Kubectl(cluster)
        self._token_name = manifests.token_secret_name(cluster)

    def render(self, job: JobBundle | None) -> str:
        """Return the manifests as a stream of YAML documents."""
        # A round trip through JSON copies shared objects, which YAML would write as aliases.
        plain = json.loads(json.dumps(manifests.build_manifests(self.cluster, job)))
        return "---\n".join(map(format_yaml, plain))

    def up(self) -> Iterator[str]:
        """Create Ray's token if it is missing, and apply the manifests. Does not wait for pods."""
        cluster, kubectl = self.cluster, self._kubectl
        if not kubectl.has_resource(_RAY_CLUSTERS):
            remedy = f"To install it:\n  {_HELM_INSTALL_COMMAND}"
            raise UserError(f"The KubeRay operator is not installed. {remedy}")
        left_out, claim = [], cluster.storage.claim or ""
        if kubectl.get("persistentvolumeclaim", claim):
            left_out.append("PersistentVolumeClaim")
        elif not cluster.storage.storage_class:
            raise UserError(
                f"The namespace {cluster.kubernetes.namespace} has no volume claim `{claim}`. "
                "Name yours in `storage.claim`, or give a `storage.storage_class` to make it."
            )
        if not kubectl.has_resource(_POD_MONITORS):
            log.warning("There is no Prometheus operator, so the PodMonitor is left out.")
            left_out.append("PodMonitor")
        objects = manifests.build_manifests(cluster)
        objects = [x for x in objects if x["kind"] not in left_out and self._may_apply(x)]
        for job in self._download_jobs("Failed"):  # Deleting a failed Job lets it run again.
            kubectl.call("delete", _JOBS, job)
        existing = self._get_ray_cluster()
        if not kubectl.get("secret", self._token_name):
            secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": self._token_name}}
            token = {"stringData": {TOKEN_KEY: secrets.token_hex(32)}}
            yield kubectl.call("create", "--filename=-", stdin=json.dumps(secret | token))
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        yield kubectl.call("apply", "--validate=strict", "--filename=-", stdin=listed)
        if existing and existing["spec"] != self._get_ray_cluster()["spec"]:
            log.warning("Running pods keep their old settings until you run `down` and then `up`.")

    def submit(self, job: JobBundle) -> str:
        """Wait for Ray's head and for the download to be ready, and then submit the job."""
        deadline, last_logged = time.monotonic() + _MAX_WAIT_SECONDS, None
        while (awaited := self._waiting_for()) is not None:
            if time.monotonic() > deadline:
                raise BurnishError(f"Gave up waiting for {awaited}. See `burnish cluster status`.")
            if awaited != last_logged:
                log.info("Waiting for %s.", last_logged := awaited)
            time.sleep(5)
        return super().submit(job)

    def down(self) -> Iterator[str]:
        """Stop the jobs, and delete the cluster's objects except the volume claim and Secrets."""
        if not self._kubectl.has_resource(_RAY_CLUSTERS):
            yield "There is no Ray cluster."
            return
        yield from self._stop_ray_jobs()
        if _head_is_ready(self._get_ray_cluster()):
            try:
                yield from self._stop_all()
            except BurnishError as error:
                log.warning("Any running job ends without saving. %s", error)
        kinds = [_RAY_JOBS, _RAY_CLUSTERS, _JOBS, "services", "configmaps", "serviceaccounts"]
        kinds += [_POD_MONITORS] if self._kubectl.has_resource(_POD_MONITORS) else []
        yield self._kubectl.call("delete", ",".join(kinds), self._kubectl.selector)

    def status(self) -> Iterator[str]:
        name, ray = self.cluster.name, self._get_ray_cluster()
        if not ray:
            yield from self._describe_ray_jobs() or [f"{name} is not up."]
            return
        state = ray.get("status", {})
        ready = state.get("readyWorkerReplicas", 0)
        wanted = ray["spec"]["workerGroupSpecs"][0]["replicas"]
        phase = state.get("state", "starting") if state else "waiting for the KubeRay operator"
        reason = state.get("reason", "")
        yield f"{name}: {phase}, with {ready} of {wanted} workers ready. {reason}".strip()
        for item in self._kubectl.list_owned(f"{_JOBS},pods"):
            yield f"{item['metadata']['name']}  {_describe_status(item['status'])}"
        if _head_is_ready(ray):
            yield from super().status()

    def dashboard(self, port: int) -> Iterator[str]:
        command = " ".join(self._kubectl.command("get", "secret", self._token_name))
        with self._port_forward(str(port)) as (address, forwarder):
            yield address
            output = f"-o jsonpath={{.data.{TOKEN_KEY}}}"
            log.info("To print the dashboard's token: %s %s | base64 -d", command, output)
            forwarder.wait()

    def _get_ray_cluster(self) -> Any:
        """Return the RayCluster object, or None if there is none."""
        installed = self._kubectl.has_resource(_RAY_CLUSTERS)
        return self._kubectl.get(_RAY_CLUSTERS, self.cluster.name) if installed else None

    def _may_apply(self, item: Manifest) -> bool:
        """Return whether a manifest can be applied without taking over one of the user's objects.

        Applying it over the user's object would add Burnish's label, and `down` would then delete
        that object. This returns False for the user's service account, which is used as it is. Any
        other name collision raises `UserError`.
        """
        kind, name = item["kind"], item["metadata"]["name"]
        found = self._kubectl.get(kind.lower(), name)
        if not found or LABEL in found["metadata"].get("labels", {}):
            return True
        if kind != "ServiceAccount":
            raise UserError(f"There is another {kind} called {name}. Change the cluster's `name`.")
        log.info("The service account %s is yours, and is used as it is.", name)
        return False

    def _waiting_for(self) -> str | None:
        """Return what is not ready yet (Ray's head or the download), or None if a job can start."""
        if not (ray := self._get_ray_cluster()):
            raise UserError("The cluster is not up. Start it with `burnish cluster up`.")
        if failed := self._download_jobs("Failed"):
            command = " ".join(self._kubectl.command("logs", f"job/{failed[0]}"))
            raise BurnishError(f"The download failed: see `{command}`. `up` tries it again.")
        if not _head_is_ready(ray):
            return "Ray's head"
        return "the download" if self._download_jobs("Running") else None

    def _download_jobs(self, state: str) -> list[str]:
        """List the names of the download Jobs that are in this state."""
        jobs = self._kubectl.list_owned(_JOBS)
        return [job["metadata"]["name"] for job in jobs if _describe_status(job["status"]) == state]

    def _list_ray_jobs(self) -> list[Manifest]:
        return self._kubectl.list_owned(_RAY_JOBS) if self._kubectl.has_resource(_RAY_JOBS) else []

    def _stop_ray_jobs(self) -> Iterator[str]:
        """Stop each running RayJob, and wait while it saves a checkpoint.

        Each RayJob has a Ray cluster of its own, so the request goes to that cluster's head.
        """
        for state in (job.get("status", {}) for job in self._list_ray_jobs()):
            if state.get("jobStatus") != "RUNNING":
                continue
            try:
                with self._api(service=state["dashboardURL"].partition(".")[0]) as api:
                    yield api.stop(state["jobId"])
            except BurnishError as error:  # The other jobs can still save.
                log.warning("The job %s ends without saving. %s", state["jobId"], error)

    def _describe_ray_jobs(self) -> list[str]:
        return [
            f"rayjob/{job['metadata']['name']}  {job.get('status', {}).get('jobStatus', 'PENDING')}"
            for job in self._list_ray_jobs()
        ]

    @contextmanager
    def _api(self, service: str = "") -> Iterator[JobApi]:
        with self._port_forward(service=service) as (address, _):
            secret = self._kubectl.get("secret", self._token_name)
            token = base64.b64decode(secret["data"][TOKEN_KEY]).decode().strip() if secret else None
            with JobApi(address, token) as api:
                yield api

    @contextmanager
    def _port_forward(
        self, port: str = "", service: str = ""
    ) -> Iterator[tuple[str, subprocess.Popen[str]]]:
        """Forward `port`, or any free one, to Ray's dashboard. Yields its URL and the process.

        `service` is the head Service of a RayJob's own cluster. By default, the RayCluster's head
        is used.
        """
        if not service and not _head_is_ready(self._get_ray_cluster()):
            raise UserError("Ray's head is not ready. See `burnish cluster up` and `status`.")
        service = "service/" + (service or f"{self.cluster.name}-head-svc")
        ports = f"{port}:{DASHBOARD_PORT}"
        command = self._kubectl.command("port-forward", "--address=127.0.0.1", service, ports)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forwarder:
            try:
                assert forwarder.stdout
                if not (found := re.search(r"127\.0\.0\.1:\d+", forwarder.stdout.readline())):
                    raise BurnishError("`kubectl port-forward` could not reach the cluster's head.")
                # kubectl prints a line per connection, and would block if the pipe filled up.
                threading.Thread(target=forwarder.stdout.read, daemon=True).start()
                yield f"http://{found[0]}", forwarder
            finally:
                forwarder.terminate()


class _Kubectl:
    """Runs kubectl in the context and namespace that the cluster file names."""

    def __init__(self, cluster: Cluster) -> None:
        self._settings = cluster.kubernetes
        self.selector = f"--selector={LABEL}={cluster.name}"
        """The flag that selects the objects that Burnish created for this cluster."""

    def has_resource(self, resource: str) -> bool:
        """Return whether the API server knows a resource type, such as `rayclusters.ray.io`."""
        group = f"--api-group={resource.partition('.')[2]}"
        return resource in self.call("api-resources", group, "--output=name").split()

    def get(self, kind: str, name: str) -> Any:
        """Return an object as a dict, or None if it does not exist."""
        found = self.call("get", kind, name, "--ignore-not-found", "--output=json")
        return json.loads(found or "null")

    def list_owned(self, kinds: str) -> list[Manifest]:
        """List the objects of these comma-separated kinds that Burnish created for this cluster."""
        return json.loads(self.call("get", kinds, self.selector, "--output=json"))["items"]

    def call(self, *arguments: str, stdin: str = "") -> str:
        return run_program(*self.command(*arguments), stdin=stdin).strip()

    def command(self, *arguments: str) -> list[str]:
        context = [f"--context={self._settings.context}"] if self._settings.context else []
        return ["kubectl", *context, f"--namespace={self._settings.namespace}", *arguments]


def _head_is_ready(ray: Any) -> bool:
    state = ray.get("status", {}) if ray else {}
    true_conditions = [x["type"] for x in state.get("conditions", ()) if x["status"] == "True"]
    return "HeadPodReady" in true_conditions or state.get("state") == "ready"


def _describe_status(state: Manifest) -> str:
    """Describe the status of a pod or a Job, with the reason if a pod is waiting."""
    conditions = state.get("conditions", ())
    if "phase" not in state:
        return next((x["type"] for x in reversed(conditions) if x["status"] == "True"), "Running")
    containers = state.get("containerStatuses", ())
    waits = [x["state"].get("waiting", {}).get("reason") for x in containers]
    waits += [x.get("message") for x in conditions if x.get("reason") == "Unschedulable"]
    return "  ".join([state["phase"], *filter(None, waits)])
