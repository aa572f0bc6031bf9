"""Whole runs of several turns, against stock `transformers`."""

import statistics
from collections import defaultdict

import pytest
import torch

from burnish import Env, Step
from burnish.inference.model_runner import ModelRunner
from tests.support import parts, stock, tiny

ONE_SGD_STEP = {
    "train.steps": 1,
    "train.optimizer": "sgd",
    "train.lr": 1,
    "train.max_grad_norm": None,
}
FORGETFUL = tiny.TEMPLATE.replace(
    "m.content", "m.content[1:] if m.role == 'assistant' else m.content"
)


class Chat(Env):
    """Its observations, rewards and length all depend on what is said."""

    def step(self, response):
        reward = parts.hash_reward(response.encode())
        return Step(f"why {response[::-1] * 2}?", reward, done=reward > 0.85)


@pytest.fixture
def talk(train):
    def call(changes=None, **sections):
        settings = {"reward": [], "rollout.max_new_tokens": 20, "env.max_turns": 3}
        return train(settings | (changes or {}), **{"env": Chat} | sections)

    return call


def stock_loss(model, rows):
    """Each row alone. The rows of a split episode share its advantage."""
    rewards = defaultdict(dict)
    for row in rows:
        rewards[row["group"]][row["sample"]] = row["reward"]
    total = 0
    for row in rows:
        group, mask = list(rewards[row["group"]].values()), torch.tensor(row["response_mask"]) > 0
        advantage = (row["reward"] - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)
        logprobs = stock.logprobs(model, row["prompt_ids"], row["response_ids"])[mask]
        torch.testing.assert_close(
            logprobs, torch.tensor(row["logprobs"])[mask], rtol=1e-5, atol=5e-5
        )
        total -= advantage * logprobs.sum()
    return total / sum(sum(row["response_mask"]) for row in rows)


def assert_stock_gradient(folder, run):
    model, rows = stock.load(folder), stock.rollouts(run.dir, 1)
    ours = stock.weights(folder) - stock.weights(run.model_dir)
    assert stock.distance(ours, stock.gradient(model, stock_loss(model, rows))) < 1e-4
    assert run.metrics[1]["tokens/generated"] == sum(sum(row["response_mask"]) for row in rows)
    assert run.metrics[1]["mismatch/prob_error"] < 1.0001
    assert run.metrics[1]["response/turns"] > 1.5
    return rows


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"model.kernels": "plain", "train.micro_batch_tokens": 1}),
        ("llama", {"rollout.cache_tokens": 400, "env.max_tokens": 400, "env.concurrency": 5}),
        ("llama", {"rollout.stop": ["a", "b"], "rollout.reuse_tokens": 300}),
        *(
            (family, {})
            for family in ("gemma2", "gpt_oss", "deepseek_v3", "llama4", "lfm2", "bloom")
        ),
    ],
)
def test_only_sampled_tokens_are_trained(talk, tiny_model, family, changes):
    run = talk(ONE_SGD_STEP | changes, model=str(tiny_model(family)))
    rows = assert_stock_gradient(tiny_model(family), run)
    assert len(rows) == 12
    assert any(0 in row["response_mask"] for row in rows)


def test_a_template_that_rewrites_history_trains_each_token_once(talk, tmp_path):
    folder = tiny.save_model(tmp_path / "model", tokenizer=tiny.make_tokenizer(FORGETFUL))
    run = talk(ONE_SGD_STEP, model=str(folder))
    assert len(assert_stock_gradient(folder, run)) > 20
    assert run.metrics[1]["response/split"] > 0.5


def test_no_token_of_an_episode_is_run_twice(talk, monkeypatch):
    counted, run_batch = [], ModelRunner.run

    def counting(runner, batch):
        if batch.sampled[0].request.concurrent_episodes:  # Start-up checks also run batches.
            counted.extend(span.size for span in batch.spans)
        return run_batch(runner, batch)

    monkeypatch.setattr(ModelRunner, "run", counting)
    run = talk({"train.steps": 1, "rollout.prompts_per_step": 1, "rollout.max_new_tokens": 100})
    rows = stock.rollouts(run.dir, 1)
    sequences = [(*row["prompt_ids"], *row["response_ids"][:-1]) for row in rows]
    distinct = {tokens[: n + 1] for tokens in sequences for n in range(len(tokens))}
    assert len(distinct) <= sum(counted) <= len(distinct) + len(rows)  # Replies may start alike.
    assert run.metrics[1]["reused_products"] > 0.9


def test_episodes_are_the_same_after_a_resume_or_with_little_memory(talk, tmp_path, monkeypatch):
    whole = talk({"train.steps": 3, "run.dir": tmp_path / "whole"})
    talk({"train.steps": 1})
    resumed = talk({"train.steps": 3})
    assert torch.equal(stock.weights(resumed.model_dir), stock.weights(whole.model_dir))

    run_batch, calls = ModelRunner.run, iter(range(10**6))

    def failing(runner, batch):
        if batch.sampled[0].request.concurrent_episodes and next(calls) in (15, 25):
            raise torch.OutOfMemoryError
        return run_batch(runner, batch)

    monkeypatch.setattr(ModelRunner, "run", failing)
    short = talk({"train.steps": 1, "run.dir": tmp_path / "short"})
    assert next(calls) > 25
    tokens = [[row["response_ids"] for row in stock.rollouts(r.dir, 1)] for r in (short, whole)]
    assert tokens[0] == tokens[1]


def test_episodes_that_crash_at_once_are_rows_with_no_tokens(talk):
    class Fragile(Chat):
        def reset(self, answer):
            return f"{1 / answer}"

    run = talk({"data.shuffle": False, "train.steps": 1}, env=Fragile)
    rows = stock.rollouts(run.dir, 1)
    assert [(r["finish"], r["reward"], r["response_ids"]) for r in rows[:4]] == [
        ("error", None, [])
    ] * 4
    line = run.metrics[1]
    assert (line["reward/failed"], line["response/crashed"]) == (4, pytest.approx(1 / 3))
    assert line["grad_norm"] > 0


def test_the_game_needs_no_data(command, tiny_model):
    settings = ["train.steps=1", "rollout.max_new_tokens=8", "data.val_fraction=0.002"]
    status, out, _ = command("train", f"model={tiny_model()}", "env=guess", *settings)
    assert (status, "Held-out score" in out) == (0, True)
