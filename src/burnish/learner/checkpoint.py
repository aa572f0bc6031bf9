"""How a learner's weights go to files: for a checkpoint, and for use."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import PreTrainedModel

from burnish.chat.chat_format import ChatFormat
from burnish.distributed.dtensor import fill
from burnish.distributed.weights import ModelWeights
from burnish.model import loading, lora, multimodal, value_head
from burnish.runs.formats import SHARDS

_TRAINED = "trained.safetensors"


@dataclass(frozen=True)
class ModelCheckpointer:
    """A whole language model is saved as it is used. Of any other, only what is trained."""

    weights: ModelWeights
    chat: ChatFormat
    adapter: Any = None
    """PEFT's wrapper."""
    valued: bool = False
    """Whether it has a value head."""
    reload: Callable[[PreTrainedModel, Path], None] = loading.reload_weights
    """Overwrites the module from the files of a whole one."""

    @property
    def module(self) -> PreTrainedModel:
        return self.weights.module

    def save(self, folder: Path) -> None:
        if self.valued:
            save_file(self.trained(), folder / _TRAINED)
        elif self.adapter:
            self.export_adapter(folder)
        else:
            self.export(folder)

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        """From a checkpoint of either layout, whether or not the module is sharded."""
        if (folder / SHARDS).is_dir():
            from burnish.distributed import sharded_checkpoint

            with self.weights.overwriting() as own:
                sharded_checkpoint.read(own, folder / SHARDS)
        elif self.valued:
            with safe_open(folder / _TRAINED, "pt") as saved, self.weights.overwriting() as own:
                for name, parameter in own.items():
                    fill(parameter, saved.get_slice(name))
        elif self.adapter:
            found = lora.read_adapter(self.module, folder, self.weights.shapes(trained=True))
            with self.weights.overwriting() as own:
                for name, parameter in own.items():
                    fill(parameter, found[name])
        else:
            self.reload(self.module, folder)

    def export(self, folder: Path) -> None:
        """For `from_pretrained`, with any adapter merged in."""
        module = lora.merged(self.adapter) if self.adapter else self.module
        if self.valued:
            loading.save_classifier(value_head.as_classifier(module), self.chat, folder)
        else:
            loading.save_model(module, self.chat, folder)
        multimodal.source_of(self.module).write_processor_files(folder)

    def export_adapter(self, folder: Path) -> None:
        lora.save_adapter(self.adapter, folder)
        self.chat.tokenizer.save_pretrained(folder)
        multimodal.source_of(self.module).write_processor_files(folder)

    def trained(self) -> dict[str, torch.Tensor]:
        return self.weights.own(trained=True)
