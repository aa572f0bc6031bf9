"""The C kernels, at each SIMD width that they can be built for."""

from dataclasses import replace

import pytest
import torch

from burnish.checks.parity import choose_tier
from burnish.inference.sampling import TokenRng, sample_tokens
from burnish.kernels.cpu import llama
from burnish.kernels.cpu.llama import fused_layers
from burnish.kernels.cpu.operators import CpuPagedLayout, CpuTreeLayout, PanelMatmul, sample_rows
from burnish.model import hf_layers
from burnish.model.network import Kernels
from burnish.model.prefix_tree import build_tree
from burnish.types import Distribution
from tests.support import parts, stock, tiny
from tests.support.attention import RULES, VARIANTS, Case
from tests.support.sampler import PROMPTS, assert_stock_logprobs, make_sampler, requests, sampling

pytestmark = pytest.mark.usefixtures("simd_width")

FUSED = Kernels(
    CpuTreeLayout, CpuPagedLayout, PanelMatmul, fuse=fused_layers, sample_rows=sample_rows
)
YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize(("depth", "width"), [(1, 1), (7, 33), (600, 64), (256, 50)])
def test_matmul_takes_any_shape_and_its_rows_are_independent(depth, width):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(200, depth), torch.randn(width, depth), torch.randn(width)
    product = PanelMatmul(weight, bias)
    whole = product(x)
    assert stock.distance(whole, x.double() @ weight.double().T + bias) < 1e-6
    for rows in (*range(15), 97):
        buffer = torch.full((rows + 1, width), 7.0)
        product(x[:rows], buffer[:rows])
        assert torch.equal(buffer[:rows], whole[:rows])
        assert (buffer[rows] == 7).all()
    assert torch.equal(product(x.T.contiguous().T[None])[0], whole)


def test_matmul_rejects_a_wrong_output_dtype_or_width():
    product = PanelMatmul(torch.ones(3, 4), None)
    with pytest.raises(TypeError, match="float32"):
        product(torch.ones(2, 4), torch.ones(2, 3, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="4 features, not 5"):
        product(torch.ones(2, 5))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("rule", RULES)
def test_attention(rule, variant):
    case = Case(rule, **VARIANTS[variant])
    case.check_decoding(CpuPagedLayout)
    case.check_tree(CpuTreeLayout, 3, 4, 5)
    case.check_tree(CpuTreeLayout, 130, 40, 70)


def test_multithreaded_kernels_are_correct_and_deterministic():
    torch.set_num_threads(3)
    case = Case("causal", dim=32, value_dim=32)
    case.check_decoding(CpuPagedLayout)
    case.check_tree(CpuTreeLayout, 130, 40, 70)
    inputs = [x.requires_grad_() for x in case.inputs(300)]
    layout = CpuTreeLayout(build_tree([(1,) * 200, (2,) * 100]), case.device)
    first, second = (
        stock.flat(torch.autograd.grad(layout.attend(*inputs, case.layer).square().sum(), inputs))
        for _ in range(2)
    )
    assert torch.equal(first, second)


def test_a_nan_in_a_visible_key_is_not_lost():
    case = Case("causal")
    query, key, value = case.inputs(40)
    key[0, 0, 20, 0] = torch.nan
    out = CpuTreeLayout(build_tree([(1,) * 40]), case.device).attend(query, key, value, case.layer)
    assert out[0, :2, 20:].isnan().all()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 51}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {"rms_norm_eps": 0.1}),
        ("mistral", {"rope_parameters": YARN}),
    ],
)
def test_a_fused_layer_gives_the_stock_logprobs(family, changes):
    def module():
        made = tiny.make_module(family, **changes)
        for vector in (p for p in made.parameters() if p.dim() == 1):  # they start as 0 or 1
            vector.data += 0.3 * torch.randn_like(vector)
        return made

    network, model, calls = (
        replace(choose_tier(module(), "shared", 64), kernels=FUSED),
        module(),
        [],
    )
    network.module.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append("stock MLP"))
    network.module.model.register_forward_hook(lambda *_: calls.append("stock pass"))
    assert_stock_logprobs(model, make_sampler(network).sample(requests(), sampling(new=20)))
    assert calls == ["stock pass"]


def test_a_model_whose_rope_can_switch_is_fused_one_layer_at_a_time():
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}
    network = replace(choose_tier(tiny.make_module(**dynamic), "shared", 32), kernels=FUSED)
    with network.decoding() as prepared:
        assert prepared.fused_decoder is None
    sampled = make_sampler(network).sample(requests(), sampling(new=10))
    assert_stock_logprobs(tiny.make_module(**dynamic), sampled)


@pytest.mark.parametrize("vocabulary", [1, 2, 49, 50, 5000])
def test_sampling_gives_the_same_tokens_as_pytorch(vocabulary):
    torch.manual_seed(0)
    logits = 3 * torch.randn(300, vocabulary)
    choices = [Distribution(), Distribution(0), Distribution(0.7, top_k=5)]

    def sample(kernel):
        rngs = [TokenRng([row]) for row in range(300)]
        return sample_tokens(logits.clone(), choices * 100, rngs, kernel)

    fast, plain = sample(sample_rows), sample(None)
    assert torch.equal(fast.tokens, plain.tokens)
    assert (fast.logprobs - plain.logprobs).abs().max() < 2e-6


@pytest.mark.parametrize("noise", [None, torch.ones(3, 2, 4)])
def test_sampling_reports_logits_that_are_not_finite(noise):
    logits = torch.zeros(3, 15)
    logits[0, 14], logits[1, 3], logits[2] = torch.nan, torch.inf, torch.nan
    tokens, logprobs = sample_rows(logits, noise, 4)
    assert logprobs.isnan().all()
    assert ((tokens >= 0) & (tokens < 15)).all()


def assert_batch_invariant(network):
    """Log-probs keep every bit, whatever the batch, the preemptions and the number of threads."""
    assert llama.is_batch_invariant(network)
    prompts, long = requests([*PROMPTS, tuple(range(6, 45))]), sampling(new=24)
    together = make_sampler(network, ends=()).sample(prompts, long)
    assert make_sampler(network, 130, ends=()).sample(prompts[::-1], long) == together[::-1]
    torch.set_num_threads(3)
    alone = make_sampler(network, ends=()).sample(prompts[-1:], sampling(1, 24))
    assert alone == [together[-1][:1]]


def test_the_sampler_is_batch_invariant():
    assert_batch_invariant(replace(parts.make_network("qwen3", head_dim=40), kernels=FUSED))


def test_only_llama_style_layers_are_fused():
    others = [tiny.make_module(hidden_act="gelu"), tiny.make_module("granite")]
    wrapped = tiny.make_module()
    wrapped.model.layers[0].mlp.up_proj = torch.nn.Sequential(wrapped.model.layers[0].mlp.up_proj)
    found = [llama.find_fusable_layers(x, hf_layers.linear_layers(x)) for x in (*others, wrapped)]
    assert [len(layers) for layers in found] == [0, 0, 1]
