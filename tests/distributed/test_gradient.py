"""One SGD step on several ranks, against stock `transformers` and against one process."""

import pytest

from burnish.launch import proxies
from tests.support import stock
from tests.support.gradient import (
    ONE_SGD_STEP,
    assert_same_offline,
    assert_same_steps,
    assert_step_is_stock,
)

pytestmark = [pytest.mark.ranks, pytest.mark.usefixtures("rank_device", "forked", "worker_pids")]

UNEVEN = {"micro_batch_tokens": 40}
"""With groups of different lengths, ranks then have different numbers of passes."""


@pytest.fixture
def assignments(monkeypatch):
    """Records the number of examples that each rank was assigned, in each call."""
    found, balance = [], proxies.balance_groups

    def record(*arguments):
        assigned = balance(*arguments)
        found.append(list(map(len, assigned)))
        return assigned

    monkeypatch.setattr(proxies, "balance_groups", record)
    return found


@pytest.mark.parametrize(("ranks", "prompts"), [(2, 3), (2, 1), (3, 4), (3, 2), (4, 5), (4, 3)])
@pytest.mark.representatives("2-1", "3-4", "4-3")
def test_uneven_work_and_a_rank_with_none(train, tiny_model, assignments, ranks, prompts):
    model = tiny_model(tie_word_embeddings=prompts % 2 == 0)
    run = train(
        {"rollout.prompts_per_step": prompts},
        model=model,
        parallel=ranks,
        train=ONE_SGD_STEP | UNEVEN,
    )
    assert len(set(assignments[0])) > 1
    assert (0 in assignments[0]) == (prompts < ranks)
    assert_step_is_stock(model, run)


@pytest.mark.parametrize(
    "parallel",
    [
        {"data": 4, "shards": 2},
        {"data": 2, "shards": 1},
        {"data": 2, "offload": "parameters"},
        {"data": 1, "offload": "parameters"},
    ],
    ids=str,
)
def test_hsdp_and_offload(train, tiny_model, parallel):
    settings = ONE_SGD_STEP | UNEVEN | {"activation_checkpointing": True}
    assert_step_is_stock(tiny_model(), train(parallel=parallel, train=settings))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_oss", "qwen3_moe", "bloom"])
def test_family(train, tiny_model, family):
    run = train(
        model=tiny_model(family), parallel=2, train=ONE_SGD_STEP | {"micro_batch_tokens": 90}
    )
    assert_step_is_stock(tiny_model(family), run)


def test_a_model_with_more_layers_than_the_start_up_check_runs(train, tiny_model):
    model = tiny_model("deepseek_v3", num_hidden_layers=5)
    assert_step_is_stock(model, train(model=model, parallel=3, train=ONE_SGD_STEP))


@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize(
    ("name", "rank"), [("ppo", None), ("grpo", 2), ("ppo", 2)], ids=["ppo", "lora", "both"]
)
@pytest.mark.representatives("ppo-2", "lora-4", "both-3")
def test_ppo_and_lora(both, tiny_model, assignments, ranks, name, rank):
    """Two steps, since a critic's and an adapter's first gradients reach only their last layers."""
    algorithm = {"name": name, "kl_coef": 0.1, "entropy_coef": 0.01}
    dotted = {"model.lora.rank": rank, "rollout.prompts_per_step": 3 if ranks != 3 else 2}
    dotted |= {"critic.lr": 0.02} if name == "ppo" else {}
    settings = ONE_SGD_STEP | UNEVEN | {"steps": 2, "lr": 0.05}
    alone, sharded = both(ranks, dotted, algorithm=algorithm, train=settings)
    batches = [x for x in assignments if sum(x) > 1]  # Skip the divergence check's one example.
    assert any(0 in assigned for assigned in batches) == (ranks > 2)
    assert_same_steps(tiny_model(), alone, sharded)


def test_clipping_minibatches_and_a_correction(both, tiny_model):
    settings = {"optimizer": "sgd", "lr": 0.5, "max_grad_norm": 0.05, "minibatches": 2, "epochs": 2}
    alone, sharded = both(2, algorithm={"correction": "token"}, train=settings)
    assert alone.metrics[1]["grad_norm"] > 0.05
    assert_same_steps(tiny_model(), alone, sharded)


def test_a_teacher(both, tiny_model):
    algorithm = {"name": "distill", "teacher": str(tiny_model("qwen2"))}
    assert_same_steps(tiny_model(), *both(2, reward=[], algorithm=algorithm, train=ONE_SGD_STEP))


def test_turns_and_a_loss_passed_from_python(both, tiny_model):
    scale = 3.0

    def loss(logprob, advantage):
        return -scale * advantage * logprob

    dotted = {"env.name": "tests.support.parts:Echo", "env.max_tokens": 90}
    runs = both(2, dotted, algorithm={"loss": loss}, train=ONE_SGD_STEP)
    assert runs[1].metrics[1]["response/turns"] > 1
    assert_same_steps(tiny_model(), *runs)


def test_equal_rewards_give_no_gradient(both):
    alone, sharded = both(2, reward=lambda: 1, train={"weight_decay": 0.1})
    assert sharded.metrics[1]["grad_norm"] == 0
    assert stock.distance(stock.weights(sharded.model_dir), stock.weights(alone.model_dir)) < 1e-6


@pytest.mark.parametrize("name", ["sft", "dpo", "reward_model"])
def test_offline_algorithms(tiny_model, tmp_path, rank_device, name):
    assert_same_offline(tiny_model(), tmp_path, name, {"data": 2}, rank_device)


@pytest.mark.parametrize("family", ["llama", "gpt2"], ids=["RMSNorm", "LayerNorm"])
@pytest.mark.usefixtures("needs_bfloat16")
def test_bfloat16_keeps_float32_masters(train, tiny_model, family):
    settings = {"model": tiny_model(family), "model.dtype": "bfloat16"}
    sharded = train(settings, parallel=2, train={"steps": 1, "lr": 1e-6})
    moved = stock.weights(sharded.model_dir) - stock.weights(tiny_model(family))
    assert moved.abs().median() == pytest.approx(1e-6, rel=0.1)
    assert sharded.metrics[1]["mismatch/prob_error"] < 1.1
