"""A Ray cluster on Kubernetes, through kubectl and the KubeRay operator."""

import base64
import json
import logging
import re
import secrets
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from burnish.config.syntax import format_yaml
from burnish.errors import BurnishError, UserError
from burnish.tools.cluster import manifests
from burnish.tools.cluster.job import JobBundle
from burnish.tools.cluster.kubectl import Kubectl
from burnish.tools.cluster.manifests import DASHBOARD_PORT, LABEL, TOKEN_KEY, Object, token_secret
from burnish.tools.cluster.rayjobs import JobApi, RayCluster

log = logging.getLogger(__name__)

_HELM = (
    "helm install kuberay-operator kuberay-operator --version 1.6.2 "
    "--repo https://ray-project.github.io/kuberay-helm --namespace kuberay --create-namespace"
)
_REMOVED = ("rayjobs.ray.io", "rayclusters.ray.io", "jobs.batch", "services", "configmaps")
_PATIENCE = 3600
"""Seconds for a node to come, its image, and the download."""
_MONITORS = "podmonitors.monitoring.coreos.com"


class KubeRayCluster(RayCluster):
    @property
    def _kubectl(self) -> Kubectl:
        return Kubectl(self.cluster)

    def render(self, job: JobBundle | None) -> str:
        # Through JSON, so that a value that stands twice is not written as a YAML alias.
        plain = json.loads(json.dumps(manifests.objects(self.cluster, job)))
        return "---\n".join(map(format_yaml, plain))

    def up(self) -> Iterator[str]:
        cluster, objects = self.cluster, manifests.objects(self.cluster)
        if not self._kubectl.serves("rayclusters.ray.io"):
            raise UserError(f"The KubeRay operator is not installed. Install it with:\n  {_HELM}")
        claim = cluster.storage.claim or ""
        if self._kubectl.get("persistentvolumeclaim", claim):
            objects = [x for x in objects if x["kind"] != "PersistentVolumeClaim"]
        elif not cluster.storage.storage_class:
            raise UserError(
                f"The namespace {cluster.kubernetes.namespace} has no volume claim `{claim}`. "
                "Name yours in `storage.claim`, or give a `storage.storage_class` to make it."
            )
        if not self._kubectl.serves(_MONITORS):
            log.warning("There is no Prometheus operator, so the PodMonitor is left out.")
            objects = [x for x in objects if x["kind"] != "PodMonitor"]
        objects = [x for x in objects if self._may_apply(x)]
        for job in self._downloads("Failed"):  # so that it is tried again
            self._kubectl.call("delete", "jobs.batch", job)
        ours = self._ray()
        if not self._kubectl.get("secret", token_secret(cluster)):
            secret = {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": token_secret(cluster)},
            }
            token = {"stringData": {TOKEN_KEY: secrets.token_hex(32)}}
            yield self._kubectl.call(
                "create", "--filename=-", given=json.dumps(secret | token)
            ).strip()
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        yield self._kubectl.call("apply", "--validate=strict", "--filename=-", given=listed).strip()
        if ours and ours["spec"] != self._ray()["spec"]:
            log.warning("Pods that are running keep their settings, until `down` and `up`.")

    def submit(self, job: JobBundle) -> str:
        """This first waits for what `up` has started."""
        deadline, told = time.monotonic() + _PATIENCE, None
        while (awaited := self._awaited()) is not None:
            if time.monotonic() > deadline:
                raise BurnishError(f"Gave up waiting for {awaited}. See `burnish cluster status`.")
            if awaited != told:
                log.info("Waiting for %s.", told := awaited)
            time.sleep(5)
        return super().submit(job)

    def down(self) -> Iterator[str]:
        """The volume claim and the Secrets stay."""
        if not self._kubectl.serves("rayclusters.ray.io"):
            yield "There is no Ray cluster."
            return
        if self._head_is_ready(self._ray()):
            try:
                yield from self._stop_all()
            except BurnishError as error:
                log.warning("Any running job ends without saving. %s", error)
        if self._ray_jobs():
            log.warning("A RayJob ends without saving. It resumes from its last checkpoint.")
        kinds = [*_REMOVED, "serviceaccounts", *[_MONITORS] * self._kubectl.serves(_MONITORS)]
        yield self._kubectl.call("delete", ",".join(kinds), self._kubectl.selector).strip()

    def status(self) -> Iterator[str]:
        name, ray = self.cluster.name, self._ray()
        if not ray:
            yield from self._ray_jobs() or [f"{name} is not up."]
            return
        state = ray.get("status", {})
        ready = state.get("readyWorkerReplicas", 0)
        wanted = ray["spec"]["workerGroupSpecs"][0]["replicas"]
        word = state.get("state", "starting") if state else "waiting for the KubeRay operator"
        reason = state.get("reason", "")
        yield f"{name}: {word}, with {ready} of {wanted} workers ready. {reason}".strip()
        for item in self._kubectl.ours("jobs.batch,pods"):
            yield f"{item['metadata']['name']}  {_describe(item['status'])}"
        if self._head_is_ready(ray):
            yield from super().status()

    def dashboard(self, port: int) -> Iterator[str]:
        with self._forwarding(str(port)) as (address, forwarder):
            command = " ".join(self._kubectl.command("get", "secret", token_secret(self.cluster)))
            yield address
            log.info("Its token: %s -o jsonpath={.data.%s} | base64 -d", command, TOKEN_KEY)
            forwarder.wait()

    def _ray(self) -> Any:
        """The RayCluster, if there is one."""
        kind = "rayclusters.ray.io"
        return self._kubectl.get(kind, self.cluster.name) if self._kubectl.serves(kind) else None

    def _may_apply(self, item: Object) -> bool:
        """What Burnish did not make, it must not label: `down` would delete it."""
        kind, name = item["kind"], item["metadata"]["name"]
        found = self._kubectl.get(kind.lower(), name)
        if not found or LABEL in found["metadata"].get("labels", {}):
            return True
        if kind != "ServiceAccount":
            raise UserError(f"There is another {kind} called {name}. Change the cluster's `name`.")
        log.info("The service account %s is yours, and is used as it is.", name)
        return False

    def _awaited(self) -> str | None:
        if not (ray := self._ray()):
            raise UserError("The cluster is not up. Start it with `burnish cluster up`.")
        if failed := self._downloads("Failed"):
            command = " ".join(self._kubectl.command("logs", f"job/{failed[0]}"))
            raise BurnishError(f"The download failed: see `{command}`. `up` tries it again.")
        if not self._head_is_ready(ray):
            return "Ray's head"
        return "the download" if self._downloads("Running") else None

    def _downloads(self, state: str) -> list[str]:
        return [
            x["metadata"]["name"]
            for x in self._kubectl.ours("jobs.batch")
            if _describe(x["status"]) == state
        ]

    def _ray_jobs(self) -> list[str]:
        jobs = (
            self._kubectl.ours("rayjobs.ray.io") if self._kubectl.serves("rayjobs.ray.io") else []
        )
        return [
            f"rayjob/{job['metadata']['name']}  {job.get('status', {}).get('jobStatus', 'PENDING')}"
            for job in jobs
        ]

    @property
    def _env(self) -> Mapping[str, str]:
        return {}  # the pods have it

    @contextmanager
    def _api(self) -> Iterator[JobApi]:
        with self._forwarding("") as (address, _):
            secret = self._kubectl.get("secret", token_secret(self.cluster))
            token = base64.b64decode(secret["data"][TOKEN_KEY]).decode().strip() if secret else None
            with JobApi(address, token) as api:
                yield api

    @contextmanager
    def _forwarding(self, port: str) -> Iterator[tuple[str, subprocess.Popen[str]]]:
        """From a port on the loopback, or else any free one, to Ray's dashboard."""
        if not self._head_is_ready(self._ray()):
            raise UserError(
                "The cluster's head is not ready. See `burnish cluster up` and `status`."
            )
        service, ports = f"service/{self.cluster.name}-head-svc", f"{port}:{DASHBOARD_PORT}"
        command = self._kubectl.command("port-forward", "--address=127.0.0.1", service, ports)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as forwarder:
            try:
                assert forwarder.stdout
                if not (found := re.search(r"127\.0\.0\.1:\d+", forwarder.stdout.readline())):
                    raise BurnishError("`kubectl port-forward` could not reach the cluster's head.")
                # It writes a line for each connection, and would stop once the pipe was full.
                threading.Thread(target=forwarder.stdout.read, daemon=True).start()
                yield f"http://{found[0]}", forwarder
            finally:
                forwarder.terminate()

    @staticmethod
    def _head_is_ready(ray: Any) -> bool:
        state = ray.get("status", {}) if ray else {}
        met = [x["type"] for x in state.get("conditions", ()) if x["status"] == "True"]
        return "HeadPodReady" in met or state.get("state") == "ready"


def _describe(state: Object) -> str:
    """A pod or a Job, with why it waits if it does."""
    conditions = state.get("conditions", ())
    if "phase" not in state:
        return next((x["type"] for x in reversed(conditions) if x["status"] == "True"), "Running")
    waits = [
        x["state"].get("waiting", {}).get("reason") for x in state.get("containerStatuses", ())
    ]
    waits += [x.get("message") for x in conditions if x.get("reason") == "Unschedulable"]
    return "  ".join([state["phase"], *filter(None, waits)])
