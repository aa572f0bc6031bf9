"""The parity check, which chooses between the packed path and the plain path."""

import logging
import os

import pytest
import torch
import transformers

from burnish import UserError
from burnish.checks.parity import choose_tier
from burnish.model import hf_head
from tests.support import parts, stock, tiny

DYNAMIC = {
    "max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
}


@pytest.mark.parametrize(
    ("family", "changes", "why"),
    [
        ("bloom", {}, "attention interface"),
        ("llama4_tuned", {}, "index in the packed row"),
        ("llama", DYNAMIC, "RoPE depends on the input's length"),
    ],
)
def test_one_line_says_which_tier_and_why(caplog, family, changes, why):
    with caplog.at_level(logging.INFO, "burnish"):
        assert not parts.make_network(family, **changes).packs_sequences
    (line,) = [r.getMessage() for r in caplog.records if r.name.startswith("burnish")]
    assert "model.tier=plain" in line
    assert why in line


def test_an_explicit_shared_tier_is_used_or_refused():
    assert parts.make_network("llama", "shared").packs_sequences
    with pytest.raises(UserError, match="`model.tier` is shared.*attention interface"):
        parts.make_network("bloom", "shared")


def test_a_model_that_ignores_position_ids_fails_the_logit_comparison(caplog):
    module = tiny.make_module()
    rotary = module.model.rotary_emb
    stock_forward = rotary.forward

    def by_row(x, position_ids):
        packed = x.shape[1] > 1
        return stock_forward(x, torch.arange(x.shape[1])[None] if packed else position_ids)

    rotary.forward = by_row
    with caplog.at_level(logging.INFO, "burnish"):
        assert not choose_tier(module, "auto", 64).packs_sequences
    assert "logits in training are off by" in caplog.text


def test_dynamic_rope_is_packed_up_to_its_switch_length():
    assert choose_tier(tiny.make_module(**DYNAMIC), "auto", max_seq_len=16).packs_sequences


def test_dynamic_rope_forgets_a_longer_sequence():
    learner = parts.make_learner(parts.make_network(**DYNAMIC))
    long, short = (parts.make_trajectory(range(6, n), (9, 9)) for n in (46, 30))
    (first,) = learner.score([short])
    learner.score([long])
    assert torch.equal(learner.score([short])[0].logprob, first.logprob)


@pytest.mark.parametrize(
    ("family", "scale", "softcap"),
    [("llama", 1, None), ("cohere", 0.25, None), ("granite", 1 / 3, None), ("gemma2", 1, 2.0)],
)
def test_the_head_is_measured(family, scale, softcap):
    head = hf_head.measure_head(tiny.make_module(family))
    assert head.weight is not None
    assert (head.scale, head.softcap) == (pytest.approx(scale), softcap)


def test_a_head_of_another_form_falls_back_to_the_stock_logits():
    module = tiny.make_module()

    def clamp(_, inputs, output):
        output.logits = output.logits.clamp(-1, 50)

    module.register_forward_hook(clamp)
    prompt, response = (7, 8, 9), (10, 11, 12)
    expected = stock.logprobs(module, prompt, response)
    network = choose_tier(module, "auto", 64)
    (scores,) = parts.make_learner(network).score([parts.make_trajectory(prompt, response)])
    assert network.head.weight is None
    assert stock.distance(scores.logprob, expected) < 1e-5


def test_libraries_that_default_to_tf32_are_checked_without_it(monkeypatch):
    def round_like_a_gpu(_, inputs, output):
        is_exact = os.environ.get("TRITON_F32_DEFAULT") == "ieee"
        is_exact &= torch.backends.cudnn.conv.fp32_precision == "ieee"
        return output if is_exact else output * (1 + 1e-3 * torch.randn_like(output))

    monkeypatch.delenv("TRITON_F32_DEFAULT", raising=False)
    module = tiny.make_module()
    module.model.norm.register_forward_hook(round_like_a_gpu)
    assert choose_tier(module, "auto", 64).packs_sequences
    assert torch.backends.cudnn.allow_tf32
    assert "TRITON_F32_DEFAULT" not in os.environ


def test_a_model_whose_stock_cache_is_wrong_is_refused_with_the_version(monkeypatch):
    monkeypatch.setattr(transformers.Cache, "reorder_cache", lambda *_: None)
    with pytest.raises(
        UserError, match=f"not supported with transformers {transformers.__version__}"
    ):
        parts.make_network("bloom")


def test_weights_that_are_not_finite_are_refused():
    module = tiny.make_module()
    module.model.norm.weight.data[0] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        choose_tier(module, "auto", 64)
