"""Adding, saving and reading LoRA adapters through PEFT.

PEFT inserts its layers in place, so forward passes run the original module and not PEFT's wrapper.
"""

import json
import math
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from burnish.config.peft_settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ALL_LINEAR, WEIGHT_PREFIX
from burnish.config.schema import LoraConfig
from burnish.errors import UserError, first_line
from burnish.model import bitsandbytes_import, experts, mixers, multimodal
from burnish.model.frozen_layers import FrozenLayer, hiding_values


def add_adapter(module: PreTrainedModel, config: LoraConfig, seed: int) -> Any:
    """Add a LoRA adapter to `module`, and freeze all other weights.

    Returns PEFT's wrapper, which can disable the adapter and save it.
    """
    import peft

    bitsandbytes_import.import_without_hub_kernel()  # PEFT imports it whenever it is installed.
    assert config.rank
    # A subclass of `nn.Linear`, such as a router or a grouped projection, computes something else.
    linears = {name: m for name, m in module.named_modules() if isinstance(m, nn.Linear)}
    subclasses = {name: m for name, m in linears.items() if type(m) is not nn.Linear}
    special = [name for name, m in subclasses.items() if not isinstance(m, FrozenLayer)]
    layers, matrices = _split_targets(module, config.targets or (ALL_LINEAR,))
    # By default, leave out the output projections of state-space layers, which PEFT refuses.
    own_mixers, all_linear = mixers.find_mixers(module), ALL_LINEAR in layers
    refused = [getattr(x, "out_proj", None) for x in own_mixers if hasattr(x, "ssm_state_size")]
    skipped = special + [name for name, m in linears.items() if m in refused and all_linear]
    towers = multimodal.non_text_modules(module)
    excluded = "|".join(re.escape(name) for name in (*skipped, *towers))
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,  # type: ignore[arg-type]
        use_rslora=config.rslora,
        target_modules=ALL_LINEAR if all_linear else layers,
        target_parameters=matrices or None,
        exclude_modules=rf"({excluded})(\..+)?" if towers else skipped or None,
    )
    embeddings = (module.get_input_embeddings(), module.get_output_embeddings())
    names = [name for name, _ in (*module.named_modules(), *module.named_parameters())]
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), hiding_values(module):
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT corrects this itself.
            torch.default_generator.manual_seed(seed)  # PEFT initializes on the CPU.
            wrapper: Any = peft.get_peft_model(module, settings)
    except ValueError as error:
        cause = first_line(error).removesuffix("(")
        raise UserError(
            f"`model.lora.targets` should name linear layers. PEFT says: {cause:.300}"
        ) from None
    # PEFT maps these two targets to the fused experts' `gate_up_proj`, and doubles its LoRA rank.
    fused = ("gate_proj", "up_proj") if wrapper.peft_config["default"].rank_pattern else ()
    for target in layers:
        if not _matches_any(target, [*names, *fused, ALL_LINEAR]):
            raise UserError(f"`model.lora.targets`: the model has no layer called `{target}`.")
        if _matches_any(target, special) and not _matches_any(target, linears.keys() - special):
            raise UserError(f"`model.lora.targets`: `{target}` is not a plain linear layer.")
    if (module.get_input_embeddings(), module.get_output_embeddings()) != embeddings:
        raise UserError("`model.lora.targets` cannot hold the embedding or the output layer.")
    if mixers.find_mixers(module) != own_mixers:  # A mixer reads its convolution's weight directly.
        raise UserError("`model.lora.targets` cannot hold the convolution of a recurrent layer.")
    if config.rslora and fused:
        raise UserError(
            "`model.lora.rslora` would scale fused MoE experts unlike the other layers, since PEFT "
            "doubles their rank. Set it to false, and multiply `model.lora.alpha` by sqrt(rank)."
        )
    if towers:
        # vLLM and SGLang read the saved targets, and reject any that only a vision or audio tower
        # has.
        adapted, saved = wrapper.base_model.targeted_module_names, wrapper.peft_config["default"]
        saved.target_modules = {x for x in saved.target_modules if _matches_any(x, adapted)}
    for layer in find_adapted_experts(module):
        layer.forward = partial(_run_recomputed, layer)
    return wrapper.eval()


def has_adapter(module: nn.Module) -> bool:
    """Return whether any layer of `module` has a LoRA adapter."""
    return any(hasattr(layer, "lora_A") for layer in module.modules())


def find_adapted_experts(module: nn.Module) -> list[Any]:
    """Return the outermost LoRA wrapper of each fused experts module that has one."""
    wrappers = [layer for layer in module.modules() if hasattr(layer, "base_layer")]
    inner = {layer.base_layer for layer in wrappers}
    return [x for x in wrappers if x not in inner and experts.is_fused(get_base_layer(x))]


