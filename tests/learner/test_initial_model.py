"""`model=` as a loaded model, an adapter or a checkpoint, against stock PEFT and `transformers`."""

import json
import shutil

import peft
import pytest
import torch

from burnish import Policy, UserError
from burnish.launch.initial_model import load_training_config
from burnish.model import lora
from tests.support import stock, tiny

KL = {"algorithm.kl_coef": 5.0, "train.keep_last": 3, "train.save_every": 1}
SGD = {"train.optimizer": "sgd", "train.lr": 0.01, "train.max_grad_norm": 1e9}


def adapt(folder, seed=0, **options):
    """A PEFT model whose adapter already changes its output."""
    torch.manual_seed(seed)
    defaults = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(stock.load(folder), peft.LoraConfig(**defaults | options)).eval()


def checkpoint(run, step):
    return run.dir / f"checkpoints/step-{step:06d}"


def adapter_weights(model):
    return [x for name, x in model.named_parameters() if ".lora_" in name]


def assert_sampled_from(model, run, step=1):
    for row in stock.rollouts(run.dir, step):
        expected = stock.logprobs(model, row["prompt_ids"], row["response_ids"])
        torch.testing.assert_close(torch.tensor(row["logprobs"]), expected, atol=2e-4, rtol=0)


def test_a_peft_model_is_continued_with_itself_as_the_reference(train, tiny_model, command):
    model = adapt(tiny_model(), r=2, lora_alpha=1.5, use_rslora=True)
    model.get_input_embeddings().weight.data *= 1.5  # The base's files do not have this.
    before = stock.flat(model.parameters())
    run = train(KL | SGD, model=model)
    assert torch.equal(stock.flat(model.parameters()), before)
    assert_sampled_from(model, run)

    first, last = (
        peft.AutoPeftModelForCausalLM.from_pretrained(checkpoint(run, n), is_trainable=True).eval()
        for n in (1, 2)
    )
    loss = stock.grpo_loss(first, stock.rollouts(run.dir, 2), model, 5.0)
    expected = stock.flat(torch.autograd.grad(loss, adapter_weights(first)))
    update = stock.flat(adapter_weights(first)) - stock.flat(adapter_weights(last))
    assert stock.distance(update / 0.01, expected) < 1e-3

    merged = stock.flat(last.merge_and_unload().parameters())
    assert stock.distance(stock.weights(run.model_dir), merged) < 1e-6
    assert command("export", str(run.dir), "merged")[0] == 0
    assert stock.distance(stock.weights("merged"), merged) < 1e-6
    adapter_weights(model)[0].data += 1
    with pytest.raises(UserError, match="contents of `model.lora.adapter` have changed"):
        train(KL | SGD, model=model)


def test_a_script_with_a_new_random_adapter_resumes(train, tiny_model):
    models = [adapt(tiny_model(), seed, init_lora_weights=True) for seed in (0, 1)]
    train({"train.steps": 1}, model=models[0])
    run = train(model=models[1])
    first, second = (stock.flat(adapter_weights(model)) for model in models)
    saved = peft.AutoPeftModelForCausalLM.from_pretrained(checkpoint(run, 2))
    trained = stock.flat(adapter_weights(saved))
    assert stock.distance(trained, first) < 0.1 < stock.distance(trained, second)


def test_an_edited_model_is_trained_with_the_given_tokenizer(train):
    model, tokenizer = tiny.make_module(seed=3), tiny.make_tokenizer("?" + tiny.TEMPLATE)
    with pytest.raises(UserError, match="has no tokenizer"):
        train(model=model)
    run = train({"train.steps": 1}, model={"name": model, "tokenizer": tokenizer})
    assert_sampled_from(model, run)
    assert stock.rollouts(run.dir, 1)[0]["prompt_ids"][0] == tiny.VOCABULARY.index("?")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": r".*\.1\..*_proj", "lora_dropout": 0.1}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
    ],
)
def test_an_adapters_folder_and_then_its_checkpoint_are_continued(
    train, tiny_model, tmp_path, command, family, options
):
    (model := adapt(tiny_model(family), **options)).save_pretrained(tmp_path / "adapter")
    tiny.make_tokenizer("?" + tiny.TEMPLATE).save_pretrained(tmp_path / "adapter")
    model.config.save_pretrained(tmp_path / "adapter")  # Some trainers add the base's config.
    run = train({"train.steps": 1}, model=tmp_path / "adapter")
    assert_sampled_from(model, run)
    again = train({"train.steps": 1, "run.dir": tmp_path / "again"}, model=checkpoint(run, 1))
    assert_sampled_from(stock.load(run.model_dir), again)
    assert stock.rollouts(again.dir, 1)[0]["prompt_ids"][0] == tiny.VOCABULARY.index("?")
    shutil.rmtree(run.dir)
    assert command("export", str(again.dir), "merged")[0] == 0
    assert torch.equal(stock.weights("merged"), stock.weights(again.model_dir))


