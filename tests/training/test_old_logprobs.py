"""The ratio and a KL in the reward use the learner's own old log-probs, not the sampler's."""

import pytest
import torch

from tests.support import parts, stock
from tests.support.gradient import ONE_SGD_STEP

UNCHANGED_WEIGHTS = {"train.lr": 0, "train.steps": 1, "rollout.prompts_per_step": 4}
# On so small a model, the C kernels' sampler and learner would round alike.
ROUNDED = {"model.dtype": "bfloat16", "model.kernels": "plain"}


@pytest.mark.parametrize("micro_batch_tokens", ["auto", 50])
@pytest.mark.parametrize("updates", [{"train.epochs": 2}, {"train.minibatches": 2}], ids=str)
def test_rounding_in_bfloat16_clips_nothing(train, updates, micro_batch_tokens):
    settings = ROUNDED | {"train.micro_batch_tokens": micro_batch_tokens}
    metrics = train(UNCHANGED_WEIGHTS | settings | updates, algorithm="gspo").metrics[1]
    assert metrics["mismatch/prob_error"] > 1.001  # GSPO clips at 1.0004.
    assert metrics["clip_fraction"] == 0
    assert metrics["update_kl"] == 0


def test_the_kl_in_the_reward_is_zero_before_any_update(train):
    settings = ROUNDED | {"algorithm.kl_coef": 1, "algorithm.name": "rloo"}
    run = train(UNCHANGED_WEIGHTS | settings, reward=lambda: 1)
    assert run.metrics[1]["mismatch/prob_error"] > 1.001
    assert run.metrics[1]["kl"] == 0
    assert {row["advantage"] for row in stock.rollouts(run.dir, 1)} == {0}


def test_update_kl_is_a_mean_over_the_trained_tokens(train, tiny_model, tmp_path):
    def reward(response_ids, answer):
        return 1 if answer == 0 else parts.hash_reward(response_ids)

    def run(epochs):
        settings = {"data.shuffle": False, "run.dir": tmp_path / f"epochs-{epochs}"}
        return train(settings, reward=reward, train=ONE_SGD_STEP | {"lr": 0.1, "epochs": epochs})

    once, twice = run(1), run(2)
    rows = stock.rollouts(twice.dir, 1)
    trained = [(row["prompt_ids"], row["response_ids"]) for row in rows if row["advantage"]]
    assert 0 < len(trained) < len(rows)
    old, new = stock.load(tiny_model()), stock.load(once.model_dir)
    gap = torch.cat([stock.logprobs(new, *ids) - stock.logprobs(old, *ids) for ids in trained])
    expected = (gap.expm1() - gap).mean().item() / 2  # The first of the two updates measures 0.
    assert twice.metrics[1]["update_kl"] == pytest.approx(expected, rel=1e-3)
