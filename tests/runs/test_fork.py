import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

import burnish
from burnish import UserError
from burnish.config.load import load_config, parse_overrides
from burnish.launch import local
from burnish.tools.report.data import read_report
from tests.support import outcome, parts

TWICE = {"train.steps": 4}


@pytest.fixture
def fork(tmp_path):
    def call(parent, settings, name="fork"):
        return burnish.train(**settings, run={"fork_from": parent, "dir": tmp_path / name})

    return call


def prompts(run):
    return [row["prompt"] for row in run.rollouts().to_pylist() if row["sample"] == 0]


def write_tasks(path, numbers):
    return str(parts.write_jsonl(path, [{"prompt": f"task {n}"} for n in numbers]))


def assert_identical(fork, resumed):
    """Compare the weights, the optimizer, and the metrics and responses of the last two steps."""
    ours, theirs = outcome.everything(fork.dir), outcome.everything(resumed.dir)
    assert (ours["weights"], ours["state"]) == (theirs["weights"], theirs["state"])
    assert ours["metrics"][3:] == theirs["metrics"][3:]
    assert fork.rollouts() == resumed.rollouts([3, 4])


@pytest.mark.parametrize(
    "settings",
    [
        {
            "algorithm": {"name": "dapo", "kl_coef": 0.1, "kl_target": 0.01},
            "data.val_fraction": 0.2,
        },
        {"algorithm": {"name": "ppo", "kl_coef": 0.1}, "model.lora.rank": 2},
    ],
    ids=["dapo", "ppo-lora"],
)
@pytest.mark.representatives("dapo")
def test_an_unchanged_fork_is_identical_to_a_resume(train, fork, settings):
    parent = train(settings)
    before = outcome.snapshot(parent.dir)
    forked = fork(parent.checkpoints[2], TWICE)
    assert outcome.snapshot(parent.dir) == before
    assert_identical(forked, train(settings | TWICE))


@pytest.mark.ranks
@pytest.mark.usefixtures("forked", "worker_pids")
def test_a_fork_on_two_ranks_is_identical_to_a_resume(train, fork):
    parent = train({"parallel": 2})
    runs = fork(parent.dir, TWICE), train({"parallel": 2} | TWICE)
    # A shard's header has no fixed order, so the tensors are compared and not the files.
    shards = (run.checkpoints[4].glob("shards/*.safetensors") for run in runs)
    ours, theirs = map(outcome.assembled, shards)
    assert "model.norm.weight/exp_avg" in ours
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert runs[0].rollouts() == runs[1].rollouts([3, 4])


@pytest.mark.parametrize("name", ["run", "shards", "ppo-lora"])
@pytest.mark.representatives("shards")
def test_a_format_1_fork_is_identical_to_a_resume(name, tmp_path, monkeypatch, fork):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "old"))
    settings = {"parallel": 1, "grading.workers": 0} | TWICE
    assert_identical(fork(name, settings), burnish.train(name, **settings))


def test_a_fork_applies_its_changes_and_outlives_its_parent(train, fork, tmp_path):
    kl = {"algorithm.kl_coef": 0.1, "algorithm.kl_target": 1, "data.val_fraction": 0.2}
    parent = train(kl | {"run.mirror": tmp_path / "mirror"})
    inherited, mirrored = parent.metrics, outcome.snapshot(tmp_path / "mirror")
    changes = {
        "reward": lambda response: -1 - len(response),
        "train.lr": 1e-4,
        "algorithm.kl_coef": 0.5,
        "rollout.max_new_tokens": 3,
    }
    run = fork(parent.dir, changes | {"train.steps": 3})
    assert outcome.snapshot(tmp_path / "mirror") == mirrored
    assert run.metrics[:2] == inherited[:2]
    assert run.metrics[2]["val/reward"] < 0 <= inherited[2]["val/reward"]
    assert (run.metrics[3]["lr"], run.metrics[3]["kl_coef"]) == (1e-4, 0.5)
    assert run.metrics[3]["kl"] > 0  # The reference is still the initial model.
    assert max(map(len, run.rollouts()["response_ids"].to_pylist())) == 3

    alone, (_, beside) = (
        read_report([run.dir], [])["runs"][0],
        read_report([parent.dir, run.dir], [])["runs"],
    )
    assert (alone["curves"]["lr"][0], beside["curves"]["lr"][0]) == ([1, 2, 3], [2, 3])
    assert f"stayed at {run.metrics[2]['val/reward']:.3g} until" in alone["verdict"]

    whole = fork(parent.dir, changes | TWICE, "whole")
    shutil.rmtree(parent.dir)
    resumed = fork(parent.dir, changes | TWICE)
    assert outcome.everything(resumed.dir)["state"] == outcome.everything(whole.dir)["state"]


