"""The policy in the form that an engine loads. Every rank helps to gather it."""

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
from burnish.model import hf_internals, lora, multimodal
from burnish.model.fp8 import Quantisation
from burnish.model.weight_files import layer_of


class EngineWeightFormat(NamedTuple):
    """How an engine takes weights."""

    dtype: torch.dtype
    megabytes: int
    quantisation: Quantisation | None


def as_published(
    store: ModelCheckpointer, form: EngineWeightFormat, empty: bool = False
) -> Iterator[dict[str, Tensor]]:
    """The whole model as engines name it, in pieces of `megabytes`, or of a layer if that is more.

    If `empty`, they have only shapes, and one rank may ask alone.
    """
    weights, piece = store.weights, dict[str, Tensor]()
    blanks = ((name, torch.empty(x, device="meta")) for name, x in weights.shapes().items())
    gathered = blanks if empty else weights.gathered()
    prefix = multimodal.source_of(store.module).prefix
    dtype = torch.float32 if form.quantisation else form.dtype

    def rename(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            prefix + n: x for n, x in hf_internals.names_in_files(store.module, tensors).items()
        }

    # A layer stays in one piece, since several of its tensors may make one in a file.
    constants = {n: x.to("meta") if empty else x for n, x in weights.constants.items()}
    piece |= rename(constants) if constants else {}
    for _, names in groupby(
        weights.shapes(), lambda name: (layer_of(name) is None and name, layer_of(name))
    ):
        layer = {name: x.detach().to(dtype) for name, x in islice(gathered, len(list(names)))}
        layer = rename(layer)
        piece |= form.quantisation.apply(layer, form.dtype) if form.quantisation else layer
        if sum(weight.nbytes for weight in piece.values()) >= form.megabytes * 2**20:
            yield piece
            piece = {}
    if piece:
        yield piece


def write_published(
    store: ModelCheckpointer, form: EngineWeightFormat, folder: Path | None
) -> None:
    """The model, or its adapter, for an engine to load. A rank with no `folder` only helps."""
    source = multimodal.source_of(store.module)
    if store.adapter:
        weights = {name: x.detach() for name, x in store.weights.gathered(trained=True)}
        if folder:
            lora.save_adapter(store.adapter, folder, weights)
            lora.rename_saved_weights(folder, *multimodal.decoder_prefixes(store.module))
        return
    index: dict[str, Any] = {"metadata": {}, "weight_map": {}}
    for number, piece in enumerate(as_published(store, form), start=1):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            file = f"model-{number:05d}.safetensors"
            apart = {
                name: weight.to("cpu", copy=True).contiguous() for name, weight in piece.items()
            }
            save_file(apart, folder / file, {"format": "pt"})
            index["weight_map"] |= dict.fromkeys(piece, file)
    if folder:
        config = copy.deepcopy(source.config or store.module.config)
        if form.quantisation:
            config.quantization_config = dict(form.quantisation.settings)
        config.to_json_file(folder / "config.json")
        source.write_processor_files(folder)
        (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
