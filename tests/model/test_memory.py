import pytest
import torch

from burnish import UserError
from burnish.memory import token_budget
from burnish.model import device
from tests.support import parts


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
    without, budget = (token_budget.measure_token_budget(network, 1, step) for step in (0, 10**9))
    widths = 2 * (32 + 16 + 16 + 32 + 48 + 48 + 32) + 48
    assert budget.activation_cache == pytest.approx(share / (4 * widths), abs=1)
    assert budget.cache == pytest.approx(without.cache * (1 - share / spare), rel=1e-4)


def test_the_activation_cache_is_at_most_one_step_and_must_fit():
    network = parts.make_network()
    assert (
        token_budget.measure_token_budget(
            network, 1, step_tokens=500, reuse_tokens=10**18
        ).activation_cache
        == 500
    )
    with pytest.raises(UserError, match="`rollout.reuse_tokens` would take 1984000.0 GB"):
        token_budget.measure_token_budget(network, 1, step_tokens=10**12, reuse_tokens=10**18)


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
