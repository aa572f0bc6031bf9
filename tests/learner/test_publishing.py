"""The weights written for an inference engine, compared with the model's own files."""

import re

import pytest
import torch
from safetensors.torch import load_file

from burnish.distributed.weights import ModelWeights
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.model.fp8 import Quantization
from burnish.weight_sync.engine_format import (
    EngineWeightFormat,
    gather_engine_weights,
    write_engine_weights,
)
from tests.support import parts, stock


def test_an_engine_gets_a_routers_bias_too(tiny_model, tmp_path):
    folder = tiny_model("deepseek_v3")
    checkpointer = ModelCheckpointer(ModelWeights(stock.load(folder)), parts.make_chat())
    write_engine_weights(checkpointer, EngineWeightFormat(torch.float32, 1, None), tmp_path)
    found = {
        name: x for file in tmp_path.glob("*.safetensors") for name, x in load_file(file).items()
    }
    assert any("e_score_correction_bias" in name for name in found)
    torch.testing.assert_close(found, load_file(folder / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("is_fp8", [False, True])
def test_only_large_matrices_are_rounded_to_the_engines_dtype(tiny_model, is_fp8):
    folder = tiny_model("qwen3_next")
    checkpointer = ModelCheckpointer(ModelWeights(stock.load(folder)), parts.make_chat())
    form = EngineWeightFormat(torch.bfloat16, 1, Quantization({}, {}) if is_fp8 else None)
    sent, announced = (
        {
            name: x
            for bucket in gather_engine_weights(checkpointer, form, meta)
            for name, x in bucket.items()
        }
        for meta in (False, True)
    )
    stored = load_file(folder / "model.safetensors")
    assert any(name.endswith("A_log") for name in stored)
    for name, weight in stored.items():
        is_rounded = re.search(r"_proj|embed_tokens|lm_head|shared_expert_gate", name)
        expected = weight.bfloat16() if is_rounded else weight
        torch.testing.assert_close(sent[name], expected, rtol=0, atol=0)
        assert announced[name].dtype == expected.dtype
