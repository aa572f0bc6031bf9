"""Writes and reads a learner's checkpoint, and exports its weights for inference.

Sharded learners write theirs with `distributed/sharded_checkpoint.py`. The readers here accept
both forms.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import PreTrainedModel

from burnish.chat.chat_format import ChatFormat
from burnish.distributed.weights import ModelWeights, fill, local
from burnish.model import loading, lora, multimodal, value_head
from burnish.model.frozen_layers import find_frozen_layers
from burnish.model.merged_weights import write_merged_weights
from burnish.runs.formats import SHARDS
from burnish.types import NamedWeights

_TRAINED_FILE = "trained.safetensors"
_OPTIMIZER_FILE = "optimizer.safetensors"


@dataclass(frozen=True)
class ModelCheckpointer:
    """Writes one model's weights to files, and reads them back.

    A fully trained language model is saved in the Hugging Face format. For a model with a LoRA
    adapter or a value head, only the trained parameters are saved.
    """

    weights: ModelWeights
    chat: ChatFormat
    adapter: Any = None
    """The `PeftModel` around the module, if it is trained with LoRA."""
    has_value_head: bool = False
    reload: Callable[[PreTrainedModel, Path], None] = loading.reload_weights
    """Overwrites the module's weights from a Hugging Face model folder."""

    @property
    def module(self) -> PreTrainedModel:
        return self.weights.module

    def save(self, folder: Path, optimizer_state: dict[str, torch.Tensor]) -> None:
        """Write an unsharded model's weights and optimizer state into a checkpoint folder."""
        if self.has_value_head:
            save_file(self.trainable_weights(), folder / _TRAINED_FILE)
        elif self.adapter:
            self.export_adapter(folder)
        else:
            self.export(folder)
        save_file(optimizer_state, folder / _OPTIMIZER_FILE)

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        """Load the weights from a checkpoint. The checkpoint and the module may each be sharded."""
        if self.adapter and not self.has_value_head:
            restore_adapter(self.weights, folder)
        elif (folder / SHARDS).is_dir() or self.has_value_head:
            with self.weights.overwriting() as parameters:
                _read_tensors(parameters, folder, _TRAINED_FILE)
        else:
            self.reload(self.module, folder)

    def export(self, folder: Path, weights: NamedWeights | None = None) -> None:
        """Write a folder that `from_pretrained` loads, with any LoRA adapter merged in.

        If `weights` are given, they are written in place of the module's own.
        """
        module, source = self.module, multimodal.source_of(self.module)
        if self.has_value_head or not source.read_towers:  # Only the module itself is exported.
            source = multimodal.SourceCheckpoint(source.processor_files)
        if weights is None and (self.adapter or find_frozen_layers(module) or source.read_towers):
            weights = module.named_parameters()
        if self.has_value_head:
            module = value_head.as_classifier(module)
            loading.save_classifier(module, self.chat, folder, with_weights=weights is None)
        else:
            loading.save_model(module, self.chat, folder, with_weights=weights is None)
        if weights is not None:
            write_merged_weights(self.module, module, weights, folder, source)
        if source.read_towers:
            source.write_config(folder)
        source.write_processor_files(folder)

    def export_sharded(self, source: ModelWeights, folder: Path | None) -> None:
        """Gather the weights of the sharded model `source`, and export them to `folder`.

        `self.module` must be a copy of that model without weights. All ranks must call this. A rank
        whose `folder` is None only helps to gather the weights.
        """
        own = dict(self.module.named_parameters())
        for name, values in source.gathered(trained=True) if self.adapter else ():
            if folder:
                own[name].data = values.cpu()
        gathered = source.gathered()
        try:
            if folder:
                self.export(folder, gathered)
        finally:  # If writing fails, the other ranks must not be left waiting for this one.
            for _ in gathered:
                pass

    def export_adapter(self, folder: Path) -> None:
        """Write the LoRA adapter in PEFT's format, with the tokenizer and processor files."""
        lora.save_adapter(self.adapter, folder)
        self.chat.tokenizer.save_pretrained(folder)
        multimodal.source_of(self.module).write_processor_files(folder)

    def trainable_weights(self) -> dict[str, torch.Tensor]:
        """Return this rank's shards of the trainable parameters, by name."""
        return self.weights.local_weights(trained=True)


@torch.no_grad()
def restore_adapter(weights: ModelWeights, folder: Path) -> None:
    """Load a LoRA adapter from a folder in PEFT's format, or from a sharded checkpoint."""
    with weights.overwriting() as parameters:
        if (folder / SHARDS).is_dir():
            _read_tensors(parameters, folder, _TRAINED_FILE)
            return
        saved = lora.read_adapter(weights.module, folder, weights.shapes(trained=True))
        for name, parameter in parameters.items():
            fill(parameter, saved[name])


def load_optimizer_state(state: dict[str, torch.Tensor], folder: Path) -> None:
    """Overwrite the tensors of `state` in place, from a sharded or unsharded checkpoint."""
    _read_tensors(state, folder, _OPTIMIZER_FILE)


def list_optimizer_state(folder: Path) -> dict[str, torch.Tensor]:
    """Return a meta tensor, with the shape and dtype, for each tensor of the optimizer's state.

    For a sharded checkpoint, the result also has the weights.
    """
    if (folder / SHARDS).is_dir():
        from burnish.distributed import sharded_checkpoint

        return sharded_checkpoint.list_tensors(folder / SHARDS)
    with safe_open(folder / _OPTIMIZER_FILE, "pt") as saved:
        return {name: saved.get_tensor(name).to("meta") for name in saved.keys()}  # noqa: SIM118


def _read_tensors(tensors: dict[str, torch.Tensor], folder: Path, file: str) -> None:
    """Overwrite `tensors` from a checkpoint's shards or, if it has none, from its `file`."""
    if (folder / SHARDS).is_dir():
        from burnish.distributed import sharded_checkpoint

        sharded_checkpoint.read(tensors, folder / SHARDS)
        return
    with safe_open(folder / file, "pt") as saved:
        # A checkpoint from before the first update may hold no optimizer state.
        empty = file == _OPTIMIZER_FILE and not saved.keys()
        for name, tensor in tensors.items():
            if empty:
                local(tensor).zero_()
            else:
                fill(tensor, saved.get_slice(name))
