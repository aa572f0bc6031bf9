"""The training loop: what a run records, when it saves, and how it stops."""

import itertools
import json
import math
import os
import signal
import threading
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch

import burnish
from burnish.errors import OutOfMemory
from burnish.learner.torch_learner import TorchLearner
from burnish.training import loop, rl
from burnish.training.signals import SignalHandler
from tests.support import outcome, parts, stock


def test_what_the_run_folder_holds(train):
    run = train()
    names = {path.name for path in run.dir.iterdir()}
    assert names >= {"run.json", "config.yaml", "metrics.jsonl", "rollouts", "checkpoints", "model"}
    table = pq.read_table(run.dir / "rollouts/step-000001.parquet")
    assert " ".join(table.column_names) == (
        "group sample prompt_ids response_ids response_mask logprobs prompt response answer "
        "reward advantage finish "
        "graded_response task reward_input"
    )
    rows, line = table.to_pylist(), run.metrics[1]
    assert [(row["group"], row["sample"]) for row in rows] == [
        (g, s) for g in range(3) for s in range(4)
    ]
    rewards = torch.tensor([parts.hash_reward(row["response_ids"]) for row in rows]).view(3, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    assert table["advantage"].to_pylist() == pytest.approx(advantages.flatten().tolist(), abs=1e-5)
    assert line["reward/mean"] == pytest.approx(rewards.mean().item())
    assert line["time/step"] == pytest.approx(line["time/rollout"] + line["time/update"])


def test_evaluation_does_not_change_the_training(train, tasks_file, tmp_path):
    settings = {"data.val": tasks_file, "train.eval_every": 1, "eval.temperature": 1}
    evaluated = train(settings | {"run.dir": tmp_path / "evaluated"})
    assert stock.weights(evaluated.model_dir).equal(stock.weights(train().model_dir))


def test_the_seed_changes_the_order_and_the_samples(train, tmp_path):
    first, second = (
        stock.rollouts(train({"run.seed": seed, "run.dir": tmp_path / str(seed)}).dir, 1)
        for seed in (0, 1)
    )
    for column in ("prompt", "response_ids"):
        assert [row[column] for row in first] != [row[column] for row in second]


@pytest.mark.parametrize(
    "settings", [{"reward": lambda: 0.1}, {"reward": lambda: None}, {"rollout.temperature": 0}]
)
def test_flat_groups_are_not_trained_but_the_mismatch_is_measured(
    train, tiny_model, monkeypatch, settings
):
    monkeypatch.setattr(torch.Tensor, "backward", lambda _: pytest.fail("a backward pass ran"))
    run = train(settings)
    assert stock.weights(run.model_dir).equal(stock.weights(tiny_model()))
    line = run.metrics[2]
    assert (line["loss"], line["grad_norm"], line["reward/flat_groups"]) == (0, 0, 1)
    assert 1 <= line["mismatch/prob_error"] < 1.001
    assert line["entropy"] > 0


def test_the_mismatch_shows_a_sampler_that_disagrees(train, monkeypatch):
    original = TorchLearner.update

    def drifted(learner, *arguments):
        dict(learner.weights())["model.norm.weight"].data.mul_(1.5)
        return original(learner, *arguments)

    monkeypatch.setattr(TorchLearner, "update", drifted)
    assert train().metrics[1]["mismatch/prob_error"] > 1.1


@pytest.mark.parametrize(
    ("fault", "message"), [("1 / 0", "ZeroDivisionError"), ("math.nan", "returned nan")]
)
def test_a_broken_reward_saves_the_run_and_resumes_once_fixed(
    train, tmp_path, capsys, fault, message
):
    file = tmp_path / "own.py"
    source = (
        "import itertools, math\nfrom tests.support.parts import hash_reward\n"
        "calls = itertools.count()\ndef score(response_ids):\n    return {}\n"
    )
    settings = {"reward": f"{file}:score", "train.steps": 4}
    file.write_text(source.format(f"hash_reward(response_ids) if next(calls) < 24 else {fault}"))
    with pytest.raises(burnish.UserError, match=f"12 of 12 .*tasks.jsonl, line .*{message}"):
        train(settings)
    assert outcome.saved_steps(tmp_path / "run") == [2]

    file.write_text(source.format("hash_reward(response_ids)"))
    fixed = train(settings)
    assert "has changed since this run last started" in capsys.readouterr().err
    whole = train(settings | {"run.dir": tmp_path / "whole"})
    assert outcome.everything(fixed.dir) == outcome.everything(whole.dir)


def test_a_few_failures_are_counted_and_left_out(train, capsys):
    results = iter([1, 0, math.nan, 1] * 3)
    run = train({"train.steps": 1}, reward=lambda: {"reward": next(results), "mean": 5})
    assert "Grading failed on 3 of 12 responses" in capsys.readouterr().err
    line = run.metrics[1]
    assert (line["reward/failed"], line["reward/extra/mean"]) == (3, 5)
    assert line["reward/mean"] == pytest.approx(2 / 3)
    assert [(r["reward"], r["advantage"]) for r in stock.rollouts(run.dir, 1)][2] == (None, 0)


def test_non_finite_gradients_stop_the_run_with_its_weights_intact(
    train, tiny_model, tmp_path, monkeypatch
):
    healthy = rl.policy_loss

    def poisoned(*arguments, **options):
        terms = healthy(*arguments, **options)
        return terms._replace(loss=terms.loss * math.nan)

    monkeypatch.setattr(rl, "policy_loss", poisoned)
    with pytest.raises(burnish.BurnishError, match="No gradient has been finite for 3 steps"):
        train({"train.steps": 9})
    assert stock.weights(tmp_path / "run/checkpoints/step-000003").equal(
        stock.weights(tiny_model())
    )
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (last["grad_norm"], last["skipped_updates"]) == (None, 1)


def test_the_skipped_updates_of_the_policy_and_the_critic_are_counted_apart(train, monkeypatch):
    healthy, calls = TorchLearner.update, itertools.count()

    def update(self, examples, loss, lr):
        # A step has two updates of the policy, and then two of the critic. Each model skips its
        # second one, and from step 4 on the critic skips both.
        step, index = divmod(next(calls), 4)
        is_skipped = index % 2 or (step >= 3 and index == 2)
        return replace(healthy(self, examples, loss, lr), applied=not is_skipped)

    monkeypatch.setattr(TorchLearner, "update", update)
    with pytest.raises(burnish.BurnishError, match=r"of the critic .* a lower `critic\.lr`"):
        train({"algorithm": "ppo", "train.steps": 9, "train.minibatches": 2, "train.epochs": 1})
    assert next(calls) == 6 * 4


def test_training_in_a_thread_with_a_reward_that_has_no_source_file(train):
    cell, runs = {"__name__": "__main__"}, []
    exec("async def reward(response, answer): return len(response) + answer", cell)
    thread = threading.Thread(
        target=lambda: runs.append(train(reward=[cell["reward"], lambda: 100]))
    )
    thread.start()
    thread.join()
    rows = stock.rollouts(runs[0].dir, 1)
    assert [r["reward"] for r in rows] == [
        len(r["response"]) + int(r["answer"]) + 100 for r in rows
    ]


def test_a_run_restores_signal_handlers_and_torch_settings(train):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()

    before = state()
    train()
    assert state() == before


def test_a_cache_too_small_for_one_sequence_is_refused(train):
    with pytest.raises(burnish.UserError, match="`rollout.cache_tokens` is 20"):
        train({"rollout.cache_tokens": 20})


def test_running_out_of_memory_between_two_updates_saves_nothing(train, tmp_path, monkeypatch):
    calls = itertools.count(1)

    def mean_importance_weight(*_):
        if next(calls) == 4:  # This is before the second update of step 2.
            raise OutOfMemory("There is no memory.")
        return 1.0

    monkeypatch.setattr(rl, "mean_importance_weight", mean_importance_weight)
    with pytest.raises(burnish.BurnishError, match="no memory"):
        train({"train.steps": 3, "train.minibatches": 2, "algorithm.bypass_mode": True})
    assert outcome.saved_steps(tmp_path / "run") == []


def test_ctrl_c_while_stopping_for_sigterm_still_exits_with_143():
    def stop_twice(signals):
        try:
            with signals.stoppable():
                signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(SystemExit, match="143"), SignalHandler() as signals:
        stop_twice(signals)


@pytest.mark.parametrize(("failing", "saved"), [(5, [2]), (6, [])])
def test_running_out_of_memory_saves_only_a_whole_step(
    train, tmp_path, monkeypatch, failing, saved
):
    original, calls = torch.Tensor.backward, itertools.count(1)

    def backward(loss):
        if next(calls) >= failing:
            raise torch.OutOfMemoryError
        original(loss)

    settings = {"train.steps": 4, "train.minibatches": 2}
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "backward", backward)
        with pytest.raises(burnish.BurnishError, match="out of memory, even for one sequence"):
            train(settings)
    assert outcome.saved_steps(tmp_path / "run") == saved
    whole = train(settings | {"run.dir": tmp_path / "whole"})
    assert outcome.everything(train(settings).dir) == outcome.everything(whole.dir)


