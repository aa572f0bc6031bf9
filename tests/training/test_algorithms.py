"""End-to-end runs of each algorithm and option."""

import functools
import itertools
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from burnish import UserError
from burnish.algorithms.critic import ValueSignals, value_loss
from burnish.config.algorithm import OFFLINE, PRESETS, AlgorithmConfig, CriticConfig
from burnish.config.load import dump_config, load_config
from burnish.inference import engine
from burnish.model.value_head import build_critic
from burnish.types import Example
from tests.rollout.test_turns import Chat
from tests.support import outcome, parts, stock, tiny

RL = [name for name in PRESETS if name not in OFFLINE]
SGD = {"train.optimizer": "sgd", "train.lr": 0.3, "train.max_grad_norm": None}
BYPASS = {
    "algorithm.bypass_mode": True,
    "algorithm.correction": "sequence",
    "algorithm.correction_normalize": True,
}
ADAPTIVE = {"algorithm.kl_coef": 0.1, "algorithm.kl_target": 1e-3, "algorithm.kl_horizon": 20}


@pytest.fixture
def run_of(train, tmp_path, tiny_model):
    """Each call has a folder of its own, unless it names one."""
    folders = itertools.count()

    def call(name, changes=None, **sections):
        settings = {"algorithm.name": name, "run.dir": tmp_path / str(next(folders))}
        settings |= changes or {}
        if settings["algorithm.name"] == "distill":
            settings.setdefault("algorithm.teacher", str(tiny_model("qwen3")))
        return train(settings, **sections)

    return call


@pytest.fixture
def skewed(monkeypatch):
    """A sampler whose log-probs are off, so that a correction has something to correct."""
    sample_tokens = engine.sample_tokens

    def wrong(*arguments):
        tokens, logprobs = sample_tokens(*arguments)
        return engine.SampledTokens(tokens, logprobs + (tokens % 3 - 1) * 0.6)

    monkeypatch.setattr(engine, "sample_tokens", wrong)


def moved(run, tiny_model):
    return stock.weights(run.model_dir) - stock.weights(tiny_model())


def coarse(response_ids):
    """Many groups are flat."""
    return parts.hash_reward(response_ids) > 0.75


def with_accuracy(response_ids):
    return {"reward": parts.hash_reward(response_ids), "acc": coarse(response_ids)}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in RL),
        ("gspo", {"algorithm.clip_low": 0.2, "algorithm.clip_high": 0.2, "env": Chat}),
        ("ppo", {"algorithm.kl_coef": 0.1, "critic.lr": 0.1, "env": Chat, "model.lora.rank": 2}),
        ("grpo", {"algorithm.correction": "sequence", "algorithm.entropy_coef": 0.1}),
        ("gpg", BYPASS | {"algorithm.rejection": {"seq_mean_k3": 0.15}}),
    ],
)
@pytest.mark.representatives("dapo-*", "gspo-*", "cispo-*", "gmpo-*", "gpg-*", "ppo-*", "grpo-*17")
def test_the_micro_batch_size_does_not_change_the_update(run_of, tiny_model, skewed, name, changes):
    settings = SGD | changes | {"train.steps": 1, "train.epochs": 2}
    whole, apart = (run_of(name, settings | {"train.micro_batch_tokens": n}) for n in (10_000, 1))
    assert stock.distance(moved(apart, tiny_model), moved(whole, tiny_model)) < 1e-4
    first, second = (outcome.metrics(run.dir)[1] for run in (whole, apart))
    assert first["grad_norm"] > 0
    assert first | {"reused_products": 0} == pytest.approx(
        second | {"reused_products": 0}, rel=1e-4, abs=1e-6
    )


