"""vLLM's and SGLang's interfaces, against a stand-in. `tests/test_vllm.py` has the real vLLM."""

import os
import signal
import sys
import threading
from pathlib import Path

import httpx
import psutil
import pytest
import torch

from burnish import BurnishError, UserError
from burnish.config.load import load_config
from burnish.inference.engines.process import free_port
from burnish.inference.engines.protocol import as_arguments
from burnish.launch import engines as launch
from burnish.launch.proxies import RemoteLearner
from burnish.redaction import REDACTED
from burnish.training.rl import RLTrainer
from tests.support import fake_vllm, fp8, multimodal, outcome, stock, workers
from tests.support.engine import Engine
from tests.support.gradient import ONE_SGD_STEP, assert_step_is_stock
from tests.support.listeners import listening_addresses

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("forked", "worker_pids")]

BOTH = pytest.mark.parametrize("kind", ["vllm", "sglang"])
GENERATE_ROUTE = {"vllm": "/v1/completions", "sglang": "/generate"}
LARGE_STEPS = {"train.steps": 3, "train.lr": 0.01, "rollout.temperature": 0.8}
"""With these settings, a server that was one step behind would give very different log-probs."""


@pytest.fixture
def serve(tiny_model):
    """Start a stand-in server. Returns it, and the settings that attach to all started so far."""
    started = []

    def call(kind, model=None, **options):
        started.append(Engine(kind, model or tiny_model(), **options))
        return started[-1], {"rollout.engine": kind, "engine.urls": [e.url for e in started]}

    yield call
    for engine in started:
        engine.stop()


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    return [sys.executable, "-m", "tests.support.engine"]


def assert_on_policy(run):
    assert all(line["mismatch/prob_error"] < 1.001 for line in run.metrics[1:])
    assert not (run.dir / ".burnish-weights").exists()


@BOTH
def test_the_gradient_is_stock_with_two_replicas(train, serve, tiny_model, kind):
    (first, _), (second, attach) = serve(kind), serve(kind)
    truncation = {"temperature": 0.7} | ({"top_p": 0.9, "top_k": 20} if kind == "vllm" else {})
    run = train(attach, rollout=truncation, train=ONE_SGD_STEP)
    assert_step_is_stock(tiny_model(), run, **truncation)
    assert sorted(engine.calls.count(GENERATE_ROUTE[kind]) - 4 for engine in (first, second)) == [
        4,
        8,
    ]
    responses = [(*row["response_ids"],) for row in stock.rollouts(run.dir, 1)]
    assert len(set(responses)) > 9


@BOTH
@pytest.mark.parametrize("rank", [None, 2])
def test_each_steps_weights_arrive_from_two_ranks(train, serve, tiny_model, kind, rank):
    """The same prompts come at each step, and their cached prefixes must not be reused."""
    model = tiny_model("qwen3_moe" if rank is None else "llama")
    engine, attach = serve(kind, model)
    settings = {"model": model, "model.lora.rank": rank, "rollout.prompts_per_step": 10}
    run = train(attach | LARGE_STEPS | settings | {"rollout.max_new_tokens": 4}, parallel=2)
    assert_on_policy(run)
    assert (run.metrics[2]["sync/bytes"] < 20_000) == bool(rank)
    assert not engine.adapters


@pytest.fixture
def broadcast_routes(monkeypatch, kind):
    """Allow a broadcast without GPUs. Gives the routes that join the group and that receive."""
    if kind == "sglang":
        return "/init_weights_update_group", "/update_weights_from_distributed"
    monkeypatch.setattr(launch, "_choose_transfer", lambda *_: "broadcast")
    workers.before_ranks(monkeypatch, fake_vllm.install)
    return "/init_weight_transfer_engine", "/update_weights"


@BOTH
def test_direct_weight_transfer(train, serve, tiny_model, broadcast_routes, kind):
    model = tiny_model("qwen3_moe", intermediate_size=8192, mlp_only_layers=(0,))
    engine, attach = serve(kind, model)
    settings = {"engine.transfer": "direct", "parallel.data": 2, "parallel.bucket_mb": 1}
    assert_on_policy(train(attach | LARGE_STEPS | settings, model=model))
    join, receive = broadcast_routes
    assert not {"/update_weights_from_disk", "/collective_rpc"} & set(engine.calls)
    assert (engine.calls.count(join), engine.calls.count(receive)) == (1, 2 * 3)  # buckets x steps


