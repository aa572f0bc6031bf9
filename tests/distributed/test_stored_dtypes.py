"""In bfloat16, samplers and the frozen models of a sharded learner store their weights that way."""

import peft
import pytest
import torch

from burnish.config.schema import ModelConfig
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.weights import ModelWeights
from burnish.launch.proxies import RemoteLearner
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.learner.sharded_model import SamplerPlacement, copy_without_weights
from burnish.memory import accounting
from burnish.model import hf_head, moe
from burnish.model.network import Network
from burnish.model.prefix_tree import build_tree
from burnish.tools.export import export
from burnish.weight_sync.colocated import InferenceCopy
from burnish.workers.rpc import rpc
from tests.support import parts, stock, workers

CPU = torch.device("cpu")
BFLOAT16 = {"model.dtype": "bfloat16", "algorithm.kl_coef": 0.1, "train.lr": 0.01}


def is_cast(name):
    """Whether a weight of Llama or Qwen3-MoE, with an untied head, is one of the big matrices."""
    return name.replace(".base_layer", "").endswith(("_proj.weight", "_proj", "lm_head.weight"))


def in_bfloat16(module):
    moe.wrap_routers(module)
    return Network(module, hf_head.measure_head(module), False, torch.bfloat16)


def decoding_logits(network):
    with network.decoding() as decoder, decoder.inference_context():
        return decoder.head.logits(decoder.features(build_tree([(1, 7, 9, 20, 8)], share=False)))


@pytest.mark.parametrize(
    ("family", "tied"), [("llama", True), ("qwen2", False), ("qwen3_moe", False)]
)
def test_a_dedicated_sampler_gives_the_logits_of_float32_weights(
    tiny_model, monkeypatch, family, tied
):
    monkeypatch.setattr("burnish.learner.sharded_model.return_freed_memory", lambda: None)
    folder = tiny_model(family, tie_word_embeddings=tied)
    placement = SamplerPlacement(CPU, 1, ParallelAxis(), sharded_learner=False)
    module = placement.load_policy(ModelConfig(name=str(folder), dtype="bfloat16"))
    planned = accounting.sampler_bytes(module, torch.bfloat16, sharded=False)
    network, _ = placement.shard(in_bfloat16(module))
    assert torch.equal(decoding_logits(network), decoding_logits(in_bfloat16(stock.load(folder))))
    for name, weight in module.named_parameters():
        assert (weight.dtype == torch.bfloat16) == (is_cast(name) and "experts" not in name), name
    cast_head = 2 * module.lm_head.weight.numel() * tied
    assert sum(weight.nbytes for weight in module.parameters()) + cast_head == planned


def test_a_colocated_sampler_stores_what_a_sharded_learner_casts(tiny_model):
    learner = in_bfloat16(stock.load(tiny_model("qwen3_moe")))
    copy = InferenceCopy(copy_without_weights(learner, learner.module))
    planned = accounting.sampler_bytes(learner.module, torch.bfloat16, sharded=True)
    copy.fill(learner.module.named_parameters(), CPU)
    for name, weight in copy.network.module.named_parameters():
        assert (weight.dtype == torch.bfloat16) == is_cast(name), name
    assert sum(weight.nbytes for weight in copy.network.module.parameters()) == planned
    for name, weight in learner.module.named_parameters():
        if "experts" in name:  # FSDP2 casts these, and autocast does not.
            weight.data = weight.data.bfloat16()
    assert torch.equal(decoding_logits(copy.network), decoding_logits(learner))


def test_a_rank_whose_export_fails_still_gathers_every_weight(tiny_model, tmp_path):
    module = stock.load(tiny_model())
    source, remaining = ModelWeights(module), module.named_parameters()
    source.gathered = lambda: remaining
    exporter = ModelCheckpointer(
        ModelWeights(copy_without_weights(module, module)), parts.make_chat()
    )
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        exporter.export_sharded(source, tmp_path / "file/model")
    assert not list(remaining)


@pytest.fixture
def stored_dtypes(monkeypatch, forked, worker_pids):
    """Receives, for each rank, the dtype of each weight of each model after the last update."""
    found, update = [], RemoteLearner.update

    def recording(learner, *arguments):
        result = update(learner, *arguments)
        found[:] = learner.ranks.call_all(rpc(workers.stored_dtypes))
        return result

    workers.before_ranks(monkeypatch, workers.note_rank)
    monkeypatch.setattr(RemoteLearner, "update", recording)
    return found


def assert_cast_weights_are_bfloat16(dtypes):
    assert dtypes == {name: torch.bfloat16 if is_cast(name) else torch.float32 for name in dtypes}
    assert torch.bfloat16 in dtypes.values()


@pytest.mark.ranks
def test_a_sharded_lora_base_is_bfloat16_and_is_exported_from_its_float32_files(
    train, tiny_model, tmp_path, stored_dtypes
):
    base = tiny_model("qwen3_moe")
    settings = BFLOAT16 | {"model": base, "model.lora.rank": 2, "moe.replay": True}
    run = train(settings, parallel={"pipeline": 2})
    assert len(stored_dtypes) == 2
    for models in stored_dtypes:
        assert_cast_weights_are_bfloat16(models["policy"])
    assert run.metrics[2]["mismatch/prob_error"] < 1.1
    export(run.dir, tmp_path / "adapter", True, None)
    merged = peft.PeftModel.from_pretrained(stock.load(base), tmp_path / "adapter")
    expected = stock.flat(merged.merge_and_unload().parameters())
    assert torch.equal(stock.weights(run.model_dir), expected)
    assert not torch.equal(expected, stock.weights(base))


@pytest.mark.ranks
@pytest.mark.usefixtures("needs_bfloat16")
def test_the_reference_the_teacher_and_a_dedicated_sampler_are_bfloat16(
    train, tiny_model, stored_dtypes
):
    distill = {"algorithm.name": "distill", "algorithm.teacher": str(tiny_model("qwen2"))}
    run = train(BFLOAT16 | distill | {"placement.samplers": 1}, reward=[], parallel=2)
    assert len(stored_dtypes) == 2
    for models in stored_dtypes:
        assert set(models["policy"].values()) == {torch.float32}
        assert_cast_weights_are_bfloat16(models["reference"])
        assert_cast_weights_are_bfloat16(models["teacher"])
    assert run.metrics[1]["kl"] == 0 < run.metrics[2]["kl"]
    assert run.metrics[2]["mismatch/prob_error"] < 1.1
    weights = stock.load(tiny_model()).named_parameters()
    assert run.metrics[2]["sync/bytes"] == sum(x.nbytes // (1 + is_cast(n)) for n, x in weights)
