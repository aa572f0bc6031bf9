"""Writes a model's float32 weights a shard at a time, with any LoRA adapter merged in."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from burnish.model import hf_weights
from burnish.model.frozen_layers import Nf4Linear, find_frozen_layers
from burnish.model.multimodal import SourceCheckpoint
from burnish.model.rounded_weights import find_rounded_weights
from burnish.model.weight_files import get_layer_index
from burnish.types import NamedWeights

SHARD_BYTES = 2**28
"""The target size of a weight file. A file may exceed it, because no decoder layer is split."""


@torch.no_grad()
def write_merged_weights(
    module: PreTrainedModel,
    exported: PreTrainedModel,
    weights: NamedWeights,
    folder: Path,
    source: SourceCheckpoint,
) -> None:
    """Write the float32 weight files of `exported` to `folder`, with any adapter merged in.

    `exported` is `module`, or a classifier that shares its layers. `weights` yields the parameters'
    values, so `module` needs to hold only its adapter and buffers.

    An NF4 weight is dequantized, since the adapter was trained on those values. A weight that
    16-bit storage has rounded is read from the model's files again. The vision and audio towers of
    `source` are added, and `source.prefix` is put before the other weights' names.
    """
    layers, adapters = find_frozen_layers(module), _find_adapters(module)
    scales = {layer.scales for layer in layers.values() if isinstance(layer, Nf4Linear)}
    unwritten: dict[Tensor, str] = {}
    for name, weight in exported.state_dict(keep_vars=True).items():
        if ".lora_" not in name and weight not in scales:
            unwritten.setdefault(weight, _without_adapter(name))  # A tied weight is saved once.
    named = module.named_parameters(remove_duplicate=False)
    parameters = {_without_adapter(name): weight for name, weight in named}
    rounded, writer = find_rounded_weights(module), _ShardWriter(exported, folder, source)

    def write(weight: Tensor, values: Tensor) -> None:
        if weight in unwritten:
            values = values.cpu()
            for adapter in adapters.get(weight, ()):
                values = values + adapter.get_delta_weight("default").cpu()
            writer.add(unwritten.pop(weight), values)

    skipped = {parameters[name] for name in rounded.checksums}
    for name, values in weights:
        if (weight := parameters[_without_adapter(name)]) in unwritten and weight not in skipped:
            layer = layers.get(weight)
            write(weight, layer.weight_as(torch.float32) if layer else values.float())
    rounded.read_again(lambda name, values: write(parameters[name], values))
    for buffer in [x for x in unwritten if not isinstance(x, nn.Parameter)]:
        write(buffer, buffer)
    assert not unwritten, f"the export lacks {min(unwritten.values())}"
    writer.finish()


def _without_adapter(name: str) -> str:
    """Return the name that a weight has if PEFT has not wrapped its layer."""
    return name.replace(".base_layer", "")


def _find_adapters(module: PreTrainedModel) -> dict[Tensor, list[Any]]:
    """Return the PEFT layers that adapt each weight."""
    adapters: dict[Tensor, list[Any]] = defaultdict(list)
    layer: Any
    for layer in module.modules():
        if hasattr(layer, "lora_A"):
            parameters = dict(layer.get_base_layer().named_parameters())
            adapters[parameters[getattr(layer, "parameter_name", "weight")]].append(layer)
    return adapters


class _ShardWriter:
    """Writes weights to safetensors shards, under the names that `save_pretrained` gives them."""

    def __init__(self, module: PreTrainedModel, folder: Path, source: SourceCheckpoint) -> None:
        self._module, self._folder, self._source = module, folder, source
        self._pending: dict[str, Tensor] = {}
        self._layer: int | None = None
        self._files: dict[str, str] = {}
        self._shards = self._total_bytes = 0

    def add(self, name: str, weight: Tensor) -> None:
        # A layer stays in one shard, since several of its tensors may be fused into one in a file.
        layer = get_layer_index(name)
        is_boundary = layer is None or layer != self._layer
        if is_boundary and sum(x.nbytes for x in self._pending.values()) >= SHARD_BYTES:
            self._write_shard()
        self._pending[name], self._layer = weight.detach(), layer

    def finish(self) -> None:
        if self._source.read_towers:
            self._save(dict(self._source.read_towers()), "model-towers.safetensors")
        if not self._files:
            self._write_shard(SAFE_WEIGHTS_NAME)
            return
        self._write_shard()
        index = {"metadata": {"total_size": self._total_bytes}, "weight_map": self._files}
        (self._folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index), encoding="utf-8")

    def _write_shard(self, file: str | None = None) -> None:
        self._shards += 1
        file = file or f"model-{self._shards:05d}.safetensors"
        tensors = hf_weights.to_checkpoint_names(self._module, self._pending)
        self._save({self._source.prefix + name: x for name, x in tensors.items()}, file)
        self._pending = {}

    def _save(self, tensors: dict[str, Tensor], file: str) -> None:
        tensors = {name: x.contiguous() for name, x in tensors.items()}
        save_file(tensors, self._folder / file, {"format": "pt"})
        self._files |= dict.fromkeys(tensors, file)
        self._total_bytes += sum(x.nbytes for x in tensors.values())