@BOTH
def test_a_server_that_fails_to_join_or_to_receive_does_not_stall_the_learner(
    train, serve, broadcast_routes, kind
):
    """Rank 0 is left waiting for a peer that never comes, and no timeout would end that wait."""
    engine, attach = serve(kind)
    engine.failures.update(broadcast_routes)
    settings = {"engine.transfer": "direct", "engine.retries": 0, "placement.timeout": 1e5}
    run = train(attach | LARGE_STEPS | settings)
    assert_on_policy(run)
    assert (run.metrics[3]["restarts/samplers"], run.metrics[3]["restarts/learner"]) == (2, 0)


@pytest.mark.parametrize("gpus", [1, 2], ids=["two servers", "tensor-parallel"])
@pytest.mark.representatives("tensor-parallel")
def test_a_colocated_vllm_gets_its_gpus_handles_through_a_private_socket(
    train, command, tiny_model, tmp_path, monkeypatch, gpus
):
    monkeypatch.setattr(launch, "_choose_transfer", lambda *_: "ipc")  # it asks for GPUs
    workers.before_ranks(monkeypatch, fake_vllm.install_ipc)
    sockets = []

    def look():
        for process in engines(tmp_path):
            folder = Path(process.cmdline()[-1]).parent
            sockets.append((process.cmdline()[-2], folder.stat().st_mode & 0o777))

    workers.once_at(monkeypatch, RLTrainer, "update", {3: look})
    model = tiny_model("qwen3_moe", intermediate_size=8192, mlp_only_layers=(0,))
    settings = {"rollout.engine": "vllm", "rollout.prompts_per_step": 10, "model": model}
    engine = {"command": command, "gpus": gpus, "options": {"calls_to": str(tmp_path / "calls")}}
    run = train(LARGE_STEPS | settings, engine=engine, parallel={"data": 2, "bucket_mb": 1})
    assert_on_policy(run)
    assert run.metrics[2]["sync/bytes"] == 4 * len(stock.weights(model)) * 2 // gpus
    assert set(sockets) == {("--uds", 0o700)}
    calls = (tmp_path / "calls").read_text().split()
    assert (calls.count("/update_weights"), calls.count("/collective_rpc")) == (2 * 3, 0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "ipc"),
        ({"engine.command": [sys.executable, "-m", "vllm"]}, "ipc"),
        ({"engine.command": ["other"]}, "storage"),
        ({"model.lora.rank": 2}, "storage"),
        ({"engine.urls": ["http://127.0.0.1:1"]}, "storage"),
        ({"engine.transfer": "storage"}, "storage"),
        ({"rollout.engine": "sglang"}, "storage"),
        ({"placement.samplers": 1}, "broadcast"),
        ({"placement.samplers": 1, "rollout.engine": "sglang"}, "broadcast"),
    ],
    ids=str,
)
def test_the_transfer_that_is_chosen_on_gpus(tmp_path, monkeypatch, settings, expected):
    (tmp_path / "other").symlink_to(sys.executable)  # as another virtual environment's Python is
    (tmp_path / "vllm.py").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    config = load_config(None, {"rollout.engine": "vllm"} | settings)
    assert launch._choose_transfer(config, on_gpus=True) == expected


def test_the_adapter_of_a_multimodal_checkpoints_text_model_is_applied(train, serve, tmp_path):
    model = multimodal.save_model(tmp_path / "model", "qwen3_5")
    settings = {"model": model, "model.lora.rank": 2, "rollout.max_new_tokens": 4}
    assert_on_policy(train(serve("vllm", model)[1] | LARGE_STEPS | settings | {"train.steps": 2}))


