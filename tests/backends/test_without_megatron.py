"""The parts of the Megatron backend that can be tested without Megatron installed."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import burnish
from burnish import UserError
from burnish.backends.megatron import packing, weight_mapping
from burnish.backends.megatron.weights import CpuOffloader
from burnish.distributed.collectives import ParallelAxis
from burnish.model.prefix_tree import build_tree

MEGATRON = {"train.backend": "megatron"}


def test_no_code_outside_the_backend_mentions_megatron():
    """The exceptions read other libraries' keys, which are verl's and PEFT's."""
    root = Path(burnish.__file__).parent
    files = set(root.rglob("*.py")) - {root / "config/peft_settings.py"}
    naming = {file.parent for file in files if "megatron" in file.read_text().lower()}
    assert naming == {root / "backends/megatron", root / "tools/verl"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.lora.rank": 2}, "does not support LoRA"),
        ({"codec": "quant", "parallel.pipeline": 2}, "does not support codecs"),
        ({"moe.aux_coef": 0.1}, "its own `moe_aux_loss_coeff`"),
        ({"moe.z_coef": 0.1}, "its own `moe_z_loss_coeff`"),
        ({"moe.replay": True}, "does not support routing replay"),
        ({"parallel.data": 2, "parallel.shards": 1}, "does not support HSDP"),
        ({"train.backend": "megatrn"}, "should be 'torch' or 'megatron'"),
        ({"train.backend": "torch", "train.backend_options": {"fp8": "e4m3"}}, "would do nothing"),
    ],
    ids=str,
)
def test_unsupported_features_are_refused(train, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(MEGATRON | settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma2", {}, "Gemma2ForCausalLM, only Llama, Qwen2, Qwen3, Qwen3-MoE"),
        ("llama", {"attention_bias": True}, "`attention_bias`"),
        ("llama", {"hidden_act": "gelu"}, "activation gelu"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding window"),
        ("qwen3_moe", {"use_sliding_window": True}, "sliding window"),
    ],
)
def test_other_architectures_are_refused(train, tiny_model, family, changes, message):
    with pytest.raises(UserError, match=f"`model.name`: .* cannot run .*{message}"):
        train(MEGATRON, model=tiny_model(family, **changes))


@pytest.mark.skipif(bool(importlib.util.find_spec("megatron")), reason="it is installed")
def test_the_missing_extra_is_named(train):
    with pytest.raises(UserError, match=r"pip install 'burnish\[megatron\]'"):
        train(MEGATRON)


def test_the_mapping_knows_transformer_engine_names():
    """Transformer Engine fuses norms into the next linear layer, and numbers its expert weights."""
    shapes = {
        "self_attention.linear_qkv.layer_norm_weight": (1,),
        "self_attention.linear_qkv.weight": (8, 1),
        "mlp.linear_fc1.layer_norm_weight": (1,),
        "mlp.experts.linear_fc2.weight0": (1, 2),
        "mlp.experts.linear_fc2.weight1": (1, 2),
    }
    counted = iter(range(100))
    parameters = {
        name: nn.Parameter(
            torch.tensor([next(counted) for _ in range(size.numel())]).float().view(size)
        )
        for name, size in ((name, torch.Size(shape)) for name, shape in shapes.items())
    }
    chunk = SimpleNamespace(
        config=SimpleNamespace(num_query_groups=2, tensor_model_parallel_size=1),
        decoder=SimpleNamespace(
            layers=[SimpleNamespace(layer_number=3, named_parameters=parameters.items)]
        ),
        named_parameters=parameters.items,
        share_embeddings_and_output_weights=False,
    )
    expected = {
        "input_layernorm.weight": [0],
        "self_attn.q_proj.weight": [1, 2, 5, 6],
        "self_attn.k_proj.weight": [3, 7],
        "self_attn.v_proj.weight": [4, 8],
        "post_attention_layernorm.weight": [9],
        "mlp.experts.down_proj": [10, 11, 12, 13],
    }
    expected = {f"model.layers.2.{name}": values for name, values in expected.items()}
    lengths = {name: 2 if "experts" in name else len(x) for name, x in expected.items()}
    assert expected == {
        name: [x for mapped in views for x in mapped.view(mapped.parameter).flatten().tolist()]
        for name, views in weight_mapping.map_parameters([chunk], lengths).items()
    }


def test_context_ranks_split_sequences_in_zigzag_order():
    tree = build_tree([(11, 12, 13, 14, 15, 16, 17), (21, 22)], share=False)
    first, second = (packing.pack(tree, ParallelAxis(None, 2, rank), 1) for rank in range(2))
    assert first.bounds == second.bounds == [0, 8, 12]
    assert (first.tokens, first.positions) == ([11, 12, 17, 0, 21, 0], [0, 1, 6, 7, 0, 3])
    assert (second.tokens, second.positions) == ([13, 14, 15, 16, 22, 0], [2, 3, 4, 5, 1, 2])


def test_offloading_frees_a_buffer_and_keeps_its_views():
    buffer = torch.arange(4.0)
    view, offloader = buffer[2:], CpuOffloader([buffer[:1], buffer[1:]])
    assert buffer.untyped_storage().nbytes() == 0
    with offloader.using(changing=True), offloader.using():
        view += 10
    assert buffer.untyped_storage().nbytes() == 0
    with offloader.using():
        assert buffer.tolist() == [0, 1, 12, 13]
