"""The CUDA graph bookkeeping, with a fake capture on a CPU. `tests/gpu` runs real graphs."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from burnish.inference import engine
from burnish.memory.token_budget import TokenBudget
from burnish.model.cuda_graphs import DecodeGraphs
from burnish.model.kv_cache import TokenSpan, build_metadata
from burnish.model.network import Kernels
from burnish.weight_sync.colocated import InferenceCopy
from tests.support import parts, tiny
from tests.support.capture import Capture
from tests.support.sampler import (
    PROMPTS,
    assert_stock_logprobs,
    ids,
    make_sampler,
    requests,
    sampling,
)


def graphed(family="llama"):
    capture = Capture()
    return replace(parts.make_network(family), kernels=Kernels(capture=lambda: capture)), capture


def test_a_bucket_holds_its_rows_and_wastes_few():
    sizes = {1: 8, 8: 8, 9: 16, 17: 32, 33: 64, 225: 256, 256: 256}
    assert {rows: DecodeGraphs.padded_shape(rows, 1)[0] for rows in sizes} == sizes
    assert [DecodeGraphs.padded_shape(1, pages)[1] for pages in (1, 16, 17)] == [16, 16, 128]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2"])
@pytest.mark.parametrize("budget", [10_000, 300])
def test_replayed_passes_give_the_same_tokens_and_the_stock_logprobs(monkeypatch, family, budget):
    monkeypatch.setattr(engine, "_STEPS_PER_SYNC", 5)
    (network, capture), model = graphed(family), tiny.make_module(family)
    groups = make_sampler(network, budget, ends=[10]).sample(requests(), sampling(new=22))
    plain = make_sampler(parts.make_network(family), ends=[10]).sample(requests(), sampling(new=22))
    assert ids(groups) == ids(plain)
    assert capture.captures <= 3 < 10 < capture.replays
    assert_stock_logprobs(model, groups)


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_in_bfloat16_a_pass_casts_no_matrix_and_a_graph_holds_its_own_casts(family):
    """A cast that autocast had cached would be freed while the graph still reads it."""
    casts = []

    class RecordCasts(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten._to_copy.default and args[0].requires_grad:
                casts[-1].append(args[0].dim())
            return operation(*args, **kwargs or {})

    def run_twice(work):
        for _ in range(2):
            casts.append([])
            with RecordCasts():
                work()
        return work

    network = replace(parts.make_network(family), dtype=torch.bfloat16)
    network = network.with_kernels(capture=lambda: run_twice)
    make_sampler(network, ends=()).sample(requests(PROMPTS[:1]), sampling(1, 2))
    assert casts[0] == casts[1]
    assert set(casts[0]) == {1}  # The biases.


def test_graphs_are_captured_again_only_after_a_tensor_that_they_read_has_moved():
    capture, weight = Capture(), torch.ones(1)
    graphs = DecodeGraphs(lambda: capture, torch.device("cpu"))
    for tensor, captures in [(weight, 1), (weight.detach(), 1), (torch.full((1,), 2.0), 2)]:
        graphs.bind([tensor])
        graphs.set_batch(build_metadata([TokenSpan(0, (), [1], 0, 1)], ()))
        assert graphs.run(lambda x, _, w=tensor: w * x, torch.tensor([3])) == 3 * tensor
        assert capture.captures == captures


def test_the_samplers_weights_are_kept_if_a_micro_batch_can_spare_their_memory():
    budget = TokenBudget(9, activations=2000, recomputed_activations=16000, spare_bytes=100)
    kept = budget.keep_sampler_weights_if_room(75, max_seq_len=4000, checkpointing="auto")
    assert kept == TokenBudget(9, 500, 4000, spare_bytes=25, keeps_sampler_weights=True)
    for case in [(75, 4001, "auto"), (75, 10, False), (90, 10, True), (200, 10, True)]:
        assert budget.keep_sampler_weights_if_room(*case) == budget


@pytest.mark.parametrize("keep", [True, False])
def test_a_sharded_policys_copy_gets_new_weights_and_keeps_its_addresses_if_it_may(keep):
    copy, cpu = InferenceCopy(parts.make_network(), stays_allocated=keep), torch.device("cpu")
    own = dict(copy.network.module.named_parameters())
    old, new = ({name: torch.randn_like(x) for name, x in own.items()} for _ in range(2))
    copy.fill(old.items(), cpu)
    addresses = [x.data_ptr() for x in own.values()]
    copy.free(cpu)
    assert {x.numel() > 0 for x in own.values()} == {keep}
    copy.fill(new.items(), cpu)
    assert all(torch.equal(own[x], new[x]) and not torch.equal(old[x], new[x]) for x in own)
    assert ([x.data_ptr() for x in own.values()] == addresses) == keep


def test_the_host_synchronizes_only_every_16_steps(monkeypatch):
    reads = []
    for name in ("item", "tolist", "__bool__", "__int__", "numpy", "cpu"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, m=method: reads.append(1) or m(x))
    endless = parts.make_chat(tiny.make_tokenizer(template=None, eos_token=None))
    sampler = make_sampler(graphed()[0], chat=endless)

    def reads_for(new):
        reads.clear()
        assert {
            len(r) for r in ids(sampler.sample(requests(PROMPTS[:1]), sampling(new=new)))[0]
        } == {new}
        return len(reads)

    assert reads_for(49) - reads_for(17) == 4  # Twice more, for tokens and log-probs.
