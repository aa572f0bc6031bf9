"""Images in sampling, scoring and training, against stock `transformers` and its processors."""

from functools import cache
from itertools import takewhile

import pytest
import torch

import burnish
from burnish.errors import UserError
from burnish.inference import engine
from burnish.model import image_encoder
from burnish.model.image_encoder import ImageEncoder
from tests.support import stock, vision
from tests.support.gradient import assert_close

pytestmark = pytest.mark.models

WIDE, OTHER, TALL = vision.make_image(0), vision.make_image(1), vision.make_image(2, 8, 16)
MESSAGES = [
    [WIDE, "what is it?"],
    [OTHER, "what is it?"],
    [WIDE, "how many?"],
    ["compare ", TALL, " with ", WIDE, " now"],
    ["no image"],
]
"""Two images under one question, one image under two questions, two in one prompt, and none."""
SGD = {"optimizer": "sgd", "lr": 1.0, "max_grad_norm": None}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda family: vision.save_model(tmp_path_factory.mktemp(family), family))


def open_policy(folder, tower="frozen", train=None, model=None, **settings):
    return burnish.Policy(
        {"name": str(folder), "vision": tower} | (model or {}),
        rollout={"samples_per_prompt": 3, "max_new_tokens": 6} | settings.pop("rollout", {}),
        train=SGD | (train or {}),
        data=settings.pop("data", {"max_prompt_tokens": 300}),
        run={"device": "cpu"},
        **settings,
    )


def sample_and_check(policy, reference):
    """Sample each message, and return (message, sample, stock log-probs) up to any placeholder."""
    groups, found = policy.sample([reference.prompt_ids(parts) for parts in MESSAGES]), []
    for parts, group in zip(MESSAGES, groups, strict=True):
        for sample in group:
            if response := list(takewhile(lambda x: x != vision.PLACEHOLDER, sample.response_ids)):
                expected = reference.logprobs(parts, response)
                assert sample.logprobs[: len(response)] == pytest.approx(
                    expected.tolist(), abs=1e-4
                )
                found.append((burnish.Sample(sample.prompt_ids, response), expected))
    return zip(*found, strict=True)


def assert_step_is_stock(folder, export, tower, **settings):
    reference = vision.Stock(folder)
    with open_policy(folder, tower, **settings) as policy:
        samples, expected = sample_and_check(policy, reference)
        weights = torch.linspace(-1, 1, len(samples)).tolist()
        policy.forward_backward(samples, lambda logprob: -logprob, weight=weights)
        policy.optim_step(lr=1e-2)
        trained = vision.Stock(policy.save(export, optimizer=False))
        sample_and_check(policy, trained)  # The sampler must not use stale features.

    model = reference.model
    sum(-weight * x.sum() for weight, x in zip(weights, expected, strict=True)).backward()
    is_text = ("language_model", "text_model", "lm_head")
    grads = [
        x.grad
        if x.grad is not None and (tower == "trained" or any(part in name for part in is_text))
        else torch.zeros_like(x)
        for name, x in model.named_parameters()
    ]
    taken = stock.flat(model.parameters()) - stock.flat(trained.model.parameters())
    assert_close(model, taken / 1e-2, stock.flat(grads))


@pytest.mark.parametrize("tower", ["frozen", "trained"])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_step(checkpoint, tmp_path, family, tower):
    train = {"activation_checkpointing": tower == "trained"}
    assert_step_is_stock(checkpoint(family), tmp_path, tower, train=train)


@pytest.mark.parametrize("family", vision.FAMILIES)
@pytest.mark.usefixtures("forked", "worker_pids")
def test_step_on_two_ranks(checkpoint, tmp_path, family):
    """The ranks have different numbers of images and of micro-batches."""
    tower = "frozen" if vision.FAMILIES.index(family) % 2 else "trained"
    settings = {"train": {"micro_batch_tokens": 70}, "parallel": {"data": 2}}
    assert_step_is_stock(checkpoint(family), tmp_path, tower, **settings)


@pytest.fixture
def encoded(monkeypatch):
    """Records each image that a vision tower runs on."""
    images, run = [], ImageEncoder._run_tower
    monkeypatch.setattr(ImageEncoder, "_run_tower", lambda *x: images.append(x[-1]) or run(*x))
    return images


def test_a_frozen_tower_runs_once_for_each_image(checkpoint, encoded, capsys):
    """The rollout's features serve the reference and the update, and the C kernels stay in use."""
    folder = checkpoint("idefics3")
    with open_policy(folder, reference=True) as policy:
        assert "checks: tree attention, training, decoding" in capsys.readouterr().err
        models = policy._models
        assert models.learner.network.image_encoder.processor is models.chat.image_processor
        encoded.clear()
        samples, expected = sample_and_check(policy, vision.Stock(folder))
        policy.forward_backward(samples, lambda logprob: -logprob)
        assert policy.optim_step()["reused_products"] > 0.99
        initial = policy.logprobs(samples, reference=True)
    torch.testing.assert_close(initial, [*expected], rtol=0, atol=1e-4)
    assert sorted(x.digest for x in encoded) == sorted(x.digest for x in (WIDE, OTHER, TALL))


