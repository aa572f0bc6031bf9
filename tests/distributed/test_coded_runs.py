"""Training with a codec: one process is compared with stock models, and pipelines with that."""

import shutil
import statistics

import pytest
import torch
from safetensors.torch import load_file

import burnish
from burnish import UserError
from burnish.codecs.lowrank import Basis
from tests.support import formulas, outcome, parts, stock
from tests.support.gradient import ONE_SGD_STEP, assert_close, assert_same_steps

MASK = {"name": "mask", "p": 0.5}
FRLR = {"name": "frlr", "rank": 6, "k": 8}
STEPS = ONE_SGD_STEP | {"steps": 3, "lr": 0.02, "micro_batch_tokens": 40}
FIRST_Q = Basis(0, 1, 32, 6, torch.device("cpu")).q


def at(codec, *layers):
    return codec | {"layers": layers or (1,)}


def coded_logprobs(model, row, step, q, codec, seen=None):
    """Score one sequence with a stock model, applying the codec's formula before layer 1."""
    prompt, first = len(row["prompt_ids"]), 4 * row["group"]
    samples = [first] * prompt + [first + row["sample"]] * len(row["response_ids"])
    keys = [(0, 1, step, sample, position) for position, sample in enumerate(samples)]

    def hook(_, given):
        ([] if seen is None else seen).append(given[0][0, :-1].detach())
        return formulas.apply(given[0][0], keys, q, **codec)[None], *given[1:]

    with model.model.layers[1].register_forward_pre_hook(hook):
        return stock.logprobs(model, row["prompt_ids"], row["response_ids"])


def saved(run, step, name):
    folder = run.dir / f"checkpoints/step-{step:06d}"
    files = sorted(folder.glob("shards/*")) or [folder / "optimizer.safetensors"]
    return outcome.assembled(files)[f"codec.1.{name}"]


