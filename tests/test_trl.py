"""Loss and gradient against the installed TRL's trainers, on the same tokens."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import burnish
from burnish.algorithms.advantages import Scorers, compute_advantages
from burnish.algorithms.objective import make_examples, policy_loss
from burnish.types import Grade
from tests.support import parts, stock, tiny
from tests.training.test_offline import PAIRS, SGD, talk

pytestmark = pytest.mark.trl

LONGEST = 9
REWARDS = [[1, 0, 0.5, 0], [1, 1, 1, 1], [0, 2, 0, 0]]


@pytest.fixture
def trainer(tmp_path):
    import trl
    from datasets import Dataset
    from trl.experimental import gmpo

    def make(kind, folder, rows, given=None, **settings):
        usual = {
            "use_cpu": True,
            "bf16": False,
            "gradient_checkpointing": False,
            "report_to": "none",
        }
        module = gmpo if kind == "GMPO" else trl
        config = getattr(module, f"{kind}Config")(str(tmp_path / "trl"), **usual | settings)
        made = getattr(module, f"{kind}Trainer")(
            stock.load(folder),
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=tiny.make_tokenizer(),
            **given or {},
        )
        made.model.eval()  # the tiny model has dropout
        return made

    return make


def padded(rows):
    return pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)


def make_groups(model):
    """The log-probs of the policy that sampled are far enough off for each clip to act."""
    generator = torch.Generator().manual_seed(0)

    def trajectory(group, sample):
        prompt = (1, 3, 10 + group, 4)
        response = torch.randint(6, 40, (2 + 2 * sample + group % 2,), generator=generator).tolist()
        old = stock.logprobs(model, prompt, response) + torch.randn(
            len(response), generator=generator
        )
        return replace(parts.make_trajectory(prompt, response), logprobs=tuple(old.tolist()))

    return [
        parts.make_group([trajectory(g, n) for n in range(4)], r) for g, r in enumerate(REWARDS)
    ]


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("grpo", {}, {"loss_type": "dapo"}),
        ("grpo", {"aggregation": "sequence_mean"}, {"loss_type": "grpo"}),
        (
            "grpo",
            {"kl_coef": 0.1},
            {"loss_type": "dapo", "beta": 0.1, "use_bias_correction_kl": False},
        ),
        ("dapo", {}, {"loss_type": "dapo", "epsilon_high": 0.28, "delta": 10}),
        ("dapo", {"dual_clip": 2}, {"loss_type": "dapo", "epsilon_high": 0.28, "delta": 2}),
        ("dr_grpo", {}, {"loss_type": "dr_grpo"}),
        (
            "gspo",
            {},
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 3e-4,
                "epsilon_high": 4e-4,
            },
        ),
        ("cispo", {}, {"loss_type": "cispo", "epsilon_high": 5}),
        ("sapo", {}, {"loss_type": "sapo"}),
        ("gmpo", {}, {}),
    ],
)
def test_policy_losses(trainer, tiny_model, name, ours, theirs):
    model, anchor = stock.load(tiny_model()), tiny.make_module("qwen3")
    groups, algorithm = make_groups(model), parts.make_algorithm(name, **ours)
    network, reference = parts.make_network(), parts.make_learner(parts.make_network("qwen3"))
    scored, _ = compute_advantages(groups, algorithm, Scorers(reference), algorithm.config.kl_coef)
    tokens = sum(item.episode.tokens for item in scored)
    loss = partial(
        policy_loss,
        algorithm=algorithm,
        on_policy=False,
        kl_coef=algorithm.config.kl_coef,
        tokens=tokens,
    )
    update = parts.make_learner(network, 20).update(
        make_examples(scored, algorithm, LONGEST), loss, 1
    )
    assert name == "sapo" or update.metrics["clip_fraction"] > 0

    sizes = {
        "num_generations": 4,
        "per_device_train_batch_size": 12,
        "max_completion_length": LONGEST,
    }
    given = {"reward_funcs": lambda **_: []}
    kind = "GMPO" if name == "gmpo" else "GRPO"
    other = trainer(kind, tiny_model(), [{"prompt": "p"}], given, **sizes | theirs)
    each = [item.episode.trajectories[0] for item in scored]
    with torch.no_grad():
        ref_logprobs = [stock.logprobs(anchor, t.prompt_ids, t.response_ids) for t in each]
    expected = other._compute_loss(
        other.model,
        {
            "prompt_ids": padded(t.prompt_ids for t in each),
            "prompt_mask": padded([1] * len(t.prompt_ids) for t in each),
            "completion_ids": padded(t.response_ids for t in each),
            "completion_mask": padded([1] * len(t.response_ids) for t in each),
            "advantages": torch.tensor([item.advantage[0].item() for item in scored]),
            "old_per_token_logps": padded(t.logprobs for t in each),
            "ref_per_token_logps": padded(ref_logprobs),
            "num_items_in_batch": torch.tensor(tokens),
        },
    )
    taken = stock.weights(tiny_model()) - stock.flat(network.module.parameters())
    assert update.metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert stock.distance(taken, stock.gradient(other.model, expected)) < 1e-4


def test_gdpo_advantages(trainer, tiny_model):
    """TRL adds 1e-4 to each std, so the scores are large enough for that not to matter."""
    scores = {"a": [100, 0, 50, 0, 100, 100, 100, 100], "b": [0, 300, None, 100, 0, 0, 200, 0]}
    weights = {"a": 2.0, "b": 0.5}
    given = {"reward_funcs": [lambda name=name, **_: scores[name] for name in scores]}
    other = trainer(
        "GRPO",
        tiny_model(),
        [{"prompt": "p"}],
        given,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=2,
        multi_objective_aggregation="normalize_then_sum",
        reward_weights=[*weights.values()],
    )
    expected = other._generate_and_score_completions([{"prompt": "p"}] * 8)["advantages"]

    grades = (
        Grade(0.0, scores={name: scores[name][n] for name in scores}, weights=weights)
        for n in range(8)
    )
    groups = [
        replace(group, episodes=[replace(x, grade=next(grades)) for x in group.episodes])
        for group in make_groups(stock.load(tiny_model()))[:2]
    ]
    scored, _ = compute_advantages(groups, parts.make_algorithm("gdpo"), Scorers(), 0)
    assert [x.advantage[0].item() for x in scored] == pytest.approx(expected.tolist(), rel=1e-4)


def on_all_its_rows(other):
    """TRL tokenizes and collates them itself."""
    loss = other.compute_loss(other.model, other.data_collator(list(other.train_dataset)))
    return loss.item(), stock.gradient(other.model, loss)


def run(name, folder, rows, tmp_path, **train):
    return burnish.train(
        model=folder,
        data=parts.write_jsonl(tmp_path / "rows.jsonl", rows),
        algorithm=name,
        rollout={"prompts_per_step": len(rows)},
        train=SGD | train,
        run={"dir": tmp_path / "run", "device": "cpu"},
    )


def as_messages(row, *sides):
    return {"prompt": talk(row["prompt"])} | {to: talk("", row[side])[1:] for side, to in sides}


def test_sft(trainer, tiny_model, tmp_path):
    rows = [as_messages(row, ("rejected", "completion")) for row in PAIRS[:5]]
    ours = run("sft", tiny_model(), rows, tmp_path)
    loss, gradient = on_all_its_rows(trainer("SFT", tiny_model(), rows))
    assert ours.metrics[1]["loss"] == pytest.approx(loss, rel=1e-5)
    assert (
        stock.distance(stock.weights(tiny_model()) - stock.weights(ours.model_dir), gradient) < 1e-4
    )


def test_dpo_a_step_away_from_its_reference(trainer, tiny_model, tmp_path):
    rows = [as_messages(row, ("chosen", "chosen"), ("rejected", "rejected")) for row in PAIRS[:5]]
    ours = run("dpo", tiny_model(), rows, tmp_path, steps=2, lr=0.02, save_every=1)
    first = ours.dir / "checkpoints/step-000001"
    loss, gradient = on_all_its_rows(
        trainer("DPO", first, rows, {"ref_model": stock.load(tiny_model())})
    )
    assert ours.metrics[2]["loss"] == pytest.approx(loss, rel=1e-4)
    assert (
        stock.distance((stock.weights(first) - stock.weights(ours.model_dir)) / 0.02, gradient)
        < 1e-4
    )
