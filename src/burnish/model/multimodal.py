"""Finds a multimodal model's towers (its vision and audio encoders), and keeps them for export.

In a run without images, `transformers` loads only the text model of some multimodal checkpoints
(Qwen3.5 and Llama 4). Exports and engines need the other parts too, so `remember_source` records
them on the loaded model.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model import hf_layers, hf_weights, quantized_files

_ATTRIBUTE = "burnish_source"
VALUE_HEAD = "score"
"""The name that the sequence classifiers of `transformers` give their head."""


class SourceCheckpoint(NamedTuple):
    """The processor files, config and weight-name prefix of a model's source checkpoint."""

    processor_files: Mapping[str, bytes] = {}
    config: Any = None
    """The multimodal config, if the model is only its text part."""
    prefix: str = ""
    """The prefix that the checkpoint adds to the weight names that `save_pretrained` would
    write."""
    read_towers: Callable[[], Iterator[tuple[str, Tensor]]] | None = None
    """Reads the tensors that the text model leaves out, if any, under the checkpoint's names."""

    def write_config(self, folder: Path) -> None:
        """Write the multimodal config, for weights in float32."""
        config = copy.deepcopy(self.config)
        for part in (config, *filter(None, (getattr(config, x) for x in config.sub_configs))):
            part.dtype = torch.float32
            for key in quantized_files.CONFIG_KEYS:
                vars(part).pop(key, None)
        config.save_pretrained(folder)

    def write_processor_files(self, folder: Path) -> None:
        for name, content in self.processor_files.items():
            (folder / name).write_bytes(content)


def takes_images(architecture: Any) -> bool:
    """Return whether a `transformers` config is that of a vision-language model."""
    names = ("vision_config", "image_token_id")
    return all(getattr(architecture, name, None) is not None for name in names)


def remember_source(
    module: PreTrainedModel,
    config: Any,
    open_tensors: Callable[[], dict[str, Any]],
    processor_files: Mapping[str, bytes],
) -> None:
    """Attach a `SourceCheckpoint` to `module`, given its checkpoint's config and tensors."""
    source = SourceCheckpoint(processor_files)
    if type(module.config) is not type(config) and config.get_text_config() is not config:
        (_, saved), stored = _embedding_names(module), open_tensors()
        prefixes = [key.removesuffix(saved) for key in stored if key.endswith(saved)]
        prefix = min(prefixes, key=len, default="")
        text_parts = (prefix + saved.rsplit(".", 2)[0], f"{prefix}lm_head.", "mtp.")
        # The slices keep their files open, so the checkpoint may be deleted before an export.
        towers = {n: x for n, x in stored.items() if not n.startswith(text_parts)}

        def read_towers() -> Iterator[tuple[str, Tensor]]:
            return ((name, stored_slice[...].float()) for name, stored_slice in towers.items())

        reader = read_towers if towers and prefixes else None
        source = SourceCheckpoint(processor_files, config, prefix, reader)
    setattr(module, _ATTRIBUTE, source)


def source_of(module: PreTrainedModel) -> SourceCheckpoint:
    """Return the record of the checkpoint that `module` was loaded from, or an empty one."""
    return getattr(module, _ATTRIBUTE, SourceCheckpoint())


def decoder_prefixes(module: PreTrainedModel) -> tuple[str, str]:
    """Return the prefix of the decoder's weight names in memory, and the one that engines expect.

    They differ if only the text model of a multimodal checkpoint was loaded, because an engine
    serves the whole checkpoint. For Qwen3.5 they are `model.` and `model.language_model.`. For any
    other kind of model, both are empty.
    """
    source = source_of(module)
    if source.config is None:
        return "", ""
    in_memory, in_files = (name.rsplit(".", 2)[0] + "." for name in _embedding_names(module))
    return in_memory, source.prefix + in_files


def find_towers(module: PreTrainedModel) -> list[PreTrainedModel]:
    """Return the model's vision and audio towers, without their projectors."""
    config_classes = {
        type(getattr(module.config, f"{x}_config", None)) for x in ("vision", "audio")
    }
    models = (m for m in module.modules() if isinstance(m, PreTrainedModel))
    return [m for m in models if type(m.config) in config_classes]


def tower_parameters(module: PreTrainedModel) -> list[Tensor]:
    """Return the parameters of the vision and audio towers, and of their projectors."""
    return [x for name in non_text_modules(module) for x in module.get_submodule(name).parameters()]


def freeze_towers(module: PreTrainedModel, train_vision: bool) -> None:
    """Freeze the towers and their projectors. With `train_vision`, freeze only the audio ones."""
    for name in non_text_modules(module):
        if not train_vision or "audio" in name:
            module.get_submodule(name).requires_grad_(False)


def non_text_modules(module: PreTrainedModel) -> list[str]:
    """Name the vision and audio towers and projectors, which text input never runs through."""
    used = {*hf_layers.text_model(module).modules()}
    used.difference_update(*(tower.modules() for tower in find_towers(module)))
    used.update([module.get_output_embeddings(), getattr(module, VALUE_HEAD, module)])

    def find_unused(parent: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in parent.named_children():
            if used.isdisjoint(child.modules()):
                yield prefix + name
            else:
                yield from find_unused(child, f"{prefix}{name}.")

    return list(find_unused(module, ""))


def _embedding_names(module: PreTrainedModel) -> tuple[str, str]:
    """Return the name of the input embedding in memory, and as `save_pretrained` writes it."""
    embedding = module.get_input_embeddings()
    name = next(f"{name}.weight" for name, m in module.named_modules() if m is embedding)
    (saved,) = hf_weights.to_checkpoint_names(module, {name: torch.empty(0)})
    return name, saved
