"""Each preset teaches a tiny model to say `a`, and would not with its advantages negated."""

import pytest
import torch

from burnish.training import rl
from tests.support import parts, tiny

CASES = {
    **{name: {"algorithm": name} for name in "grpo dr_grpo gspo cispo rloo".split()},
    "dapo": {"algorithm": "dapo", "algorithm.overlong_penalty": 0.1},  # the best answer is long
    "reinforce_pp": {"algorithm": "reinforce_pp"},
    "remax": {"algorithm": "remax"},
    "ppo": {"algorithm": "ppo", "critic.lr": 3e-3},
    "distill": {"algorithm": "distill"},
    "lora": {"model.lora.rank": 4, "train.lr": 3e-2},
}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Whatever it reads, `a` is its most likely token by far."""
    folder = tiny.save_model(tmp_path_factory.mktemp("teacher"), "phi")
    module = tiny.make_module("phi")
    with torch.no_grad():
        module.lm_head.weight.zero_()
        module.lm_head.bias[tiny.VOCABULARY.index("a")] = 8
    module.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def gain(train, tmp_path, teacher):
    def call(case):
        val = parts.write_jsonl(
            tmp_path / "val.jsonl", [{"prompt": f"is {n} odd?"} for n in range(16)]
        )
        settings = {"data.val": val, "eval.temperature": 1, "train.eval_every": 0}
        settings |= {"rollout.samples_per_prompt": 8, "rollout.max_new_tokens": 8}
        settings |= {"train.steps": 24, "train.save_every": 0, "train.lr": 1e-2}
        settings |= {"algorithm.teacher": teacher} if case == "distill" else {}
        run = train(settings | CASES[case], reward=lambda response: response.count("a") / 8)
        return run.metrics[-1]["val/reward"] - run.metrics[0]["val/reward"]

    return call


@pytest.mark.parametrize("case", CASES)
@pytest.mark.representatives("grpo", "dapo", "reinforce_pp", "remax", "ppo", "distill", "lora")
def test_each_algorithm_learns(gain, case):
    assert gain(case) > 0.5


@pytest.mark.parametrize("case", CASES)
@pytest.mark.representatives("grpo", "ppo", "distill", "lora")
def test_no_algorithm_learns_with_negated_advantages(gain, monkeypatch, case):
    original = rl.compute_advantages

    def flipped(*arguments):
        scored, metrics = original(*arguments)
        for item in scored:
            item.advantage = -item.advantage
        return scored, metrics

    monkeypatch.setattr(rl, "compute_advantages", flipped)
    assert gain(case) < 0.05
