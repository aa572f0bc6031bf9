"""The start-up check that enables a fast kernel only if it matches plain PyTorch."""

import logging
from dataclasses import replace

import pytest
import torch

from burnish.checks import kernels
from burnish.checks.kernels import (
    KernelCandidate,
    choose_kernels,
    enable_passing,
    probe_decoding,
    probe_training,
)
from burnish.checks.parity import choose_tier
from burnish.kernels.cpu import library
from burnish.model import hf_attention
from burnish.model.attention import AttentionMaskRule, TreeLayout
from burnish.model.network import Kernels, Network
from burnish.model.paged_attention import PagedLayout
from tests.support import parts, tiny
from tests.support.gradient import ONE_SGD_STEP, assert_step_is_stock
from tests.support.marks import needs_gcc


class Fine(TreeLayout):
    pass


class WrongBackward(TreeLayout):
    def attend(self, query, key, value, layer):
        return super().attend(query, key.detach(), value, layer)


class WrongAfterPrefill(PagedLayout):
    def read(self, *given):
        return 0.7 * super().read(*given)


class NotFinite(PagedLayout):
    def read(self, *given):
        return torch.nan * super().read(*given)


class Failing(PagedLayout):
    def read(self, *given):
        raise OSError("no driver\nand a long story")


def candidate(**kernels):
    return KernelCandidate(
        *kernels, lambda n: n.with_kernels(**kernels), (probe_training, probe_decoding)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kernels", "why"),
    [
        ({"tree_layout": WrongBackward}, "in training"),
        ({"paged_layout": WrongAfterPrefill}, "in decoding"),
        ({"paged_layout": NotFinite}, "off by nan"),
        ({"paged_layout": Failing}, "runs: no driver\nand a long story"),
    ],
)
def test_a_kernel_that_differs_or_fails_is_left_out_with_a_warning(caplog, kernels, why, dtype):
    network = replace(parts.make_network(), dtype=dtype)
    before = dict(network.module.named_parameters())
    with caplog.at_level(logging.WARNING):
        chosen = enable_passing(network, [candidate(**kernels), candidate(tree_layout=Fine)])
    assert chosen.kernels == Kernels(tree_layout=Fine)
    (warning,) = caplog.messages
    assert why in warning
    for name, parameter in network.module.named_parameters():
        assert parameter is before[name]
        assert parameter.grad is None


@pytest.mark.parametrize(("first", "chosen"), [(WrongBackward, Fine), (TreeLayout, TreeLayout)])
def test_a_fallback_is_tried_only_after_a_failure(first, chosen):
    both = candidate(tree_layout=first)._replace(fallback=candidate(tree_layout=Fine))
    assert enable_passing(parts.make_network(), [both]).kernels.tree_layout is chosen


@needs_gcc
@pytest.mark.parametrize("family", tiny.SHARED)
def test_the_c_kernels_pass_on_each_family(caplog, family):
    network = parts.make_network(family)
    with caplog.at_level(logging.INFO, "burnish"):
        choose_kernels(network, 64, compiling=True)
    assert caplog.messages[-1].endswith("passed their checks: tree attention, training, decoding.")


@needs_gcc
def test_the_probes_fit_in_a_short_context():
    network = choose_tier(tiny.make_module("gpt2", max_position_embeddings=12), "auto", 12)
    kernels = choose_kernels(network, 12, False).kernels
    assert Kernels.tree_layout is not kernels.tree_layout
    assert Kernels.paged_layout is not kernels.paged_layout


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.0.self_attn.sinks"])
def test_a_wrong_gradient_of_one_weight_fails_the_check(name):
    network = parts.make_network("gpt_oss")

    def corrupting(faster):
        with network.module.get_parameter(name).register_hook(
            lambda grad: grad * (1 + 0.1 * (faster.kernels != Kernels()))
        ):
            return probe_training(faster)

    assert (
        enable_passing(network, [candidate(tree_layout=Fine)._replace(probes=(corrupting,))])
        is network
    )


@needs_gcc
def test_a_mask_that_is_not_a_window_at_long_lengths_disables_fast_attention(caplog, monkeypatch):
    def with_first_token_and_window(**_):
        return AttentionMaskRule(lambda q, k: (k <= q) & ((k == 0) | (k > q - 300)), causal=False)

    network = parts.make_network()
    monkeypatch.setitem(
        hf_attention.AttentionMaskInterface._global_mapping, "burnish", with_first_token_and_window
    )
    short, long = (choose_kernels(network, length, False).kernels for length in (250, 400))
    assert short.tree_layout is not TreeLayout
    assert (long.tree_layout, long.paged_layout) == (TreeLayout, PagedLayout)
    assert "a pattern other than a window" in caplog.text


@pytest.mark.parametrize("gcc", ["absent", pytest.param("broken", marks=needs_gcc), "unwanted"])
def test_a_run_needs_no_compiler(train, tiny_model, monkeypatch, capsys, gcc):
    monkeypatch.setattr(library, "FLAGS", ("--no-such-flag",))
    if gcc == "absent":
        monkeypatch.setattr(kernels, "can_build", lambda: False)
    run = train({"model.kernels": "plain" if gcc == "unwanted" else "auto"}, train=ONE_SGD_STEP)
    said = " ".join(capsys.readouterr().err.split())
    assert ("gcc failed" in said) == (gcc == "broken")
    assert ("with gcc, there are faster" in said) == (gcc == "absent")
    assert "passed their checks" not in said
    assert_step_is_stock(tiny_model(), run)


@needs_gcc
def test_the_decoding_kernels_are_not_checked_for_a_model_that_never_samples(monkeypatch):
    network = parts.make_network()
    monkeypatch.setattr(Network, "decoding", lambda *_: pytest.fail("It prepacked the weights."))
    chosen = choose_kernels(network, 100, False, is_sampler=False).kernels
    assert chosen.tree_layout is not TreeLayout


def test_no_kernel_passes_if_the_plain_path_overflows(monkeypatch):
    warnings = []
    monkeypatch.setattr(
        kernels.log, "warning", lambda text, *values: warnings.append(text % values)
    )
    network = replace(parts.make_network(), dtype=torch.float16)

    def probe(network):
        is_plain = network.kernels == Kernels()
        return [torch.tensor([1e5 if is_plain else 1.0]).to(network.dtype).float()]

    wrong = candidate(tree_layout=Fine)._replace(probes=(probe,))
    assert enable_passing(network, [wrong]) is network
    assert "plain PyTorch itself overflows in torch.float16" in warnings[0]


@pytest.mark.parametrize("older_api", [True, False])
def test_tf32_is_off_in_a_check_whichever_api_turned_it_on(older_api):
    matmul = torch.backends.cuda.matmul
    try:
        if older_api:
            torch.set_float32_matmul_precision("high")
        else:
            matmul.fp32_precision = "tf32"
        with kernels.in_full_precision():
            assert (matmul.fp32_precision, matmul.allow_tf32) == ("ieee", False)
        assert matmul.fp32_precision == "tf32"
        assert not older_api or torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
