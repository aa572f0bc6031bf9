"""Translates PEFT's `LoraConfig`, as an object or as a saved adapter, to `model.lora` settings."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from burnish.errors import UserError, first_line

log = logging.getLogger(__name__)

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ALL_LINEAR = "all-linear"
WEIGHT_PREFIX = "base_model.model."
"""The prefix that PEFT adds to each weight's name in an adapter file."""

_ACCEPTED = (
    "r lora_alpha use_rslora target_modules peft_type auto_mapping peft_version inference_mode "
    "base_model_name_or_path revision fan_in_fan_out layers_pattern runtime_config "
    "megatron_core qalora_group_size ensure_weight_tying"
).split()
"""The PEFT options that may be set. Each is either translated, or has no effect unless an
unsupported option is set too."""
_DEFAULTS = {"bias": "none", "task_type": "CAUSAL_LM", "init_lora_weights": True}
_SELECTORS = ("exclude_modules", "layers_to_transform")
_INITIALIZATIONS_KEEPING_BASE = (True, False, "gaussian", "orthogonal", "eva")
_FUSED_PATTERN = r".*\.gate_up_proj"

_ONLY_FACTORS = "only the adapter's two matrices in each layer are trained"
_ONE_SCALE = "all layers have one rank and one alpha"
_NAME_LAYERS = "layers are chosen only by `target_modules`, as a list of names or `all-linear`"
_CAUSES = {
    "use_dora": "samplers and exports add the adapter to the weights, and DoRA also rescales them",
    "lora_dropout": "the sampler and the learner must compute the same log-probs",
    "init_lora_weights": "this initialization is not run, and may change the base model",
    "task_type": "only causal language models are trained",
    **dict.fromkeys(("modules_to_save", "trainable_token_indices"), _ONLY_FACTORS),
    **dict.fromkeys(("bias", "lora_bias"), _ONLY_FACTORS),
    **dict.fromkeys(("rank_pattern", "alpha_pattern"), _ONE_SCALE),
    **dict.fromkeys(("target_modules", *_SELECTORS), _NAME_LAYERS),
    "target_parameters": "the only parameters that can be named are the matrices of fused experts",
}


def translate_peft_config(options: Mapping[str, Any], subject: str, remedy: str) -> dict[str, Any]:
    """Convert the `options` of a PEFT `LoraConfig` to `model.lora` settings.

    Raises `UserError` for an option that has no equivalent. The message starts with `subject`,
    which names the config, and ends with the advice in `remedy`.
    """
    if (kind := options.get("peft_type")) != "LORA":
        kind = getattr(kind, "value", kind)
        raise UserError(f"{subject} is of the type {kind}, and only LoRA can be trained.")
    targets = options.get("target_modules") or ()
    is_regex = isinstance(targets, str) and targets != ALL_LINEAR
    matrices = options.get("target_parameters") or ()
    if all(name.endswith("_proj") for name in matrices):
        options = {**options, "target_parameters": None}
    for name, value in options.items():
        is_set = value is not None if name == "layers_to_transform" else bool(value)
        if name in _DEFAULTS:
            is_set = value not in (_DEFAULTS[name], None)
        if is_set and (name not in _ACCEPTED or (name == "target_modules" and is_regex)):
            cause = _CAUSES.get(name, "only plain LoRA and rsLoRA are trained")
            raise UserError(f"{subject} has {name}={value!r:.100}, but {cause}. {remedy}")
    # Without its module's name, `down_proj` could mean a linear layer.
    experts = {name if "." in name else f"experts.{name}" for name in matrices}
    layers = {targets} if isinstance(targets, str) else set(targets)
    return {
        "model.lora.rank": options.get("r", 8),
        "model.lora.alpha": options.get("lora_alpha", 8),
        "model.lora.rslora": bool(options.get("use_rslora")),
        "model.lora.targets": sorted(layers | experts),
    }


def translate_adapter(
    options: Mapping[str, Any], weight_names: list[str], subject: str
) -> dict[str, Any]:
    """Return the `model.lora` settings for an existing PEFT adapter.

    The target layers are derived from `weight_names`, so `options` may select them in ways that
    `translate_peft_config` refuses, such as a regular expression.
    """
    options = dict(options)
    layers = {x.removeprefix(WEIGHT_PREFIX).partition(".lora_")[0] for x in weight_names}
    targets = options.get("target_modules") or ()
    selectors = [options.pop(name, None) for name in _SELECTORS]
    if _has_fused_experts(options):
        names = {x.removesuffix(".weight").rpartition(".")[2] for x in options["target_parameters"]}
        layers = {*targets, *names, "gate_proj", "up_proj"} - {"gate_up_proj"}
        options |= dict.fromkeys(("target_parameters", "rank_pattern", "alpha_pattern"))
    elif not isinstance(targets, str) and selectors == [None, None]:
        layers = {x for x in targets if any(f".{name}".endswith(f".{x}") for name in layers)}
    else:  # `target_parameters` says which experts are adapted.
        layers = {x for x in layers if not x.removesuffix(".base_layer").endswith(".experts")}
    if options.get("init_lora_weights") in _INITIALIZATIONS_KEEPING_BASE:
        options |= {"init_lora_weights": True, "eva_config": None}
    if dropout := options.pop("lora_dropout", None):
        cause = _CAUSES["lora_dropout"]
        log.warning("%s trains without its dropout of %s, since %s.", subject, dropout, cause)
    remedy = "Merge it with PEFT's `merge_and_unload()`, and train the result."
    return translate_peft_config(options | {"target_modules": layers}, subject, remedy)


def _has_fused_experts(options: Mapping[str, Any]) -> bool:
    """Whether PEFT has fused the experts' `gate_proj` and `up_proj` targets into `gate_up_proj`.

    PEFT gives the fused target twice the rank and twice the alpha, which is what this looks for.
    """
    return bool(options.get("target_parameters")) and all(
        options.get(pattern) == {_FUSED_PATTERN: 2 * options.get(name, 8)}
        for pattern, name in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha"))
    )


def read_adapter_settings(folder: Path) -> dict[str, Any]:
    """Return the `model` settings for training the adapter in `folder` on its own base model."""
    subject = f"The adapter {folder}"
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(
            f"{subject} has no {ADAPTER_WEIGHTS}, and pickled weights (.bin) are never loaded. If "
            "you trust them, load the adapter with PEFT, and save it again."
        )
    try:
        options = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        with safe_open(folder / ADAPTER_WEIGHTS, "numpy") as weights:
            settings = translate_adapter(options, weights.keys(), subject)
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise UserError(f"{subject} cannot be read: {first_line(error)}") from None
    return settings | {
        "model.name": options.get("base_model_name_or_path"),
        "model.revision": options.get("revision"),
        "model.tokenizer": str(folder) if (folder / "tokenizer_config.json").is_file() else None,
    }