def _run_recomputed(layer: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Run adapted experts under activation checkpointing.

    PEFT adds the adapter to a copy of the experts' weights. Autograd would otherwise keep those
    copies for all layers, and they are nearly as large as the model.
    """
    run = partial(type(layer).forward, layer, **kwargs)
    if not torch.is_grad_enabled():
        return run(*args)
    return checkpoint(run, *args, use_reentrant=False, preserve_rng_state=False)


def _split_targets(module: nn.Module, targets: Iterable[str]) -> tuple[list[str], list[str]]:
    """Divide `model.lora.targets` into PEFT's `target_modules` and `target_parameters`.

    A target may name fused experts, or one of their matrices. A target that also matches an
    ordinary layer selects only that layer. An example is `down_proj` in a model with shared
    experts.
    """
    others = [name for name, layer in module.named_modules() if not experts.is_fused(layer)]
    names, layers, matrices = experts.find_matrices(module), [], set()
    for target in targets:
        spellings = (target, *{f"{target}.{name.rpartition('.')[2]}" for name in names})
        found = {x for x in spellings if _matches_any(x, names)}
        if found and not _matches_any(target, others):
            matrices |= found
        else:
            layers.append(target)
    if ALL_LINEAR in layers and (extra := [x for x in layers if x != ALL_LINEAR]):
        raise UserError(
            f"`model.lora.targets`: `{ALL_LINEAR}` can be combined only with fused MoE experts, "
            f"and the model has none that are called `{extra[0]}`."
        )
    return layers, sorted(matrices)


def _matches_any(target: str, names: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in names)


def save_adapter(wrapper: Any, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
    """Save the adapter in PEFT's format.

    If given, `weights` are saved instead of its own, keyed by their names in the wrapped model.
    """
    state = {f"{WEIGHT_PREFIX}{name}": x for name, x in weights.items()} if weights else None
    # Unless it is told whether to save the embeddings, PEFT contacts the Hub to decide.
    wrapper.save_pretrained(folder, save_embedding_layers=False, state_dict=state)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT writes a blank model card.


def rename_saved_weights(folder: Path, old_prefix: str, new_prefix: str) -> None:
    """Replace a prefix of the layer names in the adapter that is saved in `folder`."""
    if old_prefix != new_prefix:
        file = folder / ADAPTER_WEIGHTS
        old, new = WEIGHT_PREFIX + old_prefix, WEIGHT_PREFIX + new_prefix
        renamed = {name.replace(old, new, 1): x.clone() for name, x in load_file(file).items()}
        save_file(renamed, file, {"format": "pt"})


def convert_rslora_config(folder: Path) -> None:
    """Rewrite the config of an rsLoRA adapter in `folder` as plain LoRA with the same scale.

    SGLang needs this, because it always scales by alpha / rank, whatever `use_rslora` says.
    """
    options = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    if options["use_rslora"]:
        alpha = options["lora_alpha"] * math.sqrt(options["r"])
        text = json.dumps(options | {"use_rslora": False, "lora_alpha": alpha})
        (folder / ADAPTER_CONFIG).write_text(text, encoding="utf-8")


def read_adapter(module: PreTrainedModel, folder: Path, names: Iterable[str]) -> dict[str, Tensor]:
    """Read the saved adapter's weights, by their `names` in the wrapped `module`.

    Weights for a vision or audio tower are skipped, since they have no effect on text. PEFT's own
    loader is not used, because it depends on which layers the module has, and a pipeline stage has
    only some.
    """
    towers, stored = _tower_prefixes(module), load_file(folder / ADAPTER_WEIGHTS)
    saved = {name: weight for name, weight in stored.items() if not name.startswith(towers)}
    names_by_key = {WEIGHT_PREFIX + name.replace(".default.", "."): name for name in names}
    if saved.keys() != names_by_key.keys():
        raise ValueError(f"its adapter differs in `{min(saved.keys() ^ names_by_key.keys())}`")
    return {name: saved[key] for key, name in names_by_key.items()}


def adapts_towers(module: PreTrainedModel, folder: Path) -> bool:
    """Return whether the adapter in `folder` has a nonzero `lora_B` in a vision or audio tower."""
    towers, file = _tower_prefixes(module), folder / ADAPTER_WEIGHTS
    stored = load_file(file) if file.is_file() else {}  # A sharded checkpoint has no such file.
    return any(
        x.any() for name, x in stored.items() if name.startswith(towers) and "lora_B" in name
    )


def _tower_prefixes(module: PreTrainedModel) -> tuple[str, ...]:
    return tuple(f"{WEIGHT_PREFIX}{name}." for name in multimodal.non_text_modules(module))


def get_base_layer(layer: Any) -> Any:
    """Return the original layer inside any PEFT wrappers, or `layer` itself if it has none."""
    return get_base_layer(layer.base_layer) if hasattr(layer, "base_layer") else layer


def factors(layer: Any, which: str) -> list[Tensor]:
    """Return a layer's LoRA matrices for `which`, "A" or "B", or [] if it has no adapter."""
    return list(getattr(layer, f"lora_{which}", nn.Module()).parameters())


def keep_experts(layer: Any, local: slice) -> None:
    """Restrict the adapters of a fused experts module to the experts that this rank holds."""
    while hasattr(layer, "base_layer"):
        for method in ("get_delta_factors", "get_delta_weight"):
            setattr(layer, method, partial(_slice_experts, getattr(layer, method), local))
        layer = layer.base_layer


def _slice_experts(method: Callable[..., Any], local: slice, *args: Any) -> Any:
    result = method(*args)
    if isinstance(result, Tensor):
        return result[local]
    return tuple(x[local] if isinstance(x, Tensor) else x for x in result)
