"""Gathering the policy's weights with the names, dtype and files that vLLM and SGLang load."""

import copy
import json
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from burnish.learner.checkpoint import ModelCheckpointer
from burnish.model import hf_weights, lora, multimodal
from burnish.model.fp8 import Quantization
from burnish.model.weight_files import get_layer_index


class EngineWeightFormat(NamedTuple):
    """The dtype, bucket size and quantization of the weights that vLLM or SGLang receives."""

    dtype: torch.dtype
    megabytes: int
    """The size of one bucket, or of one file."""
    quantization: Quantization | None
    """The quantization to apply to the weights, if the model's checkpoint is in FP8.

    An engine that was started from an FP8 checkpoint accepts only FP8 weights.
    """


def gather_engine_weights(
    checkpointer: ModelCheckpointer, weight_format: EngineWeightFormat, shapes_only: bool = False
) -> Iterator[dict[str, Tensor]]:
    """Yield the whole model under its checkpoint's names, in buckets of whole layers.

    A bucket ends once it reaches `megabytes`. All ranks must iterate together, unless `shapes_only`
    is set, which yields tensors on the meta device and needs no communication.
    """
    weights = checkpointer.weights
    placeholders = ((name, torch.empty(x, device="meta")) for name, x in weights.shapes().items())
    gathered = placeholders if shapes_only else weights.gathered()
    prefix = multimodal.source_of(checkpointer.module).prefix
    quantization = weight_format.quantization
    dtype = torch.float32 if quantization else weight_format.dtype

    def rename(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        renamed = hf_weights.to_checkpoint_names(checkpointer.module, tensors)
        return {prefix + name: tensor for name, tensor in renamed.items()}

    def layer_of(name: str) -> int | str:
        return name if (index := get_layer_index(name)) is None else index

    constants = {n: x.to("meta") if shapes_only else x for n, x in weights.constants.items()}
    bucket = rename(constants) if constants else {}
    # A layer stays in one bucket, since several of its tensors may be fused into one in a file.
    for _, names in groupby(weights.shapes(), layer_of):
        layer = {
            name: x.detach().to(dtype if _is_matmul_weight(name, x) else torch.float32)
            for name, x in islice(gathered, len(list(names)))
        }
        if quantization:
            bucket |= quantization.apply(rename(layer), weight_format.dtype)
            exact = rename({name: x for name, x in layer.items() if not _is_matmul_weight(name, x)})
            bucket |= {name: x for name, x in exact.items() if name not in quantization.scale_types}
        else:
            bucket |= rename(layer)
        del layer  # Free the layer's unquantized weights before the bucket is sent.
        if sum(weight.nbytes for weight in bucket.values()) >= weight_format.megabytes * 2**20:
            yield bucket
            bucket = {}
    if bucket:
        yield bucket


def _is_matmul_weight(name: str, weight: Tensor) -> bool:
    """Return whether a weight belongs to a projection, an embedding or an expert.

    Those weights are sent in the engine's dtype. The others are small, and are sent in float32,
    since an engine may keep them in float32. They include norms, biases, MoE routers, convolutions
    and a recurrent layer's `A_log`. This goes by the weight's name and not by its module's type,
    because a pipeline stage does not have the other stages' modules.
    """
    *path, leaf = name.split(".")
    if "experts" in path:
        return weight.dim() > 1
    return leaf == "weight" and weight.dim() == 2 and {"gate", "router"}.isdisjoint(path)


def write_engine_weights(
    checkpointer: ModelCheckpointer, weight_format: EngineWeightFormat, folder: Path | None
) -> None:
    """Write the model, or only its LoRA adapter, as a folder that an engine can load.

    All ranks must call this. A rank whose `folder` is None only helps to gather the weights.
    """
    source = multimodal.source_of(checkpointer.module)
    if checkpointer.adapter:
        weights = {name: x.detach() for name, x in checkpointer.weights.gathered(trained=True)}
        if folder:
            lora.save_adapter(checkpointer.adapter, folder, weights)
            lora.convert_rslora_config(folder)
            lora.rename_saved_weights(folder, *multimodal.decoder_prefixes(checkpointer.module))
        return
    index: dict[str, Any] = {"metadata": {}, "weight_map": {}}
    for number, bucket in enumerate(gather_engine_weights(checkpointer, weight_format), start=1):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            file = f"model-{number:05d}.safetensors"
            copies = {name: x.to("cpu", copy=True).contiguous() for name, x in bucket.items()}
            save_file(copies, folder / file, {"format": "pt"})
            index["weight_map"] |= dict.fromkeys(bucket, file)
    if folder:
        config = copy.deepcopy(source.config or checkpointer.module.config)
        if weight_format.quantization:
            config.quantization_config = dict(weight_format.quantization.settings)
        config.to_json_file(folder / "config.json")
        source.write_processor_files(folder)
        (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
