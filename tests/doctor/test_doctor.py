import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from burnish.algorithms import losses
from burnish.tools.doctor import checks, runner
from burnish.tools.doctor.checks import CheckResult
from burnish.tools.doctor.tiny import check_step
from tests.support import child, parts, sandbox, tiny

REWARDS = """
def right(response, answer):
    return response == str(answer)

def mistyped(response, answer):
    return response == answer

def lenient(response, answer):
    return 1

def brittle(response, answer):
    return int([word for word in response.split() if word.isdigit()][-1]) == answer

def within(response, answer):
    return str(answer) in response

def brief(response, question):
    return len(question) - len(response)

def patchy(response, answer):
    return answer < 8 and response == str(answer)

def worded(response, answer):
    return response == f"it is {answer}"

def constant(response):
    return 0
"""


def by_check(out):
    """Parse the doctor's output into {check name: (status, text)}."""
    return {line[9:24].strip(): (line[:9].strip(), line[24:]) for line in out.splitlines()}


@pytest.fixture
def doctor(command, small_run, monkeypatch, tmp_path):
    """Run `burnish doctor`, skipping the two slow checks that do not depend on the config."""
    for module, name in ((checks, "check_packages"), (runner, "_check_tiny_step")):
        monkeypatch.setattr(module, name, lambda *_: iter([CheckResult("ok", "")]))
    (tmp_path / "own.py").write_text(REWARDS)

    def call(changes):
        status, out, _ = command("doctor", *child.arguments(small_run | changes))
        return status, by_check(out)

    return call


def test_a_healthy_machine_and_config_pass_and_leave_no_files(
    command, small_run, tmp_path, monkeypatch
):
    """Importing every package in a new process is slow, so only `make test-docs` does that."""
    for name, modules in {"_REQUIRED": ["numpy"], "_OPTIONAL": [], "_REQUIRED_LAST": []}.items():
        monkeypatch.setattr(checks, name, modules)
    before = set(tmp_path.rglob("*"))
    status, out, err = command("doctor", *child.arguments(small_run | {"reward": "math"}))
    found = by_check(out)
    assert status == 0, out
    for name in ("packages", "tiny step", "data", "reward", "memory", "folder", "disk", "parity"):
        assert found[name][0] == "ok"
    assert {"devices", "shared memory", "sandbox"} < found.keys()
    assert f"numpy {np.__version__}" in found["packages"][1]
    assert "factor of 1.0000" in found["parity"][1]
    assert err.count("too few tasks") == 1
    assert set(tmp_path.rglob("*")) == before


