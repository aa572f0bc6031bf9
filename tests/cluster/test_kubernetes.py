"""A real API server, with KubeRay's schemas. It has no nodes and no operator, so no pod runs."""

import json
import os
import shutil

import pytest
import yaml

from burnish.tools.cluster import kuberay
from tests.support import shared
from tests.support.kubernetes import CLAIM, install, names
from tests.support.servers import EXAMPLES, run

pytestmark = pytest.mark.server

KUBERNETES = [f for f in sorted(EXAMPLES.glob("clusters/*")) if "kind: kubernetes" in f.read_text()]
MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  names: {kind: PodMonitor, plural: podmonitors}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""
"""Only its name: the Prometheus operator's own schema is not among the test data."""
FORWARDER = """#!/bin/sh
case "$*" in
*port-forward*) echo "$*" > {folder}/forwarded; echo "Forwarding from 127.0.0.1:8265 -> 8265" ;;
*) exec {kubectl} "$@" ;;
esac
"""


def test_the_life_of_a_cluster(kube_apiserver, command, monkeypatch, tmp_path):
    def cluster(verb, expected=0, *more):
        status, out, errors = command("cluster", verb, EXAMPLES / "clusters/eks.yaml", *more)
        assert status == expected, errors
        return out + errors

    assert "\n  helm install kuberay-operator" in cluster("up", 2)
    assert cluster("status") == "burnish is not up.\n"
    install(*shared.path("kuberay").glob("*.yaml"))
    assert "has no volume claim `fsx-claim`" in cluster("up", 2)
    run("kubectl", "create", "--filename=-", given=CLAIM)
    run("kubectl", "create", "serviceaccount", "burnish")
    assert "the PodMonitor is left out" in cluster("up")
    token = run("kubectl", "get", "secret/burnish-token", "--output=jsonpath={.data}").stdout
    install("-", given=MONITORS)
    assert "podmonitor.monitoring.coreos.com/burnish created" in cluster("up")
    assert (
        run("kubectl", "get", "secret/burnish-token", "--output=jsonpath={.data}").stdout == token
    )
    assert "waiting for the KubeRay operator, with 0 of 4" in cluster("status")
    assert "-download-" in cluster("status")
    assert "head is not ready" in cluster("logs", 2)

    # As the operator would. No kubelet is there to forward a port, so that one call is a stand-in.
    ready = json.dumps({"status": {"state": "ready", "readyWorkerReplicas": 4}})
    run(
        "kubectl",
        "patch",
        "raycluster/burnish",
        "--subresource=status",
        "--type=merge",
        "-p",
        ready,
    )
    (tmp_path / "kubectl").write_text(
        FORWARDER.format(folder=tmp_path, kubectl=shutil.which("kubectl"))
    )
    (tmp_path / "kubectl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert cluster("dashboard").startswith("http://127.0.0.1:8265\n")
    assert (
        "--address=127.0.0.1 service/burnish-head-svc 8265:8265"
        in (tmp_path / "forwarded").read_text()
    )
    assert "burnish: ready, with 4 of 4 workers ready." in cluster("status", 1)

    monkeypatch.setattr(kuberay, "_MAX_WAIT_SECONDS", -1)
    assert "waiting for the download" in cluster("submit", 1, "quickstart")
    assert "ends without saving" in cluster("down")
    assert names("rayclusters,jobs,podmonitors,services") == ["service/kubernetes"]
    assert names("serviceaccounts") == ["serviceaccount/burnish"]
    assert names("pvc,secrets") == ["persistentvolumeclaim/fsx-claim", "secret/burnish-token"]
    claim = json.loads(run("kubectl", "get", "pvc/fsx-claim", "--output=json").stdout)
    assert "deletionTimestamp" not in claim["metadata"]


def test_values_reach_the_server_as_text(kube_apiserver, command, cluster_file):
    install(*shared.path("kuberay").glob("*.yaml"), "-", given=MONITORS)
    env = {f"V{n}": x for n, x in enumerate(["y", "N", "on", "0o17", "1e3", "null", "a: b\n#c"])}
    text = command("cluster", "render", cluster_file("amd", env=env))[1]
    made = run("kubectl", "apply", "--dry-run=server", "-f=-", "-o=jsonpath={..env}", given=text)
    found, _ = json.JSONDecoder().raw_decode(made.stdout)
    assert {x["name"]: x["value"] for x in found if x["name"] in env} == env


@pytest.mark.parametrize("file", KUBERNETES, ids=lambda file: file.stem)
def test_each_example_is_valid(kube_apiserver, command, own_files, file):
    install(*shared.path("kuberay").glob("*.yaml"), "-", given=MONITORS)
    create = ["kubectl", "apply", "--dry-run=server", "--validate=strict", "--filename=-"]
    for job in ([], ["job.yaml", "model=a/b"]):
        text = command("cluster", "render", file, *job)[1]
        assert ("rayjob" if job else "raycluster") in run(*create, given=text).stdout
    assert (
        "unknown field"
        in run(*create, given=text.replace("rayStartParams", "x"), check=False).stderr
    )

    # The operator would make pods of these, which the schemas alone check only loosely.
    ray = next(x for x in yaml.safe_load_all(text) if x["kind"] == "RayJob")["spec"][
        "rayClusterSpec"
    ]
    for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "pod"}}
        run(*create, given=json.dumps(pod | {"template": group["template"]}))
