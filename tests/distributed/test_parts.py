"""The parts of a run on several ranks that need no second process."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from burnish.distributed.data_parallel import balance_batches, balance_groups
from burnish.errors import SamplerLost
from burnish.memory import cuda_allocator
from burnish.model import hf_layers
from burnish.weight_sync import dedicated, vllm_ipc
from burnish.weight_sync.channel import WeightChannel, create_pair_group
from tests.support import parts, tiny


def test_the_costliest_item_goes_to_the_least_loaded_rank():
    assert balance_batches([1, 7, 3, 4, 5], 2) == [[1, 2], [0, 3, 4]]
    assert balance_batches([2], 3) == [[0], [], []]


def test_groups_stay_whole_and_are_balanced_by_tokens():
    lengths = {1: (30, 30), 2: (10, 10), 3: (10, 10), 4: (9, 9)}
    units = [[parts.make_trajectory([p], [5] * n)] for p, pair in lengths.items() for n in pair]
    assert balance_groups(units, size=2, ranks=2) == [[0, 1], [2, 3, 4, 5, 6, 7]]


def test_groups_that_share_a_prompt_can_go_to_different_ranks():
    assert balance_groups([[parts.make_trajectory()]] * 4, size=2, ranks=2) == [[0, 1], [2, 3]]


@given(st.lists(st.integers(0, 20), min_size=1, max_size=6), st.integers(1, 25))
def test_weights_of_any_size_are_sent_through_a_bucket_of_any_size(sizes, capacity):
    dtypes, wire = (torch.bfloat16, torch.float32), []
    sent = [torch.randn(size, 3, dtype=dtypes[n % 2]) for n, size in enumerate(sizes)]
    bucket = torch.empty(capacity, dtype=torch.uint8)
    dedicated.send_in_buckets(sent, bucket, lambda values: wire.append(values.clone()))
    assert all(0 < len(values) <= capacity for values in wire)
    received, total = [torch.zeros_like(x) for x in sent], sum(x.nbytes for x in sent)
    dedicated.receive_in_buckets(received, total, bucket, lambda values: values.copy_(wire.pop(0)))
    assert not wire
    assert all(map(torch.equal, sent, received))


@pytest.mark.parametrize("stuck_in", ["the call", "the kernel"])
def test_a_canceled_channel_aborts_its_group_once_no_call_is_inside_it(stuck_in):
    entered, returned, aborted = (threading.Event() for _ in range(3))

    def broadcast(tensor, root):
        entered.set()
        returned.wait(30 * (stuck_in == "the call"))
        return SimpleNamespace(is_completed=lambda: False)

    channel = WeightChannel(seconds=30)
    channel.connect(lambda: SimpleNamespace(broadcast=broadcast, abort=aborted.set))
    threading.Thread(target=lambda: (entered.wait(30), channel.cancel())).start()
    channel.transfer(torch.zeros(1))
    assert "the sampler has failed" in channel.failure
    assert stuck_in == "the kernel" or not aborted.is_set()
    returned.set()
    assert aborted.wait(30)


def test_only_a_weight_channels_nccl_group_is_created_without_the_watchdog(monkeypatch):
    name = "TORCH_NCCL_BLOCKING_WAIT"
    monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", lambda *_: os.environ[name], False)
    rendezvous = SimpleNamespace(store=str, timeout=1)
    assert create_pair_group(rendezvous, "pair", 0, torch.device("cuda")) == "1"
    assert name not in os.environ


def test_a_failure_of_ipc_in_vllm_names_the_other_transfer():
    class Server:
        def sleep(self):
            raise SamplerLost("It failed.")

    ranks = SimpleNamespace(call_all=lambda call: None)
    lost = vllm_ipc.IpcTransfer(ranks, 1).send([server := Server()]).lost
    assert str(lost[server]).startswith("It failed. If")
    assert "engine.transfer=storage" in str(lost[server])


ON, OFF = "expandable_segments:True", "expandable_segments:False"


@pytest.mark.parametrize(
    ("given", "supported", "expected"),
    [
        ("", True, [ON, f"{ON},{OFF}", ON]),
        ("", False, [ON, OFF]),
        (OFF, True, []),
        ("max_split_size_mb:512", True, []),
        (
            f"max_split_size_mb:512,{ON}",
            True,
            [f"max_split_size_mb:512,{ON}{x}" for x in (f",{OFF}", "")],
        ),
    ],
)
def test_expandable_segments_yield_to_the_user_and_to_ipc(monkeypatch, given, supported, expected):
    def allocate(size, device):
        if not supported:
            raise RuntimeError("CUDA driver error: operation not supported")

    applied = []
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", given)
    monkeypatch.setattr(cuda_allocator, "_own_settings", "")
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", applied.append)
    monkeypatch.setattr(torch, "empty", allocate)
    cuda_allocator.enable_expandable_segments(torch.device("cuda"))
    with cuda_allocator.shareable_allocations():
        assert not applied or applied[-1].endswith(OFF)
    assert applied == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_checksum_detects_one_changed_bit_and_swapped_rows(dtype):
    weight = torch.randn(5, 7, dtype=dtype, generator=torch.Generator().manual_seed(0))
    nudged = weight.clone()
    nudged[3, 2] = nudged[3, 2].nextafter(torch.tensor(9.0, dtype=dtype))
    assert len({int(dedicated.checksum(x)) for x in (weight, nudged, weight.flip(0))}) == 3


@pytest.mark.parametrize(
    ("family", "changes", "kept"),
    [
        ("llama", {}, 2),
        ("deepseek_v3", {"first_k_dense_replace": 3}, 4),
        ("gemma3", {"layer_types": ["sliding_attention"] * 4 + ["full_attention"] * 2}, 5),
    ],
)
def test_first_layers_only_keeps_each_kind_of_layer(family, changes, kept):
    module = tiny.make_module(family, num_hidden_layers=6, **changes)
    names = list(module.state_dict())
    with hf_layers.first_layers_only(module):
        assert len(hf_layers.decoder_layers(module)) == kept
    assert list(module.state_dict()) == names