@pytest.mark.parametrize(
    "codec",
    [
        MASK,
        MASK | {"exact_k": False, "antithetic": True, "rescale": "rms_match"},
        {"name": "powersgd", "rank": 6},
        FRLR,
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "packing", [{}, {"micro_batch_tokens": 1, "activation_checkpointing": True}], ids=str
)
def test_a_step_matches_the_formula_on_a_stock_model(train, tiny_model, codec, packing):
    run, model = train(codec=at(codec), train=ONE_SGD_STEP | packing), stock.load(tiny_model())
    rows, loss, seen = stock.rollouts(run.dir, 1), 0, []
    for row in rows:
        group = [other["reward"] for other in rows if other["group"] == row["group"]]
        advantage = (row["reward"] - statistics.mean(group)) / (statistics.stdev(group) + 1e-6)
        loss -= advantage * coded_logprobs(model, row, 1, FIRST_Q, codec, seen).sum()
    expected = stock.gradient(model, loss / sum(len(row["response_ids"]) for row in rows))
    assert_close(model, stock.flat(model.parameters()) - stock.weights(run.model_dir), expected)
    if "rank" in codec:
        m = torch.cat(seen)
        assert stock.distance(saved(run, 1, "V"), m.T @ (m @ FIRST_Q)) < 1e-5
    if codec["name"] == "powersgd":
        error = ((m - m @ FIRST_Q @ FIRST_Q.T).norm(dim=1) / m.norm(dim=1)).mean()
        assert run.metrics[1]["codec/error/1"] == pytest.approx(error.item(), 1e-4)
        assert run.metrics[1]["codec/kept/1"] == 6 / 32


@pytest.mark.parametrize("codec", [MASK, FRLR, {"name": "quant", "bits": 4}], ids=str)
@pytest.mark.parametrize(
    "more", [{}, {"algorithm.kl_in": "reward"}, {"model.lora.rank": 2}], ids=str
)
def test_all_passes_of_a_step_are_coded_alike(train, codec, more):
    """With weights that do not change, the old, reference and training log-probs are the same."""
    settings = {"algorithm.kl_coef": 0.1, "train.lr": 1e-12, "train.epochs": 2}
    for step in train(settings | more, codec=at(codec)).metrics[1:]:
        assert step["codec/sampler_kl"] > 1e-3
        assert [step["kl"], step["update_kl"], step["clip_fraction"]] == pytest.approx(
            [0] * 3, abs=1e-6
        )
        assert step["mismatch/prob_error"] < 1.001


def test_each_step_has_its_own_masks(train, tiny_model):
    run = train({"train.lr": 1e-12}, codec=at(MASK))
    model, rows = stock.load(tiny_model()), stock.rollouts(run.dir, 2)
    gap = torch.cat(
        [coded_logprobs(model, x, 2, None, MASK) - torch.tensor(x["logprobs"]) for x in rows]
    )
    expected = (gap.expm1() - gap).mean().item()
    assert run.metrics[2]["codec/sampler_kl"] == pytest.approx(expected, 1e-4)


def test_the_probe_is_uncoded(train, tiny_model, tmp_path):
    settings = {"algorithm.kl_coef": 0.1, "train.save_every": 1, "train.lr": 0.01}
    run = train(settings, codec=at(MASK) | {"probe": 1})
    rows, models = stock.rollouts(run.dir, 2), (tiny_model(), run.dir / "checkpoints/step-000001")
    reference, policy = (
        torch.cat([stock.logprobs(m, x["prompt_ids"], x["response_ids"]) for x in rows])
        for m in map(stock.load, models)
    )
    k3 = ((reference - policy).expm1() - (reference - policy)).mean().item()
    assert run.metrics[2]["codec/probe_kl"] == pytest.approx(k3, 1e-4)
    assert run.metrics[2]["codec/probe_tokens"] == len(policy)
    small, none = (
        train({"run.dir": tmp_path / str(share)}, codec=at(MASK) | {"probe": share}).metrics[1]
        for share in (0.01, 0)
    )
    assert small["codec/probe_tokens"] == 16
    assert "mismatch/prob_error" not in none


def test_q_is_frozen_in_its_window_and_comes_from_all_of_it(train, tiny_model):
    settings = {"train.steps": 5, "train.save_every": 1, "train.keep_last": 5, "train.lr": 1e-12}
    run = train(settings | {"train.minibatches": 2}, codec=at(FRLR) | {"q_cadence": 2})
    assert [step["codec/q_refreshes"] for step in run.metrics[1:]] == [0, 0, 1, 0, 1]
    q, v = ({step: saved(run, step, name) for step in range(1, 6)} for name in "QV")
    assert [torch.equal(q[n], q[n + 1]) for n in range(1, 5)] == [True, False, True, False]
    model = stock.load(tiny_model())
    for first in (1, 3):
        seen = []
        for step in (first, first + 1):
            for row in stock.rollouts(run.dir, step):
                coded_logprobs(model, row, step, q[first], FRLR, seen)
        sketch = torch.cat(seen).T @ (torch.cat(seen) @ q[first])
        assert stock.distance(v[first + 1], sketch) < 1e-5
        assert stock.distance(q[first + 2], formulas.gram_schmidt(sketch)) < 1e-5


@pytest.mark.parametrize(
    "parallel", [{}, pytest.param({"data": 2, "pipeline": 2}, marks=pytest.mark.ranks)], ids=str
)
@pytest.mark.usefixtures("forked")
def test_a_resume_within_a_window_is_bit_identical(train, tmp_path, parallel):
    given = {"codec": at(FRLR) | {"q_cadence": 2}, "parallel": parallel, "algorithm": "ppo"}
    whole = train({"train.steps": 5, "run.dir": tmp_path / "whole"}, **given)
    train({"train.steps": 3}, **given)
    resumed = train({"train.steps": 5}, **given)
    assert torch.equal(saved(resumed, 5, "Q"), saved(whole, 5, "Q"))
    assert torch.equal(stock.weights(resumed.model_dir), stock.weights(whole.model_dir))
    assert outcome.metrics(resumed.dir) == outcome.metrics(whole.dir)


def test_a_dense_step_equals_a_step_with_no_codec(train, tiny_model):
    settings = {"train": STEPS | {"steps": 2, "lr": 1.0, "save_every": 1}}
    run = train(settings, codec=at(MASK) | {"dense_every": 2})
    model = stock.load(run.dir / "checkpoints/step-000001")
    expected = stock.gradient(model, stock.grpo_loss(model, stock.rollouts(run.dir, 2)))
    assert_close(model, stock.flat(model.parameters()) - stock.weights(run.model_dir), expected)
    assert ["codec/kept/1" in step for step in run.metrics[1:]] == [True, False]


def test_a_window_of_dense_steps_refreshes_nothing(train):
    run = train({"train.steps": 4}, codec=at(FRLR) | {"dense_every": 2})
    assert [step["codec/q_refreshes"] for step in run.metrics[1:]] == [0, 1, 0, 1]


def test_a_codec_that_saves_little_warns(train, capfd):
    for steps in (2, 3):  # The second call resumes the run.
        settings = {"data.system_prompt": "be brief " * 20, "train.steps": steps}
        train(settings, codec=at(FRLR) | {"rank": 30})
        warnings = capfd.readouterr().err
        assert "sends more than a dense boundary" in warnings
        assert warnings.count("The prompts start with the same 19") == 1


def test_codec_none_is_the_same_as_no_codec(train, tmp_path):
    runs = train(codec="none"), train({"run.dir": tmp_path / "other"})
    assert outcome.everything(runs[0].dir) == outcome.everything(runs[1].dir)
    assert not [name for step in runs[0].metrics for name in step if "codec" in name]
    assert not any("codec" in x for f in runs[0].dir.glob("*/*/opt*") for x in load_file(f))


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_offline_training_is_coded_and_its_evaluation_is_not(tiny_model, tmp_path, name):
    more = {"response": "yes"} if name == "sft" else {"chosen": "yes", "rejected": "no"}
    file = parts.write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": f"say {n}", **more} for n in "abc"]
    )
    given = {"model": tiny_model(), "data": {"train": file, "val": file}, "algorithm": name}
    dense, coded = (
        burnish.train(
            **given, codec=codec, train={"steps": 1}, run={"dir": tmp_path / str(n)}
        ).metrics
        for n, codec in enumerate(({}, at(FRLR)))
    )
    assert coded[0]["val/loss"] == dense[0]["val/loss"]
    assert coded[1]["grad_norm"] != pytest.approx(dense[1]["grad_norm"], 0.01)
    assert name == "sft" or coded[1]["loss"] == pytest.approx(dense[1]["loss"])  # log 2


