"""Checkpoints in DeepSeek's and Qwen's FP8 form, written and read block by block."""

import json
import shutil
import tempfile
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support import stock

SETTINGS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
SIZES = {"hidden_size": 160, "intermediate_size": 272, "initializer_range": 0.08}
"""More than one block each way, and no multiple of it."""


def _blocks(weight):
    for i, j in product(*(range(-(-n // 128)) for n in weight.shape)):
        yield (i, j), (slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128))


def tensors(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


def quantise(source, folder):
    """Blocks get different sizes, so that a scale in the wrong place shows."""
    shutil.copytree(source, folder)
    found = tensors(source)
    for name in [n for n in found if "proj" in n and n.endswith(".weight")]:
        weight = found[name].clone()
        scale = torch.empty([-(-n // 128) for n in weight.shape])
        for place, block in _blocks(weight):
            largest = weight[block].abs().max() / 448
            weight[block] /= largest
            scale[place] = largest / (1 + sum(place))
        found[name], found[f"{name}_scale_inv"] = weight.to(torch.float8_e4m3fn), scale
    save_file(found, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": SETTINGS}))
    return folder


def dequantise(source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    found = tensors(source)
    for name in [n for n, x in found.items() if x.dtype == torch.float8_e4m3fn]:
        found[name], scale = found[name].float(), found.pop(f"{name}_scale_inv")
        for place, block in _blocks(found[name]):
            found[name][block] *= scale[place]
    save_file(found, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def is_quantised(folder):
    return "quantization_config" in Path(folder, "config.json").read_text()


def load(folder):
    with tempfile.TemporaryDirectory() as place:
        return stock.load(dequantise(folder, Path(place, "model")))