@pytest.mark.parametrize(("skipped", "named"), [("_proj", "down_proj"), ("k_proj", "k_proj")])
def test_an_adapter_that_is_not_applied_is_caught_while_it_is_tiny(train, serve, skipped, named):
    engine, attach = serve("vllm")
    engine.layers_without_lora = (skipped,)
    with pytest.raises(UserError, match=f"does not apply its weights for `model.layers.*{named}`"):
        train(attach | {"model.lora.rank": 2, "train.lr": 1e-9})
    assert not engine.adapters


@BOTH
def test_weights_change_between_tokens(train, serve, monkeypatch, kind):
    engine, attach = serve(kind)

    def stall_until_the_update():
        engine.stalls = True
        workers.eventually(lambda: engine.stalled)

    # Step 2 starts once step 1 is sampled, and is in the middle of its responses at the update.
    second_step = {2: lambda: workers.eventually(lambda: engine.stalls)}
    workers.once_at(monkeypatch, RLTrainer, "_collect_rollouts", second_step)
    workers.once_at(monkeypatch, RLTrainer, "update", {1: stall_until_the_update})
    run = train(attach | LARGE_STEPS | {"rollout.max_lag": 1})
    mixed = [row for row in stock.rollouts(run.dir, 2) if len(set(row["versions"])) == 2]
    assert mixed
    assert all(row["versions"][:2] == [0, 1] for row in mixed)
    assert max(line["lag/max"] for line in run.metrics[1:]) == 1


def test_a_stop_string_ends_a_response_that_the_server_does_not(train, serve):
    run = train(serve("vllm")[1] | {"rollout.stop": list("aeiou123")})
    for row in stock.rollouts(run.dir, 1):
        assert not set(row["response"][:-1]) & set("aeiou123")


def test_a_server_that_ignores_a_load_is_caught(train, serve):
    engine, attach = serve("vllm")
    engine.ignores_loads = True
    with pytest.raises(UserError, match="gives log-probs that are off by"):
        train(attach | LARGE_STEPS | {"train.lr": 0.1})


def test_retries_are_bounded(train, serve, tmp_path):
    engine, attach = serve("vllm")
    engine.failures["/pause"] = 2
    assert train(attach | {"engine.retries": 2}).metrics[2]["restarts/samplers"] == 0
    engine.calls.clear()
    engine.failures["/pause"] = 100
    limits = {"engine.retries": 1, "placement.max_restarts": 1, "run.dir": tmp_path / "other"}
    with pytest.raises(BurnishError, match="No sampler is left.*failed /pause 2 times.*503 busy"):
        train(attach | limits)
    assert engine.calls.count("/pause") == 4


def test_a_server_that_comes_back_gets_the_weights(train, serve, monkeypatch, tmp_path):
    engine, attach = serve("sglang")
    baseline = train(attach | LARGE_STEPS | {"run.dir": tmp_path / "baseline"})

    def outage():
        engine.stop()
        threading.Timer(1, engine.start).start()

    workers.once_at(monkeypatch, RLTrainer, "_collect_rollouts", {2: outage})
    run = train(attach | LARGE_STEPS | {"engine.retries": 0})
    assert run.metrics[3]["restarts/samplers"] == 1
    assert torch.equal(stock.weights(run.model_dir), stock.weights(baseline.model_dir))


def test_an_api_key(train, serve, monkeypatch):
    attach = serve("vllm", key="open sesame")[1]
    with pytest.raises(UserError, match="401.*`engine.api_key_env`"):
        train(attach)
    monkeypatch.setenv("SERVER_KEY", "open sesame")
    run = train(attach | {"engine.api_key_env": "SERVER_KEY"})
    assert "sesame" not in (run.dir / "config.yaml").read_text()


def test_the_wrong_kind_of_server(train, serve):
    with pytest.raises(UserError, match="refused /pause: 404.*Is `rollout.engine` its kind"):
        train(serve("sglang")[1] | {"rollout.engine": "vllm"})


def engines(folder):
    """The mock servers whose arguments name `folder`. Other tests may be running their own."""
    found = ((p, " ".join(p.info["cmdline"] or ())) for p in psutil.process_iter(["cmdline"]))
    return [p for p, line in found if "tests.support.engine" in line and str(folder) in line]


