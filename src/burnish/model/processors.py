"""Finds a vision-language model's processor, and reads its files for exports and fingerprints."""

import json
import os
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformers import utils
from transformers.utils import hub

from burnish.chat.image_processor import ImageProcessor
from burnish.config.schema import ModelConfig
from burnish.model.multimodal import takes_images
from burnish.model.weight_files import find_file

_SETTINGS_FILES = (utils.PROCESSOR_NAME, utils.IMAGE_PROCESSOR_NAME)
_PROCESSOR_FILES = (
    *_SETTINGS_FILES,
    utils.VIDEO_PROCESSOR_NAME,
    utils.AUDIO_TOKENIZER_NAME,
    hub.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
)

_processors: dict[int, ImageProcessor] = {}
"""The loaded processors, by the `id` of their `ModelConfig`. An entry is removed when its config is
garbage collected, so each run loads its processor once."""


def load_image_processor(config: ModelConfig, architecture: Any) -> ImageProcessor | None:
    """Return the model's image processor, or None if its `architecture` takes no images."""
    if not takes_images(architecture):
        return None
    if id(config) not in _processors:
        name, revision = _locate_processor(config)
        options = {"revision": revision, "trust_remote_code": config.trust_remote_code}
        settings, placeholder = config.processor_kwargs, architecture.image_token_id
        _processors[id(config)] = ImageProcessor(name, options, settings, placeholder)
        weakref.finalize(config, _processors.pop, id(config))
    return _processors[id(config)]


def make_export_files(config: ModelConfig, architecture: Any) -> dict[str, bytes]:
    """Return the processor's files for an export, with `model.processor_kwargs` applied."""
    files = dict(read_processor_files(config))
    if config.chat_template or config.vision != "auto":
        # A processor would prefer this file to the run's template, which the tokenizer saves.
        files.pop(hub.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE, None)
    if config.processor_kwargs and (images := load_image_processor(config, architecture)):
        parts = (images.processor, images.processor.image_processor)
        for file, part in zip(_SETTINGS_FILES, parts, strict=True):
            files[file] = part.to_json_string().encode()
    return files


def read_processor_files(config: ModelConfig) -> Iterator[tuple[str, bytes]]:
    """Read the processor's settings, and the Python files of any custom classes that they name."""
    name, revision = _locate_processor(config)

    def read(files: Iterable[str]) -> Iterator[tuple[str, bytes]]:
        for file in files:
            if path := find_file(name, file, revision):
                yield file, path.read_bytes()

    for file, content in read(_PROCESSOR_FILES):
        yield file, content
        classes = json.loads(content).get("auto_map", {}).values()
        modules = {str(reference).partition(".")[0] for reference in classes}
        yield from read(f"{module}.py" for module in modules if module.isidentifier())


def _locate_processor(config: ModelConfig) -> tuple[str, str | None]:
    """Return the processor's Hub id or folder, and its revision.

    A processor in the folder `model.tokenizer` takes precedence over the model's own.
    """
    folder = Path(config.tokenizer or "").expanduser()
    if config.tokenizer and any((folder / x).is_file() for x in _SETTINGS_FILES):
        return str(folder), None
    return os.path.expanduser(config.name or ""), config.revision  # noqa: PTH111