@pytest.mark.parametrize("micro_batch", [1, 100])
def test_the_critics_loss_is_a_token_mean_for_any_split(micro_batch):
    learner = parts.make_learner(build_critic(parts.make_network()), micro_batch)
    examples = [
        Example(
            [parts.make_trajectory(response=[9] * n)],
            ValueSignals(*(torch.full((n,), x) for x in (0.25, target, 0.0))),
        )
        for n, target in ((1, 1.0), (3, 2.0))
    ]
    assert (
        learner.update(examples, functools.partial(value_loss, clip=None), 0).metrics["loss"]
        == 1.625
    )


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *((name, {}) for name in RL if name != "dapo"),
        ("dapo", {"reward": coarse}),
        ("ppo", ADAPTIVE | {"critic.warmup_steps": 1, "critic.lr": 1e-2, "train.minibatches": 2}),
        ("ppo", ADAPTIVE | {"model.lora.rank": 2, "critic.lr": 1e-2}),
        ("grpo", ADAPTIVE | {"model.lora.rank": 2}),
    ],
)
@pytest.mark.representatives("remax-*", "distill-*", "dapo-*", "ppo-*", "grpo-*")
def test_a_resume_is_bit_identical(run_of, tmp_path, name, changes):
    whole = run_of(name, changes | {"train.steps": 4})
    for steps in (2, 4):
        resumed = run_of(name, changes | {"train.steps": steps, "run.dir": tmp_path / "resumed"})
    assert outcome.everything(resumed.dir) == outcome.everything(whole.dir)
    if "algorithm.kl_target" in changes:
        assert len({line["kl_coef"] for line in whole.metrics[2:]}) == 3
    if name == "dapo":
        assert sum(line["sampling/rounds"] for line in whole.metrics[1:3]) > 2


KL = {"algorithm.kl_coef": 0.5}
CORRECTED = {"algorithm.correction": "token"}
PPO = {"algorithm.name": "ppo", "critic.lr": 0.1, "algorithm.lam": 0.9}
OPTIONS = [
    ("algorithm.estimator", "returns", {}),
    ("algorithm.loss", "gspo", {}),
    ("algorithm.aggregation", "sequence_mean", {}),
    ("algorithm.leave_one_out", True, {}),
    ("algorithm.scale", False, {}),
    ("algorithm.whiten", True, {}),
    ("algorithm.whiten_over", "responses", {"algorithm.whiten": True}),
    ("algorithm.rescale_by", "mixed_groups", {"reward": coarse}),
    ("algorithm.reward_weights", {"acc": 1}, {"reward": with_accuracy, "algorithm.name": "gdpo"}),
    ("algorithm.tau_pos", 5, {"algorithm.name": "sapo"}),
    ("algorithm.tau_neg", 5, {"algorithm.name": "sapo"}),
    ("algorithm.regularizer_aggregation", "sequence_sum", KL),
    ("algorithm.correction_normalize", True, CORRECTED),
    ("algorithm.rejection", {"token_k1": 1.5}, {}),
    ("algorithm.bypass_mode", True, {}),
    ("algorithm.teacher_clamp", 0.01, {"algorithm.name": "distill"}),
    ("algorithm.clip_low", 0.01, {}),
    ("algorithm.clip_high", 0.01, {}),
    ("algorithm.dual_clip", 1.3, {}),
    ("algorithm.entropy_coef", 0.1, {}),
    ("algorithm.mask_truncated", True, {}),
    ("algorithm.overlong_buffer", 4, {}),
    ("algorithm.overlong_penalty", 3, {"algorithm.overlong_buffer": 4}),
    ("algorithm.dynamic_sampling", True, {"reward": coarse}),
    (
        "algorithm.dynamic_metric",
        "acc",
        {"reward": with_accuracy, "algorithm.dynamic_sampling": True},
    ),
    ("algorithm.max_rounds", 1, {"reward": coarse, "algorithm.dynamic_sampling": True}),
    ("algorithm.kl_coef", 0.5, {}),
    ("algorithm.kl_in", "reward", KL),
    ("algorithm.kl_estimator", "k2", KL),
    ("algorithm.kl_clamp", 1e-3, KL),
    ("algorithm.kl_target", 1e-4, KL | {"train.lr": 1}),
    ("algorithm.kl_horizon", 10, KL | {"algorithm.kl_target": 1e-4}),
    ("algorithm.correction", "token", {}),
    ("algorithm.correction_mode", "mask", CORRECTED | {"algorithm.correction_cap": 1.5}),
    ("algorithm.correction_cap", 1.5, CORRECTED),
    ("algorithm.gamma", 0.9, PPO),
    ("algorithm.lam", 0.5, PPO),
    ("algorithm.step_rewards", "turn", PPO | {"env": "tests.support.parts:Echo"}),
    ("critic.lr", 0.01, PPO),
    ("critic.warmup_steps", 1, PPO),
    ("critic.value_clip", 1e-3, PPO),
    ("model.lora.rank", 2, {}),
    ("model.lora.alpha", 1, {"model.lora.rank": 2}),
    ("model.lora.targets", ["v_proj"], {"model.lora.rank": 2}),
]