def test_the_codec_is_printed_before_any_work(train, tiny_model, capfd):
    model = tiny_model(hidden_size=1536, num_attention_heads=4, head_dim=8)
    train({"train.steps": 0}, model=model, codec=at({"name": "frlr"}))
    before = capfd.readouterr().err.partition("Running on")[0]
    assert "Codec: frlr, with rank=32 k=44 unbiased=false q_cadence=1." in before
    assert "77 of 1536 values a token, in 308 bytes forward and 304 back, 5.0% of dense" in before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"codec": "mask"}, "has no boundary to code"),
        ({"codec.p": 0.5}, "`codec.p` would do nothing without a `codec.name`"),
        (
            {"codec": at(FRLR) | {"rescale": "none"}},
            "`codec.rescale` would do nothing with codec=frlr",
        ),
        ({"codec": at(MASK) | {"bits": 4}}, "`codec.bits` would do nothing"),
        ({"codec": at(MASK) | {"p": 1}}, "codec.p"),
        ({"codec": at(MASK) | {"p": 0.99}}, "would keep none of the model's 32 channels"),
        ({"codec": at(MASK) | {"p_by_boundary": [0.5]}}, "nothing with `codec.p_by_boundary`"),
        (
            {"codec": {"name": "mask", "p_by_boundary": [0.5, 0.6]}, "parallel.pipeline": 2},
            "a value for each boundary: 1, and not 2",
        ),
        ({"codec": at(MASK, 2)}, "from 1 to 1"),
        ({"codec": at(MASK, 0)}, "codec.layers"),
        ({"codec": at(MASK, 1, 1)}, "no layer twice"),
        ({"codec": at({"name": "frlr"})}, "`codec.k` must not exceed the model's hidden size, 32"),
        ({"codec": at({"name": "quant", "bits": 2})}, "codec.bits"),
        ({"codec": at(MASK), "algorithm.correction": "token"}, "would measure the codec's error"),
        ({"codec": at(MASK), "rollout.max_lag": 1}, "`rollout.max_lag` cannot be used"),
        ({"codec": at(MASK), "rollout.reuse_tokens": 9}, "no rollout is coded"),
        ({"codec": at(MASK), "moe.replay": True}, "routed by uncoded"),
        ({"codec": at(MASK), "rollout.top_k": 3}, "would keep other tokens"),
        ({"codec": at(MASK), "model.tier": "plain"}, "needs model.tier=shared"),
    ],
    ids=str,
)
def test_invalid_codec_settings_are_rejected(train, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(settings)
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.ranks
@pytest.mark.usefixtures("rank_device", "forked", "worker_pids")
class TestBetweenStages:
    @pytest.mark.parametrize(
        ("codec", "parallel"),
        [
            (at({"name": "quant", "bits": 4}, 2), {"pipeline": 2}),
            (at({"name": "rotation"}, 2), {"pipeline": 2}),
            (at({"name": "mask", "p": 0.9, "exact_k": False}, 2), {"pipeline": 2, "context": 2}),
            (at(MASK | {"rescale": "rms_match"}, 1, 2, 3), {"pipeline": 2, "virtual_stages": 2}),
            (at(FRLR, 1, 2, 3), {"pipeline": 2, "virtual_stages": 2, "data": 2}),
            (at(FRLR, 1, 2), {"pipeline": 2, "tensor": 2}),
            (
                at({"name": "powersgd", "rank": 9}, 1, 2),
                {"pipeline": 2, "tensor": 2, "sequence": True},
            ),
            (at(FRLR, 3), {"data": 4, "shards": 2}),
        ],
        ids=str,
    )
    @pytest.mark.representatives(
        "*'powersgd'*", "*'rotation'*", "*'mask'*'context'*", "*'frlr'*'virtual_stages'*"
    )
    def test_a_pipeline_matches_the_simulation_in_one_process(
        self, both, small_run, tiny_model, codec, parallel
    ):
        if codec["name"] == "quant":  # A difference in the last bit could change a rounding.
            small_run["run.device"] = "cpu"
        model, algorithm = tiny_model(num_hidden_layers=4), {"kl_coef": 0.1}
        runs = both(parallel, model=model, codec=codec, algorithm=algorithm, train=STEPS)
        by_chance = [] if codec.get("exact_k", True) else ["codec/kept/2"]  # padding is sent too
        assert_same_steps(model, *runs, but=by_chance)

    def test_traffic_metrics_count_the_payload_bytes(self, train, tiny_model):
        model = tiny_model(tie_word_embeddings=True)
        given = {"codec": FRLR | {"probe": 0}, "parallel": {"pipeline": 2}, "model": model}
        run, weights = train({"train.micro_batch_tokens": 1}, **given), len(stock.weights(model))
        for step, q in ((1, 0), (2, 4 * 32 * 6)):
            rows, found = stock.rollouts(run.dir, step), run.metrics[step]
            tokens = sum(len(row["prompt_ids"]) + len(row["response_ids"]) - 1 for row in rows)
            assert found["pipeline/bytes_forward"] == 4 * 15 * tokens + q
            assert found["pipeline/bytes_backward"] == 4 * 14 * tokens
            assert found["pipeline/bytes_sent"] == 4 * 29 * tokens + q
            assert found["pipeline/weight_bytes"] == 4 * (weights + 2 * (48 + 1) * 32)

    def test_the_boundaries_stay_with_a_run_under_another_layout(self, train, tiny_model, tmp_path):
        given = {"model": tiny_model(num_hidden_layers=4), "train": STEPS | {"steps": 4}}
        whole = train({"run.dir": tmp_path / "whole"}, codec=at(FRLR, 2), **given)
        half = train(**given | {"train": STEPS}, codec=FRLR, parallel={"pipeline": 2})
        with pytest.raises(UserError, match=r"codec\.layers"):
            train(**given, codec=FRLR, parallel={"pipeline": 4})
        for stages in (1, 4):
            folder = shutil.copytree(half.dir, tmp_path / str(stages))
            run = burnish.train(folder, parallel={"pipeline": stages}, train={"steps": 4})
            assert run.metrics[4]["grad_norm"] == pytest.approx(whole.metrics[4]["grad_norm"], 1e-4)
