"""Images in sampling, scoring and training, against stock `transformers` and its processors."""

from functools import cache
from itertools import takewhile

import pytest
import torch

import burnish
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
        data={"max_prompt_tokens": 300},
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
