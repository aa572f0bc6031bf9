"""Saves the model and tokenizer objects that were passed from Python, without changing them.

They must be saved because a run reads its model from files: in every worker, on each resume and for
each export. Each folder is named by a digest of its contents, so runs with the same model share a
folder, and no run overwrites another's.
"""

import copy
import json
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from burnish.config import peft_settings
from burnish.config.load import Settings, validate
from burnish.config.schema import ModelConfig
from burnish.errors import UserError
from burnish.model import loading, multimodal, processors, weight_files
from burnish.runs.atomic import writing

_SUBJECT = "The loaded model"


def save_model_objects(settings: Settings, store: Path) -> Settings:
    """Save any model and tokenizer objects in `settings` to folders under `store`.

    Returns the settings to override: those folders' paths, and the values of any PEFT `LoraConfig`.
    """
    model, tokenizer, lora = (
        settings.get(f"model.{x}") for x in ("name", "tokenizer", "lora.rank")
    )
    model = getattr(model, "_orig_mod", model)  # `torch.compile` wraps a model.
    changes: Settings = {}
    if isinstance(tokenizer, PreTrainedTokenizerBase | ProcessorMixin):
        changes["model.tokenizer"] = store_folder(store, "tokenizer", tokenizer.save_pretrained)
    if isinstance(model, PreTrainedModel | peft.PeftModel):
        changes |= _save_model(model, settings | changes, store)
    if isinstance(lora, peft.PeftConfig):
        changes |= _translate_lora_config(lora, settings | changes)
    return changes


def _translate_lora_config(config: Any, settings: Settings) -> Settings:
    remedy = "Leave that option out."
    found = peft_settings.translate_peft_config(vars(config), "`model.lora`", remedy)
    if config.target_modules is None or not found["model.lora.targets"]:
        # Without targets, PEFT adapts a default list of layers for each model family.
        family = loading.load_architecture(_locate(settings)).model_type
        targets = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(family)
        if not targets:
            raise UserError(f"`model.lora` needs `target_modules`: PEFT has none for {family}.")
        found["model.lora.targets"] = sorted({*targets, *found["model.lora.targets"]})
    return found


def _locate(settings: Settings) -> ModelConfig:
    """Return a validated `ModelConfig` with only the settings that locate the model's files."""
    keys = (f"model.{name}" for name in ("name", "revision", "tokenizer", "trust_remote_code"))
    return validate({key: settings[key] for key in keys if key in settings}, whole=False).model


def _save_model(model: Any, settings: Settings, store: Path) -> Settings:
    """Save the base model with its tokenizer, and any adapter in a folder of its own."""
    if settings.get("model.revision"):
        raise UserError("`model.revision` would do nothing with a model that is already loaded.")
    module: Any = model.get_base_model() if isinstance(model, peft.PeftModel) else model
    state = module.state_dict()
    if getattr(module, "is_quantized", False) or any(x.is_meta for x in state.values()):
        raise UserError(
            f"{_SUBJECT} is quantized or offloaded, so its weights cannot be copied. Give its name "
            "or its adapter's folder. For QLoRA, add model.quantize=nf4."
        )
    layers = [layer for layer in module.modules() if isinstance(layer, BaseTunerLayer)]
    has_adapter = bool(layers) or module is not model
    if has_adapter and settings.get("model.lora.adapter") and not settings.get("run.fork_from"):
        raise UserError(f"{_SUBJECT} has an adapter, so `model.lora.adapter` cannot add another.")
    adapter = _extract_adapter(model.peft_config, layers, state) if has_adapter else None
    base = {n.replace(".base_layer", ""): x for n, x in state.items() if ".lora_" not in n}
    origin = _locate(settings | {"model.name": module.name_or_path or None})
    origin = origin.model_copy(update={"revision": getattr(module.config, "_commit_hash", None)})
    rebuilt = _rebuild(module, base, origin.trust_remote_code)
    multimodal.freeze_towers(rebuilt, settings.get("model.vision") == "trained")
    if has_adapter or not (settings.get("model.lora.rank") or settings.get("model.lora.adapter")):
        fixed = {name for name, x in rebuilt.named_parameters() if not x.requires_grad}
        _check_frozen_weights(module, has_adapter, fixed)
    name = Path(module.name_or_path).name.strip(".") or module.config.model_type
    tokenizer = _find_tokenizer(origin)
    processor_files = {}
    if multimodal.takes_images(module.config):
        with suppress(OSError):  # A model that did not come from files can still train on text.
            processor_files = processors.make_export_files(origin, module.config)

    def write(folder: Path) -> None:
        loading.write_pretrained(rebuilt, module.generation_config, tokenizer, folder)
        multimodal.SourceCheckpoint(processor_files).write_processor_files(folder)

    changes: Settings = {"model.name": store_folder(store, name, write), "model.tokenizer": None}
    if adapter:
        changes["model.lora.adapter"] = store_folder(store, "adapter", adapter)
    return changes


