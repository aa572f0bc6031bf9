"""Runs on a real Ray cluster of two nodes, one with one core and one with two."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from burnish import UserError
from burnish.config.schema import Config
from burnish.inference.partial_rollout import PartialRollout
from burnish.launch import distributed
from burnish.training.rl import RLTrainer
from burnish.workers.pool import WorkerPool, WorkerSlot
from burnish.workers.rpc import rpc
from tests.rollout.test_turns import assert_stock_gradient
from tests.support import child, forking_agent, stock, workers
from tests.support.cluster import ADDRESS, HEAD, SECOND, running_cluster
from tests.support.gradient import ONE_SGD_STEP, assert_step_is_stock
from tests.support.listeners import listening_addresses

pytestmark = pytest.mark.server

REWARD = """
import os
from helpers.hashing import crc

def reward(response_ids):
    import scaling
    return {"reward": scaling.unit(crc(response_ids)), "node": int(os.environ["NODE"])}
"""


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as running:
        yield running


@pytest.fixture
def on_ray(cluster, tmp_path, monkeypatch):
    """With a reward whose files are gone before a worker starts, as on a node with its own disk."""
    folder = tmp_path / "own"
    (folder / "helpers").mkdir(parents=True)
    (folder / "reward.py").write_text(REWARD)
    (folder / "scaling.py").write_text("def unit(x): return x / 2**32")
    (folder / "helpers/hashing.py").write_text(
        "import zlib\ndef crc(x): return zlib.crc32(bytes(x))"
    )
    workers.once_at(monkeypatch, distributed, "attach_to_ray", {1: lambda: shutil.rmtree(folder)})
    return {
        "placement.ray": ADDRESS,
        "reward": f"{folder}/reward.py:reward",
        "grading.workers": "auto",
    }


@pytest.mark.parametrize(("ranks", "samplers"), [(3, None), (2, 1)], ids=["shared", "separate"])
@pytest.mark.representatives("shared")
def test_both_placements(train, tiny_model, on_ray, cluster, worker_pids, ranks, samplers):
    placed = {"parallel.data": ranks, "placement.samplers": samplers}
    run = train(on_ray | placed, train=ONE_SGD_STEP)
    assert_step_is_stock(tiny_model(), run)
    assert 2 < run.metrics[1]["reward/extra/node"] < 3
    assert len(worker_pids) == 3


def test_an_agent_has_the_stock_gradient(train, tiny_model, cluster):
    placed = {"placement.ray": ADDRESS, "rollout.prompts_per_step": 1}
    run = train(forking_agent.SETTINGS | placed, train=ONE_SGD_STEP)
    assert len(assert_stock_gradient(tiny_model(), run)) == 4 * forking_agent.BRANCHES


def test_a_sampler_a_rank_and_a_node_die(
    train, on_ray, cluster, worker_pids, tmp_path, monkeypatch
):
    settings = {"train.steps": 8, "train.save_every": 2}
    baseline = train(settings | {"run.dir": tmp_path / "baseline"})
    returning = threading.Timer(8, cluster.start, [SECOND])

    def kill(name):
        return lambda: os.kill(worker_pids[name][-1], signal.SIGKILL)

    def kill_the_node():
        cluster.kill(SECOND)
        returning.start()

    workers.once_at(
        monkeypatch, RLTrainer, "_collect_rollouts", {2: kill("Sampler 0"), 8: kill_the_node}
    )
    workers.once_at(monkeypatch, RLTrainer, "update", {4: kill("Learner rank 1")})
    run = train(on_ray | settings | {"parallel.data": 2, "placement.samplers": 1})
    returning.join()

    assert (run.metrics[2]["restarts/samplers"], run.metrics[8]["restarts/learner"]) == (1, 2)
    assert [line["step"] for line in run.metrics] == list(range(9))
    for step in range(1, 9):
        ours, theirs = (stock.rollouts(r.dir, step) for r in (run, baseline))
        for name in ("prompt", "response_ids", "reward"):
            assert [row[name] for row in ours] == [row[name] for row in theirs]
    assert stock.distance(stock.weights(run.model_dir), stock.weights(baseline.model_dir)) < 1e-5
    for address in (HEAD, SECOND):
        assert not [line for line in cluster.arguments(address) if "burnish" in line]


def test_a_rank_that_is_stopped_while_it_samples_saves_its_adapter(train, cluster, monkeypatch):
    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    workers.once_at(monkeypatch, PartialRollout, "extend", {14: interrupt})
    with pytest.raises(KeyboardInterrupt):
        train({"placement.ray": ADDRESS, "model.lora.rank": 2})
    assert train({"model.lora.rank": 2}).metrics[1]["restarts/learner"] == 0


def test_an_engine_is_reached_only_through_its_worker(train, cluster, worker_pids, monkeypatch):
    """The nodes' addresses are 127.0.0.2 and 127.0.0.3, so 127.0.0.1 is what neither one shares."""
    engine, others = set(), set()

    def look():
        (server,) = psutil.Process(worker_pids["Sampler 0"][0]).children()
        engine.update(listening_addresses(server.pid))
        others.update(listening_addresses(worker_pids["Learner rank 0"][0]) - rays_own)

    def note_rays_own():
        rays_own.update(listening_addresses(worker_pids["Learner rank 0"][0]))

    rays_own = set()
    workers.once_at(monkeypatch, distributed, "start_engines", {1: note_rays_own})
    workers.once_at(monkeypatch, RLTrainer, "update", {2: look})
    root = Path(__file__).parents[2]
    start = f"import runpy, sys; sys.path.append({str(root)!r}); "
    start += "runpy.run_module('tests.support.engine', run_name='__main__')"
    placed = {"placement.ray": ADDRESS, "parallel.data": 2, "placement.samplers": 1}
    run = train(
        placed | {"rollout.engine": "sglang", "train.lr": 0.01},
        engine={"command": [sys.executable, "-c", start], "transfer": "direct"},
    )
    assert run.metrics[2]["mismatch/prob_error"] < 1.001
    assert {host for host, _ in engine} == {"127.0.0.1"}
    # The transfer's rendezvous is on the first rank's node, and its group on that interface.
    assert {host for host, _ in others} == {"127.0.0.1", SECOND}


