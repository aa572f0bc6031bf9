"""Multimodal checkpoints: their towers, and the files of their processors.

In a run without images, `transformers` loads some of them as their text model alone (Qwen3.5 and
Llama 4). Exports and engines need what that leaves out, so `remember_source` records it on the
loaded model.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, utils
from transformers.utils import hub

from burnish.model import hf_internals, weight_files

_PROCESSOR_FILES = (
    utils.PROCESSOR_NAME,
    utils.IMAGE_PROCESSOR_NAME,
    utils.VIDEO_PROCESSOR_NAME,
    utils.AUDIO_TOKENIZER_NAME,
    hub.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
)
_ATTRIBUTE = "burnish_source"
VALUE_HEAD = "score"
"""The name that the sequence classifiers of `transformers` give their head."""


class SourceCheckpoint(NamedTuple):
    """The processor files, config and weight-name prefix of a model's source checkpoint."""

    processor_files: Mapping[str, bytes] = {}
    config: Any = None
    """The multimodal config, if the model is only its text part."""
    prefix: str = ""
    """What the checkpoint puts before the names that `save_pretrained` gives the weights."""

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
    name: str,
    revision: str | None,
    processor_files: Mapping[str, bytes],
) -> None:
    """Attach a `SourceCheckpoint` to `module`, which was loaded from the checkpoint `name`."""
    source = SourceCheckpoint(processor_files)
    if type(module.config) is not type(config) and config.get_text_config() is not config:
        (_, saved), stored = _embedding_names(module), weight_files.open_tensors(name, revision)
        prefixes = [key.removesuffix(saved) for key in stored if key.endswith(saved)]
        source = source._replace(config=config, prefix=min(prefixes, key=len, default=""))
    setattr(module, _ATTRIBUTE, source)


def source_of(module: PreTrainedModel) -> SourceCheckpoint:
    """Return the record of the checkpoint that `module` was loaded from, or an empty one."""
    return getattr(module, _ATTRIBUTE, SourceCheckpoint())


def decoder_prefixes(module: PreTrainedModel) -> tuple[str, str]:
    """Return the prefix of the decoder's weight names in memory, and the one that engines expect.

    For Qwen3.5 these are `model.` and `model.language_model.`. They differ only for the text part
    of a multimodal checkpoint, because an engine serves the whole checkpoint.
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
    """Freeze the towers and their projectors. With `train_vision`, only those for audio."""
    for name in non_text_modules(module):
        if not train_vision or "audio" in name:
            module.get_submodule(name).requires_grad_(False)


def non_text_modules(module: PreTrainedModel) -> list[str]:
    """Name the vision and audio towers and projectors, which text input never runs through."""
    used = {*hf_internals.text_model(module).modules()}
    used.difference_update(*(tower.modules() for tower in find_towers(module)))
    used.update([module.get_output_embeddings(), getattr(module, VALUE_HEAD, module)])

    def find_unused(parent: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in parent.named_children():
            if used.isdisjoint(child.modules()):
                yield prefix + name
            else:
                yield from find_unused(child, f"{prefix}{name}.")

    return list(find_unused(module, ""))


def read_processor_files(name: str, revision: str | None) -> Iterator[tuple[str, bytes]]:
    """Read the processor's settings, and the Python files of any custom classes that they name."""

    def read(files: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        for file in files:
            if path := weight_files.find_file(name, file, revision):
                yield file, path.read_bytes()

    for file, content in read(_PROCESSOR_FILES):
        yield file, content
        classes = json.loads(content).get("auto_map", {}).values()
        modules = {str(reference).partition(".")[0] for reference in classes}
        yield from read(f"{module}.py" for module in modules if module.isidentifier())


def _embedding_names(module: PreTrainedModel) -> tuple[str, str]:
    """Return the name of the input embedding in memory, and as `save_pretrained` writes it."""
    embedding = module.get_input_embeddings()
    name = next(f"{name}.weight" for name, m in module.named_modules() if m is embedding)
    (saved,) = hf_internals.to_checkpoint_names(module, {name: torch.empty(0)})
    return name, saved
