"""A rank's part in sending the policy's weights to samplers. Every rank helps to gather them."""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from burnish.errors import first_line
from burnish.learner.stores import Store
from burnish.model import adapter, lora
from burnish.parallel.buckets import Receipt, checksum, make_bucket, pour
from burnish.parallel.meeting import Link
from burnish.parallel.shards import whole


def send_over(
    links: Mapping[str, Link], store: Store, megabytes: int, device: torch.device
) -> tuple[Receipt, dict[str, str]]:
    """Whatever is trained, so under LoRA the adapter. The second is why any link broke."""
    trained, sums, broken = store.trained(), {}, dict[str, str]()

    def gathered() -> Iterator[Tensor]:
        for name, shard in trained.items():
            weight = whole(shard)
            if links:
                sums[name] = checksum(weight)
                yield weight

    def carry(values: Tensor) -> None:
        for name in links.keys() - broken.keys():
            try:
                links[name].carry(values)
            except RuntimeError as error:  # the other ranks still need this one
                broken[name] = first_line(error)

    count = sum(weight.numel() for weight in trained.values())
    pour(gathered(), make_bucket(count if links else 0, megabytes, device), carry)
    return Receipt(4 * count, {name: int(x) for name, x in sums.items()}), broken


def as_published(
    store: Store, dtype: torch.dtype, megabytes: int, empty: bool = False
) -> Iterator[dict[str, Tensor]]:
    """The whole model as engines name it, in pieces of `megabytes`, or of a layer if that is more.

    If `empty`, they have only shapes, and one rank may ask alone.
    """
    module, piece = store.module, dict[str, Tensor]()
    layer_of = {p: layer for layer in adapter.decoder_layers(module) for p in layer.parameters()}
    # A layer stays in one piece, since several of its tensors may make one in a file.
    for _, members in groupby(module.named_parameters(), lambda x: layer_of.get(x[1]) or x[0]):
        for name, shard in members:
            piece[name] = (torch.empty(shard.shape, device="meta") if empty else whole(shard)).to(
                dtype
            )
        if sum(weight.nbytes for weight in piece.values()) >= megabytes * 2**20:
            yield adapter.names_in_files(module, piece)
            piece = {}
    if piece:
        yield adapter.names_in_files(module, piece)


def write_published(store: Store, dtype: torch.dtype, megabytes: int, folder: Path | None) -> None:
    """The model, or its adapter, for an engine to load. A rank with no `folder` only helps."""
    if store.adapter:
        weights = {name: whole(shard) for name, shard in store.trained().items()}
        if folder:
            lora.save_adapter(store.adapter, folder, weights)
        return
    index: dict[str, Any] = {"metadata": {}, "weight_map": {}}
    for number, piece in enumerate(as_published(store, dtype, megabytes), start=1):
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
            file = f"model-{number:05d}.safetensors"
            apart = {
                name: weight.to("cpu", copy=True).contiguous() for name, weight in piece.items()
            }
            save_file(apart, folder / file, {"format": "pt"})
            index["weight_map"] |= dict.fromkeys(piece, file)
    if folder:
        store.module.config.to_json_file(folder / "config.json")
        (folder / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