@pytest.fixture(scope="module")
def baselines():
    """The weight change without the option under test, which many cases have in common."""
    return {}


@pytest.mark.parametrize(("key", "value", "others"), OPTIONS, ids=[key for key, *_ in OPTIONS])
def test_each_option_changes_the_weights(run_of, tiny_model, skewed, baselines, key, value, others):
    settings = SGD | {"train.epochs": 2} | others
    if repr(others) not in baselines:
        baselines[repr(others)] = moved(run_of("grpo", settings), tiny_model)
    changed = moved(run_of("grpo", settings | {key: value}), tiny_model)
    assert stock.distance(changed, baselines[repr(others)]) > 1e-5


def test_gdpo_takes_each_rewards_weight(run_of):
    def rewards(weight):
        return [{"name": parts.hash_reward, "weight": weight}, {"name": coarse}]

    given = {"algorithm.reward_weights": {"hash_reward": -2, "coarse": 1}, "reward": rewards(1)}
    runs = [run_of("gdpo", x | {"train.steps": 1}) for x in (given, {"reward": rewards(-2)})]
    assert torch.equal(*(stock.weights(run.model_dir) for run in runs))


def test_a_config_stored_before_a_key_was_added_takes_another_preset():
    stored = Path(__file__).parents[1] / "runs/format-2/run/config.yaml"
    assert load_config(str(stored), {"algorithm.name": "gmpo"}).algorithm.loss == "gmpo"


def test_the_option_cases_cover_every_option():
    keys = {f"algorithm.{name}" for name in AlgorithmConfig.model_fields}
    keys |= {f"critic.{name}" for name in CriticConfig.model_fields}
    elsewhere = {f"algorithm.{name}" for name in ("name", "options", "teacher", "beta")}
    assert keys - {key for key, *_ in OPTIONS} == elsewhere


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dapoo", {}, "Did you mean `dapo`"),
        ("grpo", {"algorithm.loss": "ppo"}, "name is unknown.*file.py:function"),
        ("grpo", {"algorithm.lam": 0.9}, "nothing with the estimator `group`, only with gae"),
        ("grpo", {"critic.lr": 1e-3}, "`critic.lr` would do nothing"),
        ("ppo", {"algorithm.leave_one_out": True}, "only with group"),
        ("grpo", {"algorithm.kl_target": 0.1}, "without an `algorithm.kl_coef`"),
        ("grpo", {"algorithm.correction_cap": 3}, "without an `algorithm.correction`"),
        ("grpo", {"algorithm.beta": 0.04}, "the KL's weight is `algorithm.kl_coef`"),
        ("grpo", {"algorithm.overlong_buffer": 13}, "must not exceed `rollout.max_new_tokens`"),
        ("grpo", {"algorithm.dual_clip": 1.1}, "must be above 1 \\+"),
        ("cispo", {"algorithm.dual_clip": 9}, "nothing with the loss `cispo`"),
        ("sapo", {"algorithm.clip_high": 0.3}, "nothing with the loss `sapo`"),
        ("grpo", {"algorithm.rejection": {"seq_max_k1": 2}}, "`seq_max_k1` is unknown"),
        ("grpo", {"algorithm.rejection": {"token_k1": 0.5}}, "above 1, or .lower, upper"),
        ("grpo", {"algorithm.reward_weights": {"acc": 1}}, "takes no `reward_scores`"),
        ("gdpo", {"algorithm.reward_weights": {"acc": 1}}, "names `acc`, but this step has only"),
        ("gdpo", {"algorithm.overlong_buffer": 4}, "would not see the overlong penalty"),
        (
            "grpo",
            {"algorithm.estimator": lambda reward_scores: 0, "algorithm.overlong_buffer": 4},
            "would not see the overlong penalty",
        ),
        ("gpg", {"rollout.max_lag": 1, "algorithm.correction": "none"}, "nothing would correct"),
        ("dppo", {"algorithm.correction": "token"}, "apply that ratio twice"),
        ("rloo", {"rollout.samples_per_prompt": 1}, "must be 2 or more"),
        ("remax", {"rollout.temperature": 0}, "nothing differs"),
        ("distill", {"algorithm.teacher": None}, "`algorithm.teacher`"),
        ("distill", {"rollout.top_p": 0.9}, "would keep different tokens"),
        ("distill", {"algorithm.dynamic_sampling": True}, "nothing with a teacher"),
        ("distill", {"algorithm.teacher": "./gone"}, "`algorithm.teacher`: there is no folder"),
        ("sft", {}, "would do nothing in `sft`, which samples nothing"),
    ],
)
def test_inconsistent_settings_are_rejected(run_of, name, changes, message):
    with pytest.raises(UserError, match=message):
        run_of(name, changes)


