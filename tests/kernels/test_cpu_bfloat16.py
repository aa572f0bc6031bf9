"""The C kernels in bfloat16.

With 16 lanes they use the CPU's dot-product instruction, if it has one. With fewer they never do.
"""

import logging
from dataclasses import replace

import pytest
import torch

from burnish.checks.kernels import choose_kernels
from burnish.checks.parity import choose_tier
from burnish.config.schema import LoraConfig, ModelConfig
from burnish.kernels.cpu import llama
from burnish.kernels.cpu.operators import CpuPagedLayout, CpuTreeLayout, PanelMatmul
from burnish.kernels.cpu.projection import project_rows
from burnish.model import frozen, loading, lora
from burnish.model.prefix_tree import build_tree
from tests.kernels.test_cpu import assert_batch_invariant
from tests.support import stock, tiny
from tests.support.attention import VARIANTS, Case
from tests.support.sampler import make_sampler, requests, sampling

pytestmark = [
    pytest.mark.usefixtures("simd_width"),
    pytest.mark.parametrize("simd_width", [4, 8, 16], ids="{} lanes".format, indirect=True),
]


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


def with_kernels(module):
    return choose_kernels(
        replace(choose_tier(module, "shared", 100), dtype=torch.bfloat16), 100, False
    )


@pytest.mark.parametrize(("depth", "width"), [(2, 1), (14, 33), (1200, 64)])
def test_matmul_rounds_the_exact_product_once(depth, width):
    """The inputs are small integers, so float32 holds every partial sum exactly."""
    torch.manual_seed(0)
    x, weight = (torch.randint(-50, 50, (n, depth)).float() for n in (200, width))
    bias = torch.randint(-50, 50, (width,)).float()
    with autocast():
        product = PanelMatmul(weight, bias)
    expected = (x.double() @ weight.double().T + bias).bfloat16()
    for rows in (*range(18), 97, 200):
        assert torch.equal(product(x[:rows]), expected[:rows])


def test_matmul_keeps_nan_and_infinity_in_their_own_rows():
    x = torch.tensor([[1.0, 2.0], [torch.nan, 0.0], [0.0, -torch.inf], [3e38, 3e38], [0.5, 0.25]])
    with autocast():
        y = PanelMatmul(torch.ones(1, 2), None)(x)[:, 0]
    expected = torch.tensor([3, torch.nan, -torch.inf, torch.inf, 0.75]).bfloat16()
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("rule", ["causal", "window"])
def test_attention(rule, variant):
    case = Case(rule, **VARIANTS[variant], dtype=torch.bfloat16)
    case.check_decoding(CpuPagedLayout)
    case.check_tree(CpuTreeLayout, 30, 4, 7)


def test_rows_are_gathered_and_projected():
    torch.manual_seed(0)
    table, vectors, rows = (
        torch.randn(9, 37).bfloat16(),
        torch.randn(8, 37),
        torch.tensor([8, 0, 8]),
    )
    gathered, projected = project_rows(table, vectors, rows)
    assert torch.equal(gathered, table[rows])
    assert stock.distance(projected, table[rows].double() @ vectors.double().T) < 1e-6


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"attention_bias": True, "mlp_bias": True}), ("qwen3", {}), ("gemma2", {})],
)
def test_the_kernels_are_as_accurate_as_stock_autocast(caplog, family, changes):
    def make_module():
        module = tiny.make_module(family, initializer_range=0.05, **changes)
        for vector in (p for p in module.parameters() if p.dim() == 1):  # They start as 0 or 1.
            vector.data += 0.3 * torch.randn_like(vector)
        return module

    with caplog.at_level(logging.INFO):
        network, model = with_kernels(make_module()), make_module()
    assert "passed their checks: tree attention, training, decoding." in caplog.text
    sampled = [
        t
        for group in make_sampler(network, ends=()).sample(requests(), sampling(new=20))
        for t in group
    ]
    tokens, upstream = tuple(6 + n * n % 37 for n in range(70)), torch.randn(70, 32)

    def gradient(features, module):
        return stock.flat(
            torch.autograd.grad((features * upstream).sum(), [*module.model.parameters()])
        )

    def run_stock():
        logprobs = [stock.logprobs(model, t.prompt_ids, t.response_ids) for t in sampled]
        return torch.cat(logprobs), model.model(torch.tensor([tokens])).last_hidden_state[0]

    exact_logprobs, exact_features = run_stock()
    with autocast():
        rounded_logprobs, rounded_features = run_stock()
        features = network.features(build_tree([tokens]))
    logprobs = torch.tensor([x for t in sampled for x in t.logprobs])
    assert stock.distance(logprobs, exact_logprobs) < 1.5 * stock.distance(
        rounded_logprobs, exact_logprobs
    )
    exact, rounded = (gradient(x, model) for x in (exact_features, rounded_features))
    assert stock.distance(gradient(features, network.module), exact) < 1.5 * stock.distance(
        rounded, exact
    )


def test_the_sampler_is_batch_invariant():
    assert_batch_invariant(with_kernels(tiny.make_module("qwen3", head_dim=40)))


@pytest.mark.parametrize("tied", [True, False])
def test_a_frozen_model_samples_exactly_as_a_trained_one(tmp_path, tied):
    """`burnish eval` stores the weights in bfloat16, and must repeat a run's own evaluation."""
    tiny.make_module(tie_word_embeddings=tied).bfloat16().save_pretrained(tmp_path)
    settings, cpu = ModelConfig(name=str(tmp_path)), torch.device("cpu")
    modules = loading.load_module(settings, cpu), frozen.load(settings, cpu, torch.bfloat16)
    trained, stored = map(with_kernels, modules)
    assert llama.is_batch_invariant(stored)
    expected = make_sampler(trained, ends=()).sample(requests(), sampling(new=20))
    assert make_sampler(stored, ends=()).sample(requests(), sampling(new=20)) == expected


def test_an_adapter_is_not_merged_into_rounded_weights():
    module = tiny.make_module()
    lora.add_adapter(module, LoraConfig(rank=3), seed=0)
    network = with_kernels(module)
    assert network.kernels.paged_layout is CpuPagedLayout
    with network.decoding() as prepared:
        assert lora.has_adapter(prepared.module)


def test_a_layer_with_an_odd_number_of_features_decodes_on_the_plain_path(caplog):
    network = with_kernels(tiny.make_module(intermediate_size=51))
    assert not network.uses_prepacked_weights
    assert "needs an even number of features" in caplog.text
