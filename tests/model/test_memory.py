from dataclasses import replace

import pytest
import torch

from burnish import UserError
from burnish.kernels.activation_cache_setup import BudgetedActivationCache
from burnish.memory import accounting, token_budget
from burnish.model import device
from tests.support import parts

TOKEN_BYTES = 4 * (2 * (32 + 16 + 16 + 32 + 48 + 48 + 32) + 48)
"""The outputs of the tiny model's linear layers, for one token."""


def test_token_budgets_follow_the_measured_costs(monkeypatch):
    network = parts.make_network(num_hidden_layers=12)
    weights = 4 * sum(p.numel() for p in network.module.parameters())
    monkeypatch.setattr(token_budget, "available_memory", lambda _: (2**30 + 4 * weights) / 0.6)
    budget = token_budget.measure_token_budget(network, copies=4)
    layers, kv_heads, head_dim = 12, 2, 8
    assert budget.cache == pytest.approx(2**30 / (layers * 2 * kv_heads * head_dim * 4), abs=1)
    assert budget.cache > budget.recomputed_activations > 3 * budget.activations


@pytest.mark.parametrize(("spare", "share"), [(3 * 2**28, 2**28), (2**40, 2**32)])
def test_the_activation_cache_takes_a_third_of_spare_memory_up_to_a_limit(
    monkeypatch, spare, share
):
    network = parts.make_network()
    weights = 4 * sum(p.numel() for p in network.module.parameters())
    monkeypatch.setattr(token_budget, "available_memory", lambda _: (spare + weights) / 0.6)
    cache = BudgetedActivationCache(network, step_tokens=10**9, requested=None)
    without = token_budget.measure_token_budget(network, 1)
    budget = token_budget.measure_token_budget(replace(network, hook=cache), 1)
    assert cache.reserve_memory(spare) == pytest.approx(share, abs=TOKEN_BYTES)
    assert budget.cache == pytest.approx(without.cache * (1 - share / spare), rel=1e-4)


def test_the_activation_cache_is_at_most_one_step_and_must_fit():
    network = parts.make_network()
    assert BudgetedActivationCache(network, 500, 10**18).reserve_memory(2**30) == 500 * TOKEN_BYTES
    with pytest.raises(UserError, match="`rollout.reuse_tokens` would take 1984000.0 GB"):
        BudgetedActivationCache(network, 10**12, 10**18).reserve_memory(2**30)


def test_available_gpu_memory_is_free_plus_reserved(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (30, 80))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5)
    assert device.available_memory(torch.device("cuda")) == 35


def test_a_cgroup_limit_caps_available_memory(monkeypatch, tmp_path):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text("1000000\n")
    monkeypatch.setattr(
        device, "_CGROUP_LIMITS", [tmp_path / n for n in ("unlimited", "limited", "none")]
    )
    assert device.available_memory(torch.device("cpu")) == 1_000_000


@pytest.mark.parametrize(("gpus", "expected"), [(0, "cpu"), (2, "cuda")])
def test_the_device_is_chosen_at_run_time(monkeypatch, gpus, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert device.choose_device("auto").type == expected
    with pytest.raises(UserError, match=f"`run.device` is cuda:2.*sees {gpus} GPUs"):
        device.choose_device("cuda:2")


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", torch.float32), ("gemma2", torch.float32), ("gemma2", torch.bfloat16)],
)
def test_attention_scores_are_counted_if_the_plain_tier_saves_them(family, dtype):
    """They are the part of the saved bytes that grows with the square of the length."""
    network = replace(parts.make_network(family, "plain"), dtype=dtype)
    network.module._supports_sdpa = True  # A model with a softcap may still declare this.
    a, b, c = (token_budget._saved_bytes(network, n, recompute=False) for n in (16, 32, 48))
    per_pair = (a - 2 * b + c) / (2 * 16**2) / network.module.config.num_hidden_layers
    assert accounting.attention_score_bytes(network.module, dtype, 100) == 100 * per_pair
