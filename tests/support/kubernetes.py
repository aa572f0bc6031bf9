"""A real Kubernetes API server. It has no nodes and no operator, so no pod runs."""

import os

import pytest
import yaml

from tests.support.servers import run, serving
from tests.support.workers import eventually

CLAIM = """
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: fsx-claim}
spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 1Gi}}}
"""


@pytest.fixture(scope="module")
def kube_apiserver(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), os.urandom(16).hex()
    run("openssl", "genrsa", "-out", folder / "key")
    (folder / "users").write_text(f"{token},test,test,system:masters\n")
    server = {"server": "https://127.0.0.1:16443", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(yaml.safe_dump(config))
    flags = """--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --secure-port=16443
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=.
        --token-auth-file=users --service-account-key-file=key
        --service-account-signing-key-file=key
        --service-account-issuer=test --service-cluster-ip-range=192.0.2.0/24"""
    with (
        serving(folder, "etcd", "--unsafe-no-fsync"),
        serving(folder, "kube-apiserver", *flags.split()),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("KUBECONFIG", str(folder / "config"))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        ready = eventually(lambda: run("kubectl", "get", "ns/default", check=False).returncode == 0)
        assert ready, (folder / "kube-apiserver.log").read_text()[-3000:]
        yield


def install(*sources, given=None):
    run("kubectl", "apply", "--server-side", *(f"--filename={x}" for x in sources), given=given)
    waiting = ["kubectl", "wait", "--for=condition=established", "crd", "--all"]
    assert eventually(lambda: run(*waiting, check=False).returncode == 0)


def names(kinds):
    return run("kubectl", "get", kinds, "--output=name").stdout.split()
