"""The manual's examples that need S3, Ray or Kubernetes, against real servers."""

import pytest

import burnish
from tests.manual.exceptions import separate_examples
from tests.manual.pages import ROOT
from tests.support import kubernetes, shared
from tests.support.cluster import running_cluster
from tests.support.servers import run

pytestmark = pytest.mark.server


def test_the_mirror(reader, bucket):
    bucket.mkdir("bucket")
    (example,) = separate_examples("s3")
    reader.run(example)
    assert bucket.glob("bucket/mirrored/model/*.safetensors")


def test_training_on_ray(reader, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))  # `auto` first looks here for an address.
    (example,) = separate_examples("ray")
    with running_cluster():
        reader.run(example)
    assert burnish.Run("shared/run").metrics[-1]["grad_norm"] > 0


def test_the_kubernetes_commands(reader, kube_apiserver, tmp_path, monkeypatch):
    kubernetes.install(*shared.path("kuberay").glob("*.yaml"))
    run("kubectl", "create", "--filename=-", given=kubernetes.CLAIM)
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    monkeypatch.setenv("HOME", str(tmp_path))
    (token := tmp_path / ".cache/huggingface/token").parent.mkdir(parents=True)
    token.write_text("a-token-for-the-hub")

    up, down, create_secret = separate_examples("kubernetes")
    reader.run(create_secret)
    reader.run(up)
    (cluster,) = kubernetes.names("rayclusters")
    assert "secret/hf-token" in kubernetes.names("secrets")
    assert "name: hf-token" in run("kubectl", "get", cluster, "--output=yaml").stdout
    reader.run(down)
    assert kubernetes.names("rayclusters,jobs") == []