@BOTH
def test_a_started_server_is_private_and_sleeps_while_the_learner_works(
    train, command, tmp_path, monkeypatch, kind
):
    calls, asleep, started = tmp_path / "calls; $(x)", [], []
    earlier, listening = listening_addresses(os.getpid()), set()
    monkeypatch.delattr(httpx.AsyncHTTPTransport, "handle_async_request")  # only workers connect

    def look():
        started.extend(engines(tmp_path))
        listening.update(listening_addresses(os.getpid()) - earlier)
        sleeping = ("/sleep", "/release_memory_occupation")
        asleep.append(workers.eventually(lambda: calls.read_text().endswith(sleeping), 5))

    update = RemoteLearner.update
    monkeypatch.setattr(RemoteLearner, "update", lambda *x: (update(*x), look())[0])
    options = {"calls_to": str(calls), "load-format": "auto", "api-key": "sesame-0123456789"}
    settings = {"rollout.engine": kind, "monitor.port": free_port("127.0.0.1")}
    run = train(LARGE_STEPS | settings, engine={"command": command, "options": options})
    assert_on_policy(run)
    assert asleep == [True] * 3
    # The engine's own ranks' group, the metrics, and SGLang's routes. vLLM's have no port.
    assert [host for host, _ in listening] == ["127.0.0.1"] * (2 if kind == "vllm" else 3)
    log = (run.dir / "logs/engine-0.log").read_text()
    assert "--load-format auto --dtype float32" in log
    assert "sesame" not in log
    assert f"its key is {None if kind == 'vllm' else REDACTED}" in log
    assert started
    assert workers.all_gone([process.pid for process in started], seconds=0)


def test_a_started_server_is_replaced(train, command, monkeypatch, worker_pids, capfd):
    started = []

    def kill_its_worker():
        worker = psutil.Process(worker_pids["Sampler 0"][0])
        started.extend(worker.children())
        descendants = worker.children(recursive=True)  # These include the server's watchdog.
        os.kill(worker.pid, signal.SIGKILL)
        assert workers.all_gone([process.pid for process in descendants])

    workers.once_at(monkeypatch, RLTrainer, "_collect_rollouts", {2: kill_its_worker})
    listening, earlier = set(), listening_addresses(os.getpid())
    look = {3: lambda: listening.update(listening_addresses(os.getpid()) - earlier)}
    workers.once_at(monkeypatch, RLTrainer, "update", look)
    engine = {"command": command, "retries": 0, "transfer": "direct"}
    placed = {"placement.samplers": 1, "parallel.data": 2}
    run = train(LARGE_STEPS | placed | {"rollout.engine": "sglang"}, engine=engine)
    assert_on_policy(run)
    assert {host for host, _ in listening} == {"127.0.0.1"}
    assert len(started) == 1
    assert "It is being replaced" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["no-such-engine"], "There is no `no-such-engine`"),
        ([sys.executable, "-c", "raise SystemExit('no kernels')"], "(?s)status 1.*no kernels"),
    ],
)
def test_a_server_that_does_not_start(train, given, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train({"rollout.engine": "vllm", "engine.command": given})
    assert outcome.saved_steps(tmp_path / "run") == []


def test_options_override_our_flags():
    options = {"--dtype": "half", "on": False, "a_b": {"x": 1}, "many": ["q", 2], "eager": True}
    assert as_arguments({"dtype": "float32", "on": True, "off": None}, options) == [
        *("--dtype", "half", "--a-b", '{"x": 1}', "--many", "q", "2", "--eager")
    ]


def test_an_fp8_server_gets_weights_from_a_model_parallel_learner(
    train, serve, tiny_model, tmp_path
):
    model = fp8.quantise(tiny_model("qwen3_moe", **fp8.SIZES), tmp_path / "fp8")
    parallel = {"tensor": 2, "pipeline": 2}
    run = train(serve("vllm", model)[1] | {"model": model, "train.lr": 0.003}, parallel=parallel)
    first, second = (line["mismatch/prob_error"] for line in run.metrics[1:])
    assert first < 1.001 < second < 1.2  # once the weights have moved, rounding them shows