@pytest.mark.parametrize(("count", "interface"), [(1, "lo"), (3, None)])
def test_workers_on_one_node_use_only_the_loopback(cluster, count, interface):
    from burnish.workers.ray_launcher import RayLauncher, attached

    slots = [WorkerSlot("Worker", 1)] * count
    with (
        attached(ADDRESS),
        closing(WorkerPool(RayLauncher(Config(), slots, False), slots, 60, {})) as pool,
    ):
        assert pool.start(0).call(rpc(os.getenv, "NCCL_SOCKET_IFNAME")).result() == interface


def test_a_request_that_does_not_fit(train, cluster):
    asked = {"placement.ray": ADDRESS, "placement.wait": 1, "parallel.data": 2, "placement.cpus": 3}
    with pytest.raises(UserError, match="needs 6 CPU.*has 3 CPU.*at most 2 CPU on a node"):
        train(asked)


def test_no_cluster_at_the_address(train, cluster):
    with pytest.raises(UserError, match="nothing answers at 127.0.0.1:16380"):
        train({"placement.ray": "127.0.0.1:16380"})


def test_a_wrong_token(small_run, cluster):
    settings = child.arguments(small_run | {"placement.ray": ADDRESS})
    done = subprocess.run(
        [sys.executable, "-m", "burnish", "train", *settings],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"RAY_AUTH_TOKEN": "another-token"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 2
    assert "RAY_AUTH_TOKEN" in done.stderr.splitlines()[-1]