def test_a_teacher_with_another_tokenizer_is_refused(run_of, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["extra"])
    teacher = tiny.save_model(tmp_path / "teacher", tokenizer=tokenizer)
    with pytest.raises(UserError, match="has another vocabulary"):
        run_of("distill", {"algorithm.teacher": teacher})


def test_a_teacher_with_too_short_a_context_is_refused(run_of, tiny_model):
    with pytest.raises(UserError, match="`algorithm.teacher` reads 16 tokens"):
        run_of("distill", {"algorithm.teacher": tiny_model(max_position_embeddings=16)})


def test_distillation_follows_the_stock_teacher_and_needs_no_reward(run_of, tiny_model):
    run = run_of("distill", SGD | {"train.steps": 1, "train.lr": 1, "reward": []})
    student, teacher = stock.load(tiny_model()), stock.load(tiny_model("qwen3"))
    rows = [(row["prompt_ids"], row["response_ids"]) for row in stock.rollouts(run.dir, 1)]
    ours, theirs = (
        torch.cat([stock.logprobs(m, *row) for row in rows]) for m in (student, teacher)
    )
    gradient = stock.gradient(student, ((ours - theirs).detach() * ours).mean())
    assert stock.distance(-moved(run, tiny_model), gradient) < 1e-4
    assert run.metrics[1]["teacher_kl"] == pytest.approx((ours - theirs).mean().item(), rel=1e-4)
    assert run.metrics[1]["reward/failed"] == 0


def test_a_resolved_config_does_not_pin_the_old_preset_under_a_new_name(tmp_path):
    (tmp_path / "a.yaml").write_text(
        dump_config(load_config(None, {"algorithm.entropy_coef": 0.1}))
    )
    algorithm = load_config(str(tmp_path / "a.yaml"), {"algorithm": "dapo"}).algorithm
    assert (algorithm.clip_high, algorithm.entropy_coef) == (0.28, 0.1)
    (tmp_path / "a.yaml").write_text("algorithm: {name: grpo, clip_high: 0.2}")
    assert load_config(str(tmp_path / "a.yaml"), {"algorithm": "dapo"}).algorithm.clip_high == 0.2


def test_dynamic_sampling_fills_each_step_with_new_tasks(run_of):
    asked = []

    def reward(answer, response_ids):
        asked.append(answer)
        return parts.hash_reward(response_ids) if answer % 2 else 1

    run = run_of("dapo", {"data.shuffle": False, "algorithm.overlong_buffer": 4}, reward=reward)
    assert asked[::4] == [n % 10 for n in range(12)]
    rows = stock.rollouts(run.dir, 1) + stock.rollouts(run.dir, 2)
    assert [row["answer"] for row in rows[::4]] == list("135791")
    for row in rows:
        penalty = min(0, -(len(row["response_ids"]) - 8) / 4)
        assert row["reward"] == pytest.approx(parts.hash_reward(row["response_ids"]) + penalty)
    assert (run.metrics[1]["sampling/rounds"], run.metrics[1]["reward/flat_groups"]) == (2, 0.5)


def test_dynamic_sampling_is_bounded_and_reports_an_empty_batch(run_of, capsys):
    with pytest.raises(UserError, match="found no groups .* in 30 tasks.*too hard or too easy"):
        run_of("dapo", reward=lambda: 0)
    calls = itertools.count()
    run = run_of("dapo", {"algorithm.max_rounds": 2}, reward=lambda: min(next(calls), 12))
    assert "Step 2: Dynamic sampling found no groups" in capsys.readouterr().err
    assert (run.metrics[2]["sampling/kept"], run.metrics[2]["grad_norm"]) == (0, 0)


