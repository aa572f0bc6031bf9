"""A run's metrics in a real Prometheus, and in each logger's own store."""

import json
import re
import socket
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from burnish import UserError
from burnish.config.load import load_config
from burnish.redaction import REDACTED
from burnish.telemetry import monitor
from burnish.training.rl import RLTrainer
from tests.support.servers import EXAMPLES, require_loopback_only, run, serving
from tests.support.workers import eventually, once_at

FILES = EXAMPLES / "monitoring"


@pytest.mark.server
def test_promtool_passes_the_rules_and_their_tests():
    run("promtool", "check", "rules", FILES / "alerts.yaml")
    run("promtool", "test", "rules", FILES / "alerts.test.yaml")
    run("promtool", "check", "config", FILES / "prometheus.yaml")


@pytest.mark.server
def test_prometheus_scrapes_a_live_run(train, tasks_file, tmp_path, monkeypatch):
    text = (FILES / "prometheus.yaml").read_text()
    (tmp_path / "config").write_text(text.replace("15s", "1s").replace("alerts", f"{FILES}/alerts"))
    panels = json.loads((FILES / "grafana.json").read_text())["panels"]
    queries = [x["expr"].replace("$run", ".*") for panel in panels for x in panel["targets"]]
    queries += sorted(set(re.findall(r"burnish_\w+", (FILES / "alerts.yaml").read_text())))
    found = {}

    def fetch(query):
        try:
            reply = httpx.get(
                "http://127.0.0.1:9090/api/v1/query", params={"query": query}, trust_env=False
            )
        except httpx.TransportError:
            return []
        return (
            [float(x["value"][1]) for x in reply.json()["data"]["result"]]
            if reply.is_success
            else []
        )

    def query_prometheus():
        assert eventually(lambda: fetch("burnish_step") == [2])
        found.update({query: fetch(query) for query in (*queries, "burnish_reward_mean")})
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", 9464))

    once_at(monkeypatch, RLTrainer, "collect_batch", {3: query_prometheus})
    with serving(
        tmp_path,
        "prometheus",
        "--config.file=config",
        "--web.listen-address=127.0.0.1:9090",
        "--storage.tsdb.path=data",
    ):
        finished = train({"train.steps": 3, "monitor.port": 9464, "data.val": tasks_file})
    assert len(found) > 15
    assert [query for query, values in found.items() if len(values) != 1] == []
    assert found["burnish_reward_mean"] == [finished.metrics[2]["reward/mean"]]


@pytest.mark.server
def test_each_logger_gets_each_step_of_a_resumed_run(train, tmp_path, monkeypatch, capfd):
    require_loopback_only()
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_ALLOW_FILE_STORE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    # These are what the loggers could pick up by themselves.
    monkeypatch.setattr(sys, "argv", ["burnish", "train", "data.template_kwargs.api_key=hushed"])
    run("git", "init", "--quiet")
    run("git", "remote", "add", "origin", "https://hushed:x-oauth-basic@127.0.0.1/repo")
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for steps in (1, 2):
        secret = {"data.template_kwargs": {"api_key": "hushed"}}
        done = train({"train.steps": steps, "monitor.loggers": list(monitor.LOGGERS), **secret})
    assert "continues without" not in (errors := capfd.readouterr().err), errors
    expected = pytest.approx({step: done.metrics[step]["reward/mean"] for step in (1, 2)})
    events = EventAccumulator(str(done.dir / "logs/tensorboard")).Reload()
    assert {x.step: x.value for x in events.Scalars("reward/mean")} == expected
    client = MlflowClient()
    [only] = client.search_runs([client.get_experiment_by_name("burnish").experiment_id])
    assert {
        x.step: x.value for x in client.get_metric_history(only.info.run_id, "reward/mean")
    } == expected
    files = sorted(done.dir.glob("logs/wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert str(done.metrics[2]["reward/mean"])[:12].encode() in files[-1].read_bytes()
    assert only.data.params["data.template_kwargs"] == str({"api_key": REDACTED})
    assert only.info.status == "FINISHED"
    stored = [tmp_path / "mlflow.db", *filter(Path.is_file, done.dir.rglob("*"))]
    assert [file for file in stored if b"hushed" in file.read_bytes()] == []

    config = load_config(None, {"run.dir": done.dir, "monitor.loggers": ["mlflow", "wandb"]})
    with suppress(ZeroDivisionError), monitor.monitoring(config) as sinks:
        for sink in sinks:
            sink({"step": 3, "loss": 1.0})
        raise ZeroDivisionError
    assert client.get_run(only.info.run_id).info.status == "FAILED"


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("opening", "continues without"),
        ("writing", "failed to log"),
        ("hanging", "Timed out sending"),
    ],
)
def test_a_logger_cannot_stop_a_run(train, monkeypatch, capfd, fault, warning):
    released = threading.Event()

    @contextmanager
    def broken(info):
        if fault == "opening":
            raise SystemExit("no key")
        yield lambda step, metrics: released.wait() if fault == "hanging" else time.sleep(-1)

    monkeypatch.setitem(monitor.LOGGERS, "wandb", broken)
    monkeypatch.setattr(monitor, "_CLOSE_TIMEOUT_SECONDS", 0.5 if fault == "hanging" else 30)
    assert len(train({"monitor.loggers": "wandb"}).metrics) == 3
    released.set()
    assert capfd.readouterr().err.count(warning) == 1


def test_a_port_in_use_is_a_warning(train, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert len(train({"monitor.port": taken.getsockname()[1]}).metrics) == 3
    assert "No metrics are served at 127.0.0.1" in capfd.readouterr().err


def test_a_missing_logger_names_its_extra(train, monkeypatch):
    monkeypatch.setattr(monitor, "find_spec", lambda name: None)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match="needs the extra `mlflow`"):
        train({"monitor.loggers": "mlflow"})
