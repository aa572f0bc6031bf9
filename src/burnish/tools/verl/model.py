"""Translates verl's options for the model: its path, LoRA, the vision tower and MoE routing."""

import logging
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.config.load import Settings
from burnish.errors import UserError
from burnish.tools.verl.keys import (
    ACTOR,
    MEGATRON_LORA,
    MEGATRON_LORA_TARGETS,
    MODEL,
    ROLLOUT,
    TRANSFORMER,
)
from burnish.tools.verl.options import VerlOptions

log = logging.getLogger(__name__)

_TOWER_PATTERN = re.compile(r"\.\*(visual|vision|vision_tower|vision_model)\.\*")
"""The values of `exclude_modules` that leave out the vision tower, as Burnish's LoRA does."""


def has_images(options: VerlOptions) -> bool:
    """Return whether a training file has the image column, which makes verl train on images.

    If a training file cannot be read here, as with `--print` for a cluster, it counts as having
    images only if `data.image_key` is given.
    """
    files = options["data.train_files"] or []
    found = False
    for file in files if isinstance(files, list) else [files]:
        try:
            with Path(str(file)).expanduser().open("rb") as stream:
                found |= options["data.image_key"] in pq.read_schema(stream).names
        except (OSError, pa.ArrowException):
            if "data.image_key" in options.given:
                return True
            log.warning("Cannot read %s as Parquet. If it has images, give `data.image_key`.", file)
    return found


def translate_model(options: VerlOptions, images: bool) -> Settings:
    """Build the `model` and `moe` sections."""
    if not options[f"{MODEL}.path"]:
        raise UserError(f"There is no model. Give `{MODEL}.path`.")
    lora = translate_lora(options, MODEL)
    excluded = options[f"{MODEL}.exclude_modules"]
    if lora and (images or excluded) and not _TOWER_PATTERN.fullmatch(str(excluded)):
        raise UserError(
            "Burnish's LoRA leaves out the vision tower, and no other layers. With images, use "
            f"FSDP and set `{MODEL}.exclude_modules` to the tower, as in `.*visual.*`. Without "
            "images, remove it."
        )
    model = {
        "name": str(options[f"{MODEL}.path"]),
        "trust_remote_code": options[f"{MODEL}.trust_remote_code"],
        **lora,
    }
    if images:
        model["vision"] = "frozen" if lora or options[f"{ACTOR}.freeze_vision_tower"] else "trained"
        model["processor_kwargs"] = options["data.mm_processor_kwargs"]
    # Megatron sums its z-loss over layers, as Burnish does. `moe_aux_loss_coeff` weights a loss
    # that verl turns off, and `differences.py` refuses the cases in which it may be on.
    moe = {"z_coef": options[f"{TRANSFORMER}.moe_z_loss_coeff"], "replay": replays_routing(options)}
    return {"model": model, "moe": moe}


def translate_lora(options: VerlOptions, model: str) -> Settings:
    """Translate the LoRA options of the actor's or the critic's `model` section."""
    used, unused = f"{model}.lora_rank", f"{MEGATRON_LORA}.rank"
    if options.megatron:
        used, unused = unused, used
    if options[unused] and not options[used]:
        backend = "Megatron" if options.megatron else "FSDP"
        raise UserError(f"verl's {backend} backend trains no adapter for `{unused}`. Set `{used}`.")
    if options.megatron:
        return _translate_megatron_lora(options) if model == MODEL and options[used] else {}
    targets = options[f"{model}.target_modules"]
    targets = [] if targets in (None, "all-linear") else targets
    lora = {"rank": options[used], "alpha": options[f"{model}.lora_alpha"], "targets": targets}
    return {"lora": lora} if options[used] else {}


def _translate_megatron_lora(options: VerlOptions) -> Settings:
    if options[f"{MEGATRON_LORA}.lora_A_init_method"] != "kaiming":
        raise UserError(
            "Burnish initializes LoRA as PEFT does, and the scale of that affects training. Set "
            f"`{MEGATRON_LORA}.lora_A_init_method=kaiming`."
        )
    names = list(map(str, options[f"{MEGATRON_LORA}.target_modules"]))
    is_canonical = options[f"{MEGATRON_LORA}.type"] == "canonical_lora"
    if not (is_canonical and names and {*names} <= MEGATRON_LORA_TARGETS.keys()):
        raise UserError(
            "Burnish has one LoRA adapter for each projection, and by default Megatron has one for "
            f"the fused query, key and value. Set `{MEGATRON_LORA}.type=canonical_lora`, and set "
            f"its `target_modules` to some or all of [{','.join(MEGATRON_LORA_TARGETS)}]."
        )
    if options[f"{MODEL}.exclude_modules"]:
        raise UserError(f"verl's Megatron backend ignores `{MODEL}.exclude_modules`. Remove it.")
    lora = {key: options[f"{MEGATRON_LORA}.{key}"] for key in ("rank", "alpha")}
    return {"lora": lora | {"targets": [MEGATRON_LORA_TARGETS[name] for name in names]}}


def replays_routing(options: VerlOptions) -> bool:
    """Return whether the learner replays the sampler's MoE routing, which verl calls R3."""
    key = f"{ACTOR}.megatron.router_replay.mode"
    if options.one_of(key, "disabled", "R3") == "disabled":
        return False
    if not (options.megatron and options[f"{ROLLOUT}.enable_rollout_routing_replay"]):
        raise UserError(
            f"verl applies `{key}=R3` only with Megatron and "
            f"`{ROLLOUT}.enable_rollout_routing_replay=True`. Set those, or remove it."
        )
    return True