def _find_tokenizer(origin: ModelConfig) -> Any:
    """Load the given tokenizer, or else the one beside the files that the model came from."""
    try:
        if origin.tokenizer or origin.name:
            return loading.read_tokenizer(origin)
        cause = "It was not loaded from files."
    except UserError as error:
        if origin.tokenizer:
            raise
        cause = str(error)
    raise UserError(
        f'{_SUBJECT} has no tokenizer. {cause} Give model={{"name": ..., "tokenizer": ...}}.'
    )


def _rebuild(module: Any, weights: Mapping[str, Tensor], trust_remote_code: bool) -> Any:
    """Rebuild `module` from its config and `weights`, with the class that a run will load.

    The new model shares the memory of `weights`. Raises `UserError` if it cannot be built.
    """
    auto_class = loading.choose_auto_class(module.config, multimodal.takes_images(module.config))
    try:
        with torch.device("meta"):
            stock = auto_class.from_config(
                copy.deepcopy(module.config),
                attn_implementation="eager",
                trust_remote_code=trust_remote_code,
            )
        if type(stock) is not type(module):
            raise ValueError(f"It is a {type(module).__name__}, not a {type(stock).__name__}.")
        stock.load_state_dict(weights, assign=True)
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"{_SUBJECT} cannot be rebuilt by `{auto_class.__name__}` from its config and weights. "
            f"{' '.join(str(error).split()):.400}"
        ) from None
    return stock


def _check_frozen_weights(module: Any, has_adapter: bool, fixed: set[str]) -> None:
    """Raise `UserError` if the `requires_grad` flags differ from the weights that a run trains.

    A run trains either all weights or only the adapter. The weights named in `fixed` are ignored.
    """
    flags = {n: x.requires_grad for n, x in module.named_parameters() if n not in fixed}
    wrong = [name for name, flag in flags.items() if flag != (".lora_" in name or not has_adapter)]
    if wrong and any(flags.values()):  # A model that was loaded for inference is all frozen.
        raise UserError(
            f"{_SUBJECT} has requires_grad={flags[wrong[0]]} for `{wrong[0]}`, but either all "
            "weights are trained, or a whole LoRA adapter and nothing else."
        )


def _extract_adapter(
    configs: Mapping[str, Any], layers: list[Any], state: Mapping[str, Tensor]
) -> Callable[[Path], None]:
    """Check that the model has one supported adapter, and return a function that saves it."""
    if len(configs) != 1:
        raise UserError(
            f"{_SUBJECT} has the adapters {', '.join(configs)}, and only one can be trained. Merge "
            "the others, or remove them with `delete_adapter`."
        )
    ((name, config),) = configs.items()
    weights = {
        peft_settings.WEIGHT_PREFIX + key.replace(f".{name}.weight", ".weight"): x.contiguous()
        for key, x in state.items()
        if ".lora_" in key
    }
    peft_settings.translate_adapter(
        vars(config) | {"lora_dropout": 0}, list(weights), "The loaded adapter"
    )
    for layer in layers:
        rank = layer.r[name]
        scale = layer.lora_alpha[name] / (math.sqrt(rank) if config.use_rslora else rank)
        if layer.merged or layer.disable_adapters or not math.isclose(layer.scaling[name], scale):
            raise UserError(
                "The loaded adapter is merged, disabled or rescaled. Undo that to continue it, or "
                "pass the result of `merge_and_unload()`."
            )

    def write(folder: Path) -> None:
        # `default=sorted` turns the config's sets into lists, which JSON can hold.
        text = json.dumps(config.to_dict(), default=sorted, sort_keys=True)
        (folder / peft_settings.ADAPTER_CONFIG).write_text(text, encoding="utf-8")
        save_file(weights, folder / peft_settings.ADAPTER_WEIGHTS, {"format": "pt"})

    return write


def store_folder(store: Path, name: str, write: Callable[[Path], object]) -> str:
    """Call `write` to fill a new folder, move the folder to `store/DIGEST/name`, and return it.

    DIGEST is a hash of the folder's contents.
    """
    with writing(store):
        store.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=store, prefix=".partial-") as scratch:
            (written := Path(scratch, name)).mkdir()
            write(written)
            folder = store / weight_files.folder_digest(written)[:16] / name
            folder.parent.mkdir(exist_ok=True)
            try:
                written.rename(folder)
            except OSError:
                if not folder.is_dir():  # Otherwise, an earlier or concurrent run has saved it.
                    raise
    return str(folder)
