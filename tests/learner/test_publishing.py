"""The weights written for an inference engine, compared with the model's own files."""

import torch
from safetensors.torch import load_file

from burnish.distributed.weights import ModelWeights
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.weight_sync.engine_format import EngineWeightFormat, write_engine_weights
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
