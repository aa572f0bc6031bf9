"""Hybrid models on the shared tier, against stock `transformers`."""

import logging
import random

import pytest
import torch
from transformers import AutoConfig

from burnish import UserError
from burnish.checks.parity import choose_tier
from burnish.inference.engine import Engine
from burnish.memory.cache_size import CacheSize
from burnish.model import mixers
from burnish.model.prefix_tree import build_tree
from burnish.types import Request
from tests.learner.test_learner import GRPO, make_examples
from tests.support import parts, stock, tiny
from tests.support.capture import Capture
from tests.support.gradient import ONE_SGD_STEP, assert_close, assert_step_is_stock
from tests.support.sampler import (
    ENDS,
    assert_stock_logprobs,
    count_tokens_run,
    ids,
    make_sampler,
    requests,
    run_to_end,
    sampling,
)

pytestmark = pytest.mark.models

ENDLESS = parts.make_chat(tiny.make_tokenizer(template=None, eos_token=None))
SYSTEM_PROMPT = {"data.system_prompt": "add the two numbers, and say the sum."}


def tokens(length, seed):
    return tuple(random.Random(seed).choices(range(6, 46), k=length))


@pytest.mark.parametrize("family", tiny.HYBRID)
@pytest.mark.parametrize("recompute", [False, True])
def test_the_gradient_flows_through_each_parents_state(family, recompute):
    root, left, right = tokens(70, 0), tokens(20, 1), tokens(20, 2)
    sequences = [
        *(root + branch + tokens(n, n) for branch in (left, right) for n in (1, 9, 257)),
        root + left,  # It ends at an inner node.
        *((*root, *left, 1, end) for end in (2, 3)),  # They share one more token.
        *((3, 4, *tokens(n, n)) for n in (2, 30)),
        (5,),
    ]
    network, model = choose_tier(tiny.make_module(family), "shared", 512), tiny.make_module(family)
    tree = build_tree(sequences)
    logits = network.head.logits(network.features(tree, recompute))
    ours = torch.cat([logits[path] for path in tree.paths])
    theirs = torch.cat([model(torch.tensor([x]), use_cache=False).logits[0] for x in sequences])
    assert stock.distance(ours, theirs) < 1e-5
    pairs = ((network.module, ours), (model, theirs))
    assert_close(model, *(stock.gradient(module, x.sin().mean()) for module, x in pairs))


@pytest.mark.parametrize("family", tiny.HYBRID)
def test_a_whole_step_and_its_export(train, tiny_model, capsys, family):
    run = train(SYSTEM_PROMPT, model=tiny_model(family), train=ONE_SGD_STEP)
    printed = capsys.readouterr().err
    assert "with model.tier=shared" in printed
    assert "failed its check" not in printed
    assert_step_is_stock(tiny_model(family), run)


@pytest.mark.parametrize("family", tiny.HYBRID)
def test_forks_and_preemption_give_the_tokens_of_the_stock_cache(family):
    prompts = requests([tokens(40, 0) + tokens(n, n) for n in (1, 5, 30)] + [(7,)])
    plain = make_sampler(choose_tier(tiny.make_module(family), "plain", 512), chat=ENDLESS)
    expected = ids(plain.sample(prompts, sampling(3, 26)))
    network = choose_tier(tiny.make_module(family), "shared", 512)
    for budget in (10_000, 150):
        sampler = make_sampler(network, budget, chat=ENDLESS)
        groups = sampler.sample(prompts, sampling(3, 26))
        assert (sampler.pop_metrics()["sampler/preemptions"] > 0) == (budget == 150)
        assert ids(groups) == expected
        assert_stock_logprobs(tiny.make_module(family), groups)


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "nemotron_h"])
def test_a_system_prompt_and_each_turn_are_prefilled_once(family):
    network, model = choose_tier(tiny.make_module(family), "shared", 1024), tiny.make_module(family)
    run, engine = count_tokens_run(network), Engine(network, ENDLESS, 10_000)
    histories = {n: (*tokens(600, 0), n + 6, *tokens(20, n)) for n in range(3)}
    for turn in range(3):
        for n, prompt in histories.items():
            request = Request(prompt, sampling(new=4), (turn, n), concurrent_episodes=3)
            engine.add_request(3 * turn + n, request)
        ended = run_to_end(engine)
        for n, prompt in histories.items():
            reply = ended[3 * turn + n]
            expected = stock.logprobs(model, prompt, tuple(reply.tokens))
            assert stock.distance(torch.tensor(reply.logprobs), expected) < 1e-5
            histories[n] = (*prompt, *reply.tokens, 8, 9)
    assert max(run) == 512
    assert sum(run) == 600 + sum(len(history) - 600 - 3 for history in histories.values())