def test_forks_read_each_task_once_whatever_their_batch_size_and_mix(train, fork, tmp_path):
    a, b, c = (write_tasks(tmp_path / f"{n}.jsonl", range(n, n + 12)) for n in (0, 20, 40))
    small = {"rollout.max_new_tokens": 1, "data.val_fraction": 0}
    first = train(small, data=[{"path": a, "weight": 2}, {"path": b, "weight": 1}])
    second = fork(first.dir, {"rollout.prompts_per_step": 5, "train.steps": 3}, "second")
    assert prompts(first) + prompts(second) == prompts(
        train(
            small | {"rollout.prompts_per_step": 11, "train.steps": 1, "run.dir": tmp_path / "one"},
            data=[{"path": a, "weight": 2}, {"path": b, "weight": 1}],
        )
    )
    third = fork(second.dir, {"data": [c, b, a], "train.steps": 5}, "third")
    fourth = fork(third.dir, {"run.seed": 1, "rollout.prompts_per_step": 17, "train.steps": 6})
    read = [prompt for run in (first, second, third, fourth) for prompt in prompts(run)]
    assert (len(read), len(set(read[:36]))) == (38, 36)
    assert Counter(Counter(read).values()) == {1: 34, 2: 2}


def test_a_fork_warns_of_held_out_tasks_and_of_data_that_is_gone(train, fork, tmp_path, capfd):
    tasks, val = write_tasks(tmp_path / "a.jsonl", range(9)), write_tasks(tmp_path / "b.jsonl", [0])
    parent = train({"data.val": val, "train.steps": 1}, data=tasks)
    fork(parent.dir, {"data.val": write_tasks(tmp_path / "c.jsonl", [1, 2]), "train.steps": 2})
    errors = " ".join(capfd.readouterr().err.split())
    assert "The fork trains on 1 tasks that" in errors
    assert "2 of the fork's held-out tasks are in the training data" in errors
    write_tasks(tmp_path / "a.jsonl", range(10))
    fork(parent.dir, {"train.steps": 2}, "other")
    assert "starts at the beginning of its data" in capfd.readouterr().err


def test_a_fork_of_edited_rows_says_what_it_repeats(train, fork, capfd):
    rows, more = [{"prompt": f"task {n}"} for n in range(4)], [{"prompt": "new"}]
    parent = train({"train.steps": 1, "data.val_fraction": 0}, data=rows)
    fork(parent, {"data": rows + more, "train.steps": 2})
    assert "will repeat any of the 3 prompts" in " ".join(capfd.readouterr().err.split())
    added = fork(parent, {"data": [{"path": rows}, {"path": more}], "train.steps": 2}, "added")
    assert len({*prompts(parent), *prompts(added)[:2]}) == 5


def test_a_fork_drops_null_sections_and_inherited_keys_without_effect(tmp_path):
    hooks = {"task_sampler": "a.py:choose", "callbacks.on_save": "a.py:stop"}
    stored = load_config(None, hooks | {"train.warmup_steps": 2, "grading.workers": 3})
    (tmp_path / "run.json").write_text(f'{{"settings": {stored.model_dump_json()}}}')

    def load(*arguments):
        return load_config(None, parse_overrides([f"run.fork_from={tmp_path}", *arguments]))

    assert (load().callbacks, load().task_sampler) == (stored.callbacks, stored.task_sampler)
    reset = load("task_sampler=null", "callbacks=null")
    assert (reset.task_sampler.name, reset.callbacks.by_event) == (None, {})
    assert reset.train == stored.train
    assert load("train.schedule=a.py:rate").train.warmup_steps == 0
    assert load("algorithm=sft").reward == ()
    with pytest.raises(UserError, match="`grading.workers` would do nothing"):
        load("algorithm=sft", "grading.workers=3")


def test_what_cannot_change_is_refused(train, fork, tiny_model, tasks_file, monkeypatch):
    parent = train({"model.lora.rank": 2, "train.steps": 1})
    with pytest.raises(UserError, match="the weights of `model.name` differ"):
        fork(parent.dir, {"model": tiny_model(seed=1)} | TWICE)

    monkeypatch.setattr(local, "load_models", None)
    for settings, message in [
        ({"model.lora.rank": 4}, "would not fit: `model.lora.rank` was 2, and is now 4"),
        ({"train.optimizer": "sgd"}, "would not fit: `train.optimizer`"),
        ({"algorithm": "ppo"}, "needs a critic"),
        ({"train.steps": 1}, "starts after step 1"),
    ]:
        with pytest.raises(UserError, match=message):
            fork(parent.dir, TWICE | settings)
    with pytest.raises(UserError, match="never writes to its parent"):
        fork(parent.checkpoints[1], TWICE, "run")
    with pytest.raises(UserError, match="has step-000001"):
        fork(parent.dir / "checkpoints/step-000007", TWICE)

    with pytest.raises(UserError, match=f"`train.lr`.*run.fork_from={parent.dir}"):
        train({"model.lora.rank": 2, "train.lr": 1})
    tasks_file.write_text(tasks_file.read_text().replace("what", "how"))
    with pytest.raises(UserError, match="`data.train` have changed.*run.fork_from="):
        train({"model.lora.rank": 2})