def test_features_follow_an_optimizer_that_changes_few_values(checkpoint, tmp_path):
    class SparseSGD(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                if weight.grad is not None:
                    weight.grad.view(-1)[-1] = 0
            super().step()

    folder, train = checkpoint("idefics3"), {"optimizer": lambda params, lr: SparseSGD(params, lr)}
    with open_policy(folder, "trained", train) as policy:
        samples, _ = sample_and_check(policy, vision.Stock(folder))
        policy.forward_backward(samples, lambda logprob: -logprob)
        policy.optim_step(lr=1e-2)
        sample_and_check(policy, vision.Stock(policy.save(tmp_path, optimizer=False)))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_chunked_prefill_and_preemption_without_cached_features(checkpoint, monkeypatch, family):
    monkeypatch.setitem(engine._BATCH_TOKENS, "cpu", 7)
    monkeypatch.setattr(image_encoder, "CACHE_BYTES", 0)
    reference = vision.Stock(checkpoint(family))
    longest = max(len(reference.prompt_ids(parts)) for parts in MESSAGES)
    settings = {"rollout": {"cache_tokens": longest + 20, "max_new_tokens": 20}}
    with open_policy(checkpoint(family), data={"max_prompt_tokens": longest}, **settings) as policy:
        sample_and_check(policy, reference)
        assert policy._models.sampler.engine.stats.preemptions


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "gemma4"])
def test_a_sampled_placeholder_is_an_ordinary_token(checkpoint, family):
    """Stock `generate` also treats it as one, since it passes no pixels after the prefill."""
    reference, response = vision.Stock(checkpoint(family)), [7, vision.PLACEHOLDER, 8, 9]
    inputs = reference.inputs(MESSAGES[0])
    start = inputs.input_ids.shape[1]
    generated = reference.model.generate(
        **inputs,
        max_new_tokens=len(response),
        prefix_allowed_tokens_fn=lambda _, ids: [response[len(ids) - start]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = torch.cat(generated.logits).log_softmax(-1)[range(len(response)), response]
    with open_policy(checkpoint(family)) as policy:
        (found,) = policy.logprobs([burnish.Sample(reference.prompt_ids(MESSAGES[0]), response)])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_lora_on_a_loaded_model_exports_its_tower_and_changed_processor(
    checkpoint, tmp_path, monkeypatch
):
    reference = vision.Stock(checkpoint("idefics3"))
    reference.processor.image_processor.do_image_splitting = False
    model = {
        "name": reference.model,
        "lora": {"rank": 2},
        "processor_kwargs": {"do_image_splitting": False},
    }
    monkeypatch.chdir(tmp_path)
    with open_policy(None, "auto", model=model) as policy:
        samples, _ = sample_and_check(policy, reference)
        policy.forward_backward(samples, lambda logprob: -logprob)
        policy.optim_step(lr=1e-2)
        trained = vision.Stock(policy.save("export"))
        sample_and_check(policy, trained)
    pairs = zip(reference.model.named_parameters(), trained.model.parameters(), strict=True)
    changed = [name for (name, before), after in pairs if not torch.equal(before, after)]
    assert changed
    assert all("text_model.layers" in name for name in changed)


def test_a_teacher_sees_the_images(checkpoint, train):
    """A model that is its own teacher has nothing to learn, unless one of the two misses them."""
    folder = str(checkpoint("qwen3_vl"))
    rows = [{"prompt": "what is it?", "image": x.data} for x in (WIDE, OTHER, TALL)]
    algorithm = {"name": "distill", "teacher": folder}
    run = train({"train.steps": 1}, model=folder, data=rows, reward=[], algorithm=algorithm)
    assert run.metrics[1]["grad_norm"] < 1e-4


def test_the_parity_check_refuses_a_model_whose_images_it_gets_wrong(checkpoint, monkeypatch):
    monkeypatch.setattr(image_encoder, "_find_bidirectional_layers", lambda *_: frozenset())
    with pytest.raises(UserError, match="cannot take images: it failed the parity check"):
        open_policy(checkpoint("gemma3"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"parallel": {"tensor": 2}}, "`parallel.tensor` cannot be used with images"),
        ({"model": {"tier": "plain"}}, "model.tier=plain cannot be used with images"),
        ({"model": {"vision": "auto", "tier": "plain"}}, "set model.vision=frozen"),
        ({"model": {"vision": "trained", "lora": {"rank": 2}}}, "cannot be used with LoRA"),
        ({"model": {"processor_kwargs": {"tiles": 1}}}, "has no setting `tiles`"),
    ],
)
def test_what_cannot_take_images_is_refused(checkpoint, settings, message):
    prompt = vision.Stock(checkpoint("idefics3")).prompt_ids(MESSAGES[0])
    with pytest.raises(UserError, match=message):
        open_policy(checkpoint("idefics3"), **settings).sample([prompt])


@pytest.mark.usefixtures("forked", "worker_pids")
def test_a_pipeline_trains_on_text_and_keeps_the_tower(train, tmp_path):
    """The tower is deeper than the text model, and has layers with another stage's indices."""
    folder = vision.save_model(tmp_path / "model", "mistral3", layers=4, tower_layers=5)
    run = train(model=folder, parallel={"pipeline": 2}, train=SGD | {"steps": 1})
    before, after = (vision.Stock(x).model for x in (folder, run.model_dir))
    expected = stock.gradient(before, stock.grpo_loss(before, stock.rollouts(run.dir, 1)))
    assert_close(before, stock.flat(before.parameters()) - stock.flat(after.parameters()), expected)