def test_during_warm_up_only_the_critic_learns_and_it_is_in_the_checkpoint(run_of, tiny_model):
    settings = {"critic.warmup_steps": 25, "critic.lr": 3e-3, "train.steps": 25}
    settings |= {"rollout.samples_per_prompt": 1, "rollout.prompts_per_step": 10}
    run = run_of("ppo", settings, reward=lambda answer: answer % 2)
    assert not moved(run, tiny_model).any()
    assert run.metrics[1]["critic/explained_variance"] == 0
    assert run.metrics[-1]["critic/explained_variance"] > 0.5
    assert load_file(run.dir / "checkpoints/step-000025/critic/trained.safetensors")[
        "score.weight"
    ].any()


def test_importance_correction_matters_only_if_the_sampler_is_biased(run_of, tiny_model, request):
    settings = SGD | {"train.steps": 1, "train.epochs": 2}
    plain, corrected = (run_of("grpo", settings | x) for x in ({}, CORRECTED))
    assert stock.distance(moved(corrected, tiny_model), moved(plain, tiny_model)) < 1e-4
    assert (plain.metrics[1]["mismatch/ess"], plain.metrics[1]["mismatch/kl"]) == pytest.approx(
        (1, 0), abs=1e-6
    )
    request.getfixturevalue("skewed")
    run = run_of("grpo", settings)
    ids = torch.tensor(
        [token for row in stock.rollouts(run.dir, 1) for token in row["response_ids"]]
    )
    weights = ((1 - ids % 3) * 0.6).exp()
    ess, kl = weights.sum() ** 2 / (len(ids) * weights.square().sum()), weights - 1 - weights.log()
    assert run.metrics[1]["mismatch/ess"] == pytest.approx(ess.item(), rel=1e-4)
    assert run.metrics[1]["mismatch/kl"] == pytest.approx(kl.mean().item(), rel=1e-4)


OWN = """
def best(rewards, bonus):
    return (rewards == rewards.max()) * bonus
def likelihood(logprob, advantage):
    return -advantage * logprob, {"trained": advantage > 0}
def flat(lengths):
    return 0.01
"""


def test_a_user_defined_algorithm(run_of, tmp_path, tiny_model):
    (tmp_path / "own.py").write_text(OWN)
    names = {"estimator": "best", "loss": "likelihood", "aggregation": "flat"}
    algorithm = {part: f"{tmp_path}/own.py:{name}" for part, name in names.items()}
    run = run_of("grpo", SGD | {"train.steps": 1}, algorithm=algorithm | {"options": {"bonus": 2}})
    model, rows = stock.load(tiny_model()), stock.rollouts(run.dir, 1)
    best = [max(rows[n : n + 4], key=lambda row: row["reward"]) for n in (0, 4, 8)]
    loss = -0.02 * sum(
        stock.logprobs(model, r["prompt_ids"], r["response_ids"]).sum() for r in best
    )
    assert stock.distance(moved(run, tiny_model), -0.3 * stock.gradient(model, loss)) < 1e-4
    assert 0 < run.metrics[1]["loss/extra/trained"] < 1


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"estimator": lambda reward: 0}, "takes `reward`.*Did you mean `rewards`"),
        ({"estimator": lambda rewards: rewards[1:]}, "one advantage for each of the group's 4"),
        ({"estimator": lambda rewards: rewards[9]}, "raised IndexError"),
        ({"estimator": lambda rewards: rewards / 0}, "an advantage that is not finite"),
        ({"estimator": lambda logprobs: 0, "kl_in": "reward", "kl_coef": 1}, "would not see a KL"),
        ({"loss": lambda logprob: (logprob, [1])}, "metrics as a dict"),
        ({"loss": lambda logprob: logprob, "clip_high": 1}, "takes no `config`"),
        ({"loss": lambda logprob: logprob.mean()}, "Do not sum it"),
        ({"aggregation": lambda lengths: lengths[:2]}, "one weight for each"),
        (
            {"loss": lambda logprob: logprob, "options": {"x": 1}},
            "none of your functions takes `x`",
        ),
    ],
)
def test_an_invalid_algorithm_component_is_rejected(run_of, part, message):
    with pytest.raises(UserError, match=message):
        run_of("grpo", algorithm=part)
