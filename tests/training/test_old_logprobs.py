"""The ratio and a KL in the reward use the learner's own old log-probs, not the sampler's."""

import pytest

from tests.support import stock

UNCHANGED_WEIGHTS = {"train.lr": 0, "train.steps": 1, "rollout.prompts_per_step": 4}


@pytest.mark.parametrize("micro_batch_tokens", ["auto", 50])
@pytest.mark.parametrize("updates", [{"train.epochs": 2}, {"train.minibatches": 2}], ids=str)
def test_rounding_in_bfloat16_clips_nothing(train, updates, micro_batch_tokens):
    settings = {"model.dtype": "bfloat16", "train.micro_batch_tokens": micro_batch_tokens}
    metrics = train(UNCHANGED_WEIGHTS | settings | updates, algorithm="gspo").metrics[1]
    assert metrics["mismatch/prob_error"] > 1.001  # GSPO clips at 1.0004.
    assert metrics["clip_fraction"] == 0
    assert metrics["update_kl"] == 0


def test_the_kl_in_the_reward_is_zero_before_any_update(train):
    settings = {"model.dtype": "bfloat16", "algorithm.kl_coef": 1, "algorithm.name": "rloo"}
    run = train(UNCHANGED_WEIGHTS | settings, reward=lambda: 1)
    assert run.metrics[1]["mismatch/prob_error"] > 1.001
    assert run.metrics[1]["kl"] == 0
    assert {row["advantage"] for row in stock.rollouts(run.dir, 1)} == {0}