@pytest.mark.parametrize(
    ("family", "cache_tokens", "capture"),
    [("qwen3_5", 70, None), ("nemotron_h", 200, None), ("qwen3_5", 300, Capture)],
)
def test_random_requests_get_the_stock_logprobs_across_new_weights(family, cache_tokens, capture):
    """Requests continue earlier ones from any token, and some are aborted. Slots are scarce."""
    network, model = choose_tier(tiny.make_module(family), "shared", 512), tiny.make_module(family)
    engine = Engine(network.with_kernels(capture=capture), parts.make_chat(ends=ENDS), cache_tokens)
    rng, histories, prompts = random.Random(0), [tokens(40, 0), tokens(20, 1)], []

    def check(replies):
        for index, reply in replies.items():
            if reply and reply.tokens:
                expected = stock.logprobs(model, prompts[index], tuple(reply.tokens))
                assert (torch.tensor(reply.logprobs) - expected).abs().max() < 1e-4
                histories.append((*prompts[index], *reply.tokens))

    for _ in range(2):
        for _ in range(14):
            history = rng.choice(histories)
            prompt = history[: rng.choice([None, rng.randint(1, len(history))])]
            prompt += tokens(rng.choice([0, 1, 2, 17]), len(prompts))
            for _ in range(rng.randint(1, 3)):
                request = Request(prompt, sampling(new=9), (len(prompts),), concurrent_episodes=2)
                engine.add_request(len(prompts), request)
                prompts.append(prompt)
            for _ in range(rng.randint(0, 6)):
                check(engine.step())
            check({(index := rng.randrange(len(prompts))): engine.abort(index)})
        check(run_to_end(engine))
        engine.reset()
        for weight in (*network.module.parameters(), *model.parameters()):
            weight.data *= 1.1
    assert len(histories) > 40


@pytest.mark.parametrize(("family", "runs"), [("lfm2", 1), ("qwen3_5", 2)])
def test_short_responses_count_as_whole_chunks_against_the_memory_budget(family, runs):
    """The 20 responses add 20 tokens to the row, and 1,280 to the recurrence. 1,000 fit."""
    network, calls = parts.make_network(family), []
    network.module.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    examples = make_examples([[n, 7] for n in range(10, 30)], range(20))
    parts.make_learner(network, checkpointing="auto").update(examples, GRPO, lr=1)
    assert len(calls) == runs


@pytest.mark.parametrize("family", tiny.HYBRID)
def test_the_predicted_cache_sizes_are_the_real_ones(family):
    network = parts.make_network(family)
    engine = Engine(network, ENDLESS, 1000)
    engine.add_request(0, Request((7, 8), sampling(), ()))
    engine.step()
    runner = engine._core.runner
    token = sum(x[:, 0].nbytes for layer in runner._cache.layers for x in layer)
    state = sum(x[0].nbytes for x in runner._mixer_states.tensors)
    size = CacheSize.of(network.module, torch.float32)
    assert size == CacheSize(token, state)
    for spare in (10 * state, 100 * state, 10_000 * state):
        assert spare - state - token < size.total_bytes(size.tokens_within(spare)) <= spare


MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
UNLISTED = {
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "head_dim": 8},  # A layer has a mixer and attention.
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


@pytest.mark.parametrize(("family", "tier"), [("falcon_h1", "shared"), ("jamba", "plain")])
def test_another_family_gets_a_tier_on_which_it_is_right(monkeypatch, family, tier):
    monkeypatch.setitem(tiny.SHARED, family, (family, UNLISTED[family]))
    network, prompts = parts.make_network(family), [tokens(40, 0) + tokens(n, n) for n in (3, 20)]
    assert network.tier == tier
    groups = make_sampler(network).sample(requests(prompts), sampling(2, 5))
    assert_stock_logprobs(tiny.make_module(family), groups)


def test_the_plan_says_when_more_devices_would_not_help(command, tmp_path):
    AutoConfig.for_model("qwen3_next").save_pretrained(tmp_path / "80b")
    status, _, error = command("plan", f"model={tmp_path / '80b'}", "--memory", 64)
    assert status == 2
    message = " ".join(error.split())
    assert "at most 2 for this model, so the built-in sampler needs over 80 GB" in message


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "lfm2"])
def test_the_sampler_decodes_with_the_trained_adapter(train, tiny_model, family):
    settings = {"model.lora.rank": 4, "train.lr": 0.02, "train.steps": 3}
    run = train(settings, model=str(tiny_model(family)))
    assert run.metrics[1]["grad_norm"] > 0
    assert run.metrics[-1]["mismatch/prob_error"] < 1.0001


def test_lora_cannot_target_the_convolution(train, tiny_model):
    with pytest.raises(UserError, match="cannot hold the convolution"):
        train({"model.lora": {"rank": 32, "targets": ["conv.conv"]}}, model=str(tiny_model("lfm2")))


def ignore_the_state(monkeypatch):
    monkeypatch.setattr(mixers.MixerCall, "__call__", lambda self, _: CALL(self, ()))


def detach_the_state(monkeypatch):
    detached = lambda self, initial: CALL(self, tuple(x.detach() for x in initial))  # noqa: E731
    monkeypatch.setattr(mixers.MixerCall, "__call__", detached)


def miss_the_mixers(monkeypatch):
    monkeypatch.setattr(mixers, "mixers_of", lambda layer: [])


CALL = mixers.MixerCall.__call__


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (ignore_the_state, "outputs on a prefix tree are off"),
        (detach_the_state, "gradients on a prefix tree are off"),
        (miss_the_mixers, "carry state from one packed sequence to the next"),
    ],
)
def test_the_parity_check_rejects_a_wrong_state(monkeypatch, caplog, fault, why):
    fault(monkeypatch)
    with caplog.at_level(logging.INFO, "burnish"):
        assert not parts.make_network("lfm2", initializer_range=0.002).packs_sequences
    assert why in caplog.text
