"""How a learner's weights go to files: for a checkpoint, and for use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from burnish.model import files, lora, values
from burnish.model.chat import ChatFormat

_TRAINED = "trained.safetensors"


@dataclass(frozen=True)
class Store:
    """A whole language model is saved as it is used. Of any other, only what is trained."""

    module: PreTrainedModel
    chat: ChatFormat
    adapter: Any = None
    """PEFT's wrapper."""
    valued: bool = False
    """Whether it has a value head."""

    def save(self, folder: Path) -> None:
        if self.valued:
            save_file({name: p.detach() for name, p in self._trained().items()}, folder / _TRAINED)
        elif self.adapter:
            self.export_adapter(folder)
        else:
            self.export(folder)

    @torch.no_grad()
    def restore(self, folder: Path) -> None:
        if self.valued:
            saved = load_file(folder / _TRAINED)
            for name, parameter in self._trained().items():
                parameter.copy_(saved[name])
        elif self.adapter:
            lora.load_adapter(self.adapter, folder)
        else:
            files.reload_weights(self.module, folder)

    def export(self, folder: Path) -> None:
        """For `from_pretrained`, with any adapter merged in."""
        module = lora.merged(self.adapter) if self.adapter else self.module
        if self.valued:
            files.save_classifier(values.as_classifier(module), self.chat, folder)
        else:
            files.save_model(module, self.chat, folder)

    def export_adapter(self, folder: Path) -> None:
        lora.save_adapter(self.adapter, folder)
        self.chat.tokenizer.save_pretrained(folder)

    def _trained(self) -> dict[str, torch.nn.Parameter]:
        return {name: p for name, p in self.module.named_parameters() if p.requires_grad}
