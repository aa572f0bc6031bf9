import pytest
import torch

from burnish import UserError
from burnish.model import device, memory
from tests.support import parts


def test_room_follows_the_measured_costs(monkeypatch):
    network = parts.make_network(num_hidden_layers=12)
    weights = 4 * sum(p.numel() for p in network.module.parameters())
    monkeypatch.setattr(memory, "total_memory", lambda _: (2**30 + 4 * weights) / 0.6)
    room = memory.measure_room(network, copies=4)
    layers, kv_heads, head_dim = 12, 2, 8
    assert room.cache == pytest.approx(2**30 / (layers * 2 * kv_heads * head_dim * 4), abs=1)
    assert room.cache > room.recomputed_activations > 3 * room.activations


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limited").write_text("1000000\n")
    monkeypatch.setattr(
        device, "_CGROUP_LIMITS", [tmp_path / n for n in ("unlimited", "limited", "none")]
    )
    assert device.total_memory(torch.device("cpu")) == 1_000_000


@pytest.mark.parametrize(("gpus", "expected"), [(0, "cpu"), (2, "cuda")])
def test_the_device_is_chosen_at_run_time(monkeypatch, gpus, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert device.choose_device("auto").type == expected
    with pytest.raises(UserError, match=f"`run.device` is cuda:2.*sees {gpus} GPUs"):
        device.choose_device("cuda:2")