def test_a_run_outlives_the_checkpoint_that_it_continues(train, tiny_model, tmp_path):
    def continued(name, steps, settings=()):
        settings = KL | {"run.dir": tmp_path / name, "train.steps": steps} | dict(settings)
        return train(settings, model=checkpoint(parent, 1))

    parent = train({"train.steps": 1}, model={"name": tiny_model(), "lora": {"rank": 2}})
    with pytest.raises(UserError, match="is a run's folder. Give .*model or .*step-000001"):
        train({"run.dir": tmp_path / "wrong"}, model=parent.dir)
    whole, child = continued("whole", 2), continued("child", 1)
    shutil.rmtree(checkpoint(parent, 1))
    for run in (continued("fork", 2, {"run.fork_from": child.dir}), continued("child", 2)):
        assert torch.equal(stock.weights(run.model_dir), stock.weights(whole.model_dir))
    with pytest.raises(UserError, match="there is no folder"):
        continued("new", 1)


@pytest.mark.ranks
def test_ranks_continue_an_adapter_and_their_checkpoint_can_be_continued(both, train, tiny_model):
    one, sharded = both(
        {"data": 2}, KL | SGD | {"train.lr": 1}, model=adapt(tiny_model(), lora_alpha=1)
    )
    assert one.metrics[2]["kl"] > 1e-4
    assert sharded.metrics[2]["kl"] == pytest.approx(one.metrics[2]["kl"], 1e-2)
    again = train({"train.steps": 1}, model=checkpoint(sharded, 2))
    assert_sampled_from(stock.load(sharded.model_dir), again)


def test_a_policy_takes_a_peft_model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Policy(model := adapt(tiny_model()), rollout={"max_new_tokens": 6}) as policy:
        sample = policy.sample(["1+1?"])[0][0]
    expected = stock.logprobs(model, sample.prompt_ids, sample.response_ids)
    torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=2e-4, rtol=0)


def test_a_lora_config_means_what_it_does_in_peft(tiny_model):
    def translate(**options):
        model = {"name": str(tiny_model()), "lora": peft.LoraConfig(**options)}
        return load_training_config(None, {"model": model, "data": "x.jsonl"}).model.lora

    def scales(model):
        return {n: (x.r, x.scaling) for n, x in model.named_modules() if hasattr(x, "lora_A")}

    for options in ({}, {"r": 2, "use_rslora": True, "target_modules": "all-linear"}):
        ours = lora.add_adapter(stock.load(tiny_model()), translate(**options), seed=0)
        theirs = peft.get_peft_model(stock.load(tiny_model()), peft.LoraConfig(**options))
        assert scales(ours) == scales(theirs)
    for name, value in {
        "use_dora": True,
        "modules_to_save": ["lm_head"],
        "rank_pattern": {"q_proj": 2},
        "lora_dropout": 0.05,
        "bias": "all",
        "init_lora_weights": "pissa",
        "target_modules": ".*proj",
    }.items():
        with pytest.raises(UserError, match=f"`model.lora` has {name}="):
            translate(**{name: value})


def test_an_engine_gets_the_rslora_scale_as_a_plain_alpha(tiny_model, tmp_path):
    adapt(tiny_model(), r=16, lora_alpha=6, use_rslora=True).save_pretrained(tmp_path)
    lora.convert_rslora_config(tmp_path)
    saved = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (saved["use_rslora"], saved["lora_alpha"] / saved["r"]) == (False, 1.5)


def test_what_cannot_be_continued_is_refused(train, tiny_model, tmp_path):
    several, merged, edited, frozen = (adapt(tiny_model()) for _ in range(4))
    several.add_adapter("other", peft.LoraConfig())
    merged.merge_adapter()
    edited.get_base_model().model.norm = torch.nn.LayerNorm(32).requires_grad_(False)
    adapter_weights(frozen)[0].requires_grad_(False)
    adapt(tiny_model()).save_pretrained(folder := tmp_path / "adapter")
    adapt(tiny_model()).save_pretrained(pickled := tmp_path / "bin", safe_serialization=False)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for model, message in [
        (several, "the adapters default, other"),
        (merged, "is merged"),
        (edited, "cannot be rebuilt.*model.norm.bias"),
        (frozen, "requires_grad=False"),
        (adapt(tiny_model(), use_dora=True), "use_dora"),
        (adapt(tiny_model(), modules_to_save=["norm"]), "modules_to_save"),
        (peft.get_peft_model(stock.load(tiny_model()), prompt), "PROMPT_TUNING"),
        (pickled, "pickled weights"),
        ({"name": folder, "lora": {"rank": 2}}, "`model.lora.rank` is 2, but the adapter .* has 4"),
        ({"name": tiny_model(hidden_size=16), "lora": {"adapter": folder}}, "cannot load.*shape"),
    ]:
        with pytest.raises(UserError, match=message):
            train(model=model)
