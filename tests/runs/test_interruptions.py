"""Runs in real processes resume after a kill, a signal or a full disk."""

import itertools
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import burnish
from burnish.runs.status import read_status
from tests.support import child, outcome, parts, stock


@pytest.fixture
def settings(small_run, tmp_path):
    held_out = parts.write_jsonl(tmp_path / "val.jsonl", [{"question": f"v{n}"} for n in range(3)])
    return small_run | {
        "data.val": held_out,
        "algorithm.kl_coef": 0.1,
        "train.steps": 4,
        "train.schedule": "cosine",
        "train.minibatches": 2,
        "train.eval_every": 2,
        "train.save_every": 2,
        "train.keep_last": 1,
        "train.keep_best": 0,
    }


@pytest.fixture
def folder(settings):
    return Path(settings["run.dir"])


@pytest.fixture
def log(tmp_path):
    return tmp_path / "output.txt"


_OUTCOMES = {}


def uninterrupted(settings, log):
    """Each test has its own copy of the same data, so tests with equal settings share a run."""
    key = repr({k: v for k, v in settings.items() if k not in ("data", "data.val", "run.dir")})
    if key not in _OUTCOMES:
        run = burnish.train(**settings | {"run.dir": log.with_name("whole")})
        _OUTCOMES[key] = outcome.everything(run.dir)
    return _OUTCOMES[key]


def before_each_change(folder, action):
    """Call `action` just before each change that this process makes to anything in `folder`."""
    acting = threading.Lock()

    def audit(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
            relative = event != "open" and details[-1] not in (-1, None)  # as `rmtree` works
            if (relative or str(details[0]).startswith(str(folder))) and not acting.locked():
                with acting:
                    action()

    sys.addaudithook(audit)


def copy_each_state(folder, copies):
    """Each copy is what a kill at that moment would have left."""
    states = []

    def copy():
        if folder.exists() and (state := outcome.snapshot(folder)) not in states:
            states.append(state)
            shutil.copytree(folder, copies / str(len(states)))

    before_each_change(folder, copy)


def test_every_state_that_a_kill_could_leave_resumes(settings, folder, log, tmp_path, train):
    settings |= {"train.steps": 2, "train.save_every": 1, "rollout.max_new_tokens": 4}
    settings |= {"model.kernels": "plain"}  # Each of some fifty resumes would check the others.
    assert child.run(settings, log, copy_each_state, folder, tmp_path / "copies") == 0
    expected, resumed_from = outcome.everything(folder), set()
    for copy in (tmp_path / "copies").iterdir():
        resumed_from.add(tuple(outcome.saved_steps(copy)))
        train(settings | {"run.dir": copy})
        assert outcome.everything(copy) == expected, copy
    assert resumed_from == {(), (1,), (1, 2), (2,)}


def kill_on_seeing(folder, pattern):
    before_each_change(
        folder, lambda: any(folder.glob(pattern)) and os.kill(os.getpid(), signal.SIGKILL)
    )


def test_killed_after_each_file_of_a_save(settings, folder, log):
    expected = uninterrupted(settings, log)
    files = [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "optimizer.safetensors",
        "checkpoint.json",
    ]
    moments = [(f".partial-step-000004/{file}", [2]) for file in files]
    for pattern, saved in [*moments, ("step-000004", [2, 4])]:
        for left in folder.glob("checkpoints/.partial-*"):
            left.rename(left.with_name(".partial-step-000003"))  # or it would be seen at once
        assert (
            child.run(settings, log, kill_on_seeing, folder, f"checkpoints/{pattern}")
            == -signal.SIGKILL
        )
        assert outcome.saved_steps(folder) == saved
        assert read_status(folder).state == "killed"
    assert child.run(settings, log) == 0
    assert outcome.everything(folder) == expected


def test_killed_again_and_again_at_random_times(settings, folder, log):
    settings |= {"train.steps": 8}
    expected, rng, kills = uninterrupted(settings, log), random.Random(0), 0
    for attempt in itertools.count():
        log.write_text("")
        process = child.start(settings, log)
        while "Running on" not in log.read_text() and process.is_alive():
            time.sleep(0.005)
        process.join(rng.uniform(0, 0.1 * 1.6**attempt))
        process.kill()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
        kills += 1
    assert process.exitcode == 0, log.read_text()
    assert kills > 0
    assert outcome.everything(folder) == expected


def signal_at_call(method, call, number):
    """Receive signal `number` as call number `call` of one of the product's methods begins."""
    from burnish.inference.builtin_sampler import BuiltinSampler
    from burnish.learner.torch_learner import TorchLearner

    owner = BuiltinSampler if method == "session" else TorchLearner
    original, calls = getattr(owner, method), itertools.count(1)

    def interrupted(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), number)
        return original(*arguments)

    setattr(owner, method, interrupted)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("method", "call", "saved"),
    [
        pytest.param("session", 1, [], id="the first evaluation"),
        pytest.param("session", 3, [1], id="sampling step 2"),
        pytest.param("session", 4, [2], id="evaluating step 2"),
        pytest.param("update", 6, [3], id="between the minibatches of step 3"),
        pytest.param("save", 1, [2], id="saving step 2"),
    ],
)
@pytest.mark.representatives(
    "the first*-2", "sampling*-15", "evaluating*-2", "between*-15", "saving*-2"
)
def test_a_signal_saves_and_stops(settings, folder, log, number, method, call, saved):
    expected = uninterrupted(settings, log)
    assert child.run(settings, log, signal_at_call, method, call, number) == 128 + number
    assert outcome.saved_steps(folder) == saved
    assert read_status(folder).cause == ("Ctrl-C" if number == signal.SIGINT else "SIGTERM")
    assert "Traceback" not in log.read_text()
    assert not saved or f"Stopped, with step {saved[0]} saved" in log.read_text()
    burnish.train(**settings)
    assert outcome.everything(folder) == expected


def limit_file_size(size):
    """Writes past `size` fail in the kernel, whichever library makes them, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    ("size", "victim"), [(9000, "rollouts"), (40_000, "checkpoints"), (100_000, "checkpoints")]
)
def test_a_full_disk_leaves_the_last_checkpoint_whole(settings, folder, log, size, victim):
    settings |= {"rollout.samples_per_prompt": 16}  # so that a table is larger than `run.json`
    expected = uninterrupted(settings, log)
    child.run(settings, log, signal_at_call, "save", 1, signal.SIGTERM)
    before = outcome.snapshot(folder / "checkpoints")

    assert child.run(settings, log, limit_file_size, size) == 1
    assert f"error: Could not write {folder / victim}" in log.read_text()
    assert "Traceback" not in log.read_text()
    assert outcome.snapshot(folder / "checkpoints") == before
    assert stock.weights(folder / "checkpoints/step-000002").isfinite().all()

    burnish.train(**settings)
    assert outcome.everything(folder) == expected


def test_a_second_process_is_refused_and_does_not_affect_the_run(settings, folder, log, train):
    expected, attempts = uninterrupted(settings, log), []

    def reward(response_ids):
        if not attempts:
            attempts.append((child.run(settings, log), log.read_text()))
        return parts.hash_reward(response_ids)

    train(settings, reward=reward)
    ((status, output),) = attempts
    assert status == 2
    assert "is in use by another process" in output
    assert outcome.everything(folder) == expected