def test_packages_that_raise_or_crash_are_named(monkeypatch, tmp_path):
    (tmp_path / "mismatched.py").write_text("raise ImportError('undefined symbol: _ZN3c10')")
    (tmp_path / "crashing.py").write_text("import os; os.kill(os.getpid(), 11)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(checks, "_OPTIONAL", ["crashing", "absent"])
    monkeypatch.setattr(checks, "_REQUIRED", ["json"])
    monkeypatch.setattr(checks, "_REQUIRED_LAST", ["mismatched", "csv"])
    fine, crashed, raised = checks.check_packages()
    assert fine.text.endswith("imports json, csv.")
    assert (crashed.status, "with SIGSEGV" in crashed.text) == ("warning", True)
    assert (raised.status, "undefined symbol" in raised.text) == ("FAILED", True)


def test_the_tiny_step_sees_a_wrong_gradient(monkeypatch):
    monkeypatch.setattr(losses, "token_mean", lambda lengths: 1.1 * lengths**0 / lengths.sum())
    (result,) = check_step("cpu")
    assert (result.status, "off by 1e-01" in result.text) == ("FAILED", True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_driver_without_a_visible_gpu_warns(monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "_DRIVERS", {"an AMD": tmp_path})
    warning = list(checks.check_devices())[1]
    assert (warning.status, "an AMD GPU's driver" in warning.text) == ("warning", True)


def test_low_disk_space_fails_and_low_shared_memory_warns(doctor, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    status, found = doctor({})
    assert (status, found["disk"][0], found["shared memory"][0]) == (2, "FAILED", "warning")


def test_a_cache_for_too_few_sequences_is_a_warning(doctor):
    status, found = doctor({"rollout.cache_tokens": 48})
    assert (status, found["memory"][0]) == (0, "warning")
    assert "raise `rollout.cache_tokens`" in found["memory"][1]


def test_no_sandbox_is_a_warning(monkeypatch):
    monkeypatch.setenv("PATH", "")
    (result,) = checks.check_sandbox()
    assert (result.status, "`bwrap` is not installed" in result.text) == ("warning", True)


@pytest.mark.parametrize(
    ("reward", "expected", "message"),
    [
        ("own.py:right", "ok", "On 10 tasks"),
        ("own.py:within", "ok", "On 10 tasks"),
        ("own.py:brief", "skipped", "no reference"),
        ("gsm8k", "ok", "On 10 tasks"),
        ("dapo_math", "ok", "On 10 tasks"),
        ("own.py:mistyped", "FAILED", "line 1, '0' gets 0.0"),
        ("own.py:lenient", "FAILED", "'9876543' gets 1.0"),
        ("own.py:brittle", "FAILED", "IndexError"),
        ("own.py:patchy", "warning", "On 2 of 10 tasks"),
        ("own.py:worded", "FAILED", "`reference_response`"),
        ("own.py:constant", "warning", "gave 0.0 to all"),
        ("format", "skipped", "no reference"),
    ],
)
def test_the_reward_is_checked_against_reference_answers(doctor, reward, expected, message):
    status, found = doctor({"reward": reward})
    assert (status, found["reward"][0]) == (2 * (expected == "FAILED"), expected)
    assert message in found["reward"][1]


def test_the_reference_response_column_is_used(doctor, tmp_path):
    rows = [
        {"question": f"{n}?", "answer": n, "reference_response": f"it is {n}"} for n in range(3)
    ]
    parts.write_jsonl(tmp_path / "worded.jsonl", rows)
    assert doctor({"reward": "own.py:worded", "data": "worded.jsonl"})[1]["reward"][0] == "ok"


@sandbox.needed
def test_a_reference_program_is_run(doctor, tmp_path):
    rows = [
        {"prompt": "f", "code": f"def f(): return {n}", "tests": "assert f() == 1"} for n in (1, 2)
    ]
    parts.write_jsonl(tmp_path / "code.jsonl", rows)
    status, text = doctor({"reward": "code", "data": "code.jsonl"})[1]["reward"]
    assert (status, "On 1 of 2 tasks" in text, "line 2" in text) == ("warning", True, True)


def test_an_existing_run_must_be_resumable(doctor, train):
    train()
    assert "resume after step 2" in doctor({"train.steps": 3})[1]["folder"][1]
    status, found = doctor({"train.lr": 0.5})
    assert (status, "`train.lr` was 0.001" in found["folder"][1]) == (2, True)


def test_bad_data_ends_the_checks(doctor):
    status, found = doctor({"data.max_prompt_tokens": 3})
    assert (status, found["data"][0], "parity" in found) == (2, "FAILED", False)


def test_a_model_that_does_not_fit_is_never_loaded(doctor, tiny_model, tmp_path):
    shutil.copytree(tiny_model(), tmp_path / "huge")
    config = tmp_path / "huge/config.json"
    config.write_text(config.read_text().replace('_size": 48', '_size": 4800000000'))
    status, found = doctor({"model": "huge"})
    assert (status, found["memory"][0], found["parity"][0]) == (2, "FAILED", "skipped")


def test_a_sampler_learner_mismatch_fails(doctor, tmp_path):
    status, found = doctor({"model": tiny.save_model(tmp_path / "model", **tiny.LONG_ROPE)})
    assert (status, found["parity"][0]) == (2, "FAILED")
    assert "algorithm.correction=token" in found["parity"][1]


@pytest.mark.parametrize(
    "changes",
    [
        {"algorithm": "dapo", "reward": "own.py:right", "train.minibatches": 3},
        {"algorithm": "ppo", "model.lora.rank": 2, "critic.warmup_steps": 1},
        {"env.name": "tests.support.parts:Echo"},
        pytest.param({"parallel.data": 2, "rollout.max_lag": 1}, marks=pytest.mark.ranks),
    ],
    ids=str,
)
def test_other_algorithms_environments_and_layouts_pass(doctor, changes):
    status, found = doctor(changes)
    assert (status, found["parity"][0], found["memory"][0]) == (0, "ok", "ok")