def test_diverged_weights_are_not_saved(train, tmp_path):
    with pytest.raises(burnish.BurnishError, match="no longer finite"):
        train(train={"optimizer": "sgd", "lr": 1e38, "max_grad_norm": None})
    assert outcome.saved_steps(tmp_path / "run") == []


def test_the_weights_of_a_step_are_checked_only_once(train, monkeypatch):
    checked, evaluate = [], rl.RLTrainer.evaluate

    def interrupted(trainer, step):
        if step:
            raise KeyboardInterrupt
        return evaluate(trainer, step)

    monkeypatch.setattr(loop, "check_weights", lambda _, step: checked.append(step))
    with monkeypatch.context() as patch:
        patch.setattr(rl.RLTrainer, "evaluate", interrupted)
        with pytest.raises(KeyboardInterrupt):
            train({"train.steps": 1})
    assert checked == [1]
    train({"train.steps": 1})  # This exports the model, so it checks the restored weights.
    train({"train.steps": 1})
    assert checked == [1, 1]


def test_a_worker_that_a_reward_forks_can_be_terminated(train):
    def reward():
        if (worker := os.fork()) == 0:
            os._exit(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
        return os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])

    settings = {"train.steps": 1, "rollout.prompts_per_step": 1}
    assert train(settings, reward=reward).metrics[1]["reward/mean"] == 1


def test_a_reward_that_returns_none_shows_in_the_progress(train, capsys):
    results = itertools.cycle([1, None])
    train(reward=lambda: next(results))
    assert "reward 1.000 (6 not graded, every group flat)" in capsys.readouterr().err


def test_gradients_being_off_in_the_caller_does_not_matter(train):
    with torch.no_grad():
        assert train().metrics[1]["grad_norm"] > 0


def test_a_reward_can_see_the_prompt_as_the_model_did(train):
    run = train(
        reward=lambda prompt, prompt_text: prompt_text == f"<s><user>{prompt}</s><assistant>"
    )
    assert run.metrics[1]["reward/mean"] == 1
