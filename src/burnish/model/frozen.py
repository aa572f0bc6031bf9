"""Stores a frozen model (a LoRA base, the reference, a teacher) in 16 bits or NF4.

Autocast rounds a linear layer's weight to the compute dtype anyway, so storing it that way changes
no result. The embedding is stored in bfloat16, and only if that loses nothing. Norms, biases, MoE
routers and fused experts stay in float32.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.config.schema import ModelConfig
from burnish.errors import UserError, import_extra
from burnish.model import bitsandbytes_import, hf_layers, hf_weights, loading, multimodal
from burnish.model.cast_weights import find_layer_types
from burnish.model.frozen_layers import (
    NF4_BLOCK,
    Bfloat16Embedding,
    HalfLinear,
    Nf4Linear,
    find_frozen_layers,
    quantize_nf4,
)
from burnish.model.network import Network
from burnish.model.rounded_weights import RoundedWeights, fits_bfloat16

_BYTES_PER_VALUE = {"nf4": 0.5 + 4 / NF4_BLOCK, "cast": 2, "lossless": 2}


class WeightCounts(NamedTuple):
    """How many parameters a model has, and what compact storage saves."""

    total: int
    compact: int = 0
    """The parameters that are stored in 16 bits or NF4, and so need no copy for autocast."""
    saved: float = 0
    """The memory that compact storage saves, in float32 values (units of 4 bytes)."""


def load(settings: ModelConfig, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """Load a model whose weights will not be trained, for the compute dtype `dtype`.

    Each weight is converted as soon as it is read. That happens on the CPU, so that every process
    gets the same values, whatever its device.
    """
    if dtype == torch.float32 and not settings.quantize:
        return loading.load_module(settings, device)
    formats = _choose_formats(loading.load_skeleton(settings), dtype, settings)
    if settings.quantize:
        bitsandbytes_import.import_without_hub_kernel()
        import_extra("bitsandbytes", "bitsandbytes", f"model.quantize={settings.quantize}")
    rounded = RoundedWeights(settings, dtype)
    converter = _Converter(formats, dtype, rounded)
    with hf_weights.watching_parameters(converter.convert_loaded):
        module = loading.load_module(settings, torch.device("cpu"), streaming=True)
    converter.replace_layers(module)
    rounded.attach(module)
    return module.to(device)


def copy_network(network: Network) -> Network:
    """Return a frozen copy of a float32 network, with its weights in compact formats.

    The weights are converted one at a time, so a whole float32 copy never exists.
    """
    converter = _Converter(_choose_formats(network.module, network.dtype), network.dtype)
    memo = {}
    for name, weight in network.module.named_parameters():
        memo[id(weight)] = copied = nn.Parameter(weight.detach().clone(), requires_grad=False)
        converter.convert(name, copied)
    other = copy.deepcopy(network, memo)
    converter.replace_layers(other.module)
    return other


def fingerprint_weights(module: PreTrainedModel) -> list[bytes]:
    """Return a few values of each weight as bytes, for `loading.fingerprint`.

    For a compactly stored weight, these are the values from before its conversion.
    """
    layers = find_frozen_layers(module)
    scales = {layer.scales for layer in layers.values() if isinstance(layer, Nf4Linear)}
    return [
        layers[weight].fingerprint_bytes
        if weight in layers
        else loading.sample_weight_values(weight)
        for weight in module.parameters()
        if weight not in scales
    ]


def count_weights(module: PreTrainedModel) -> WeightCounts:
    """Count the parameters of a model that is in memory."""
    total, compact, saved = module.num_parameters(), 0, 0.0
    for weight, layer in find_frozen_layers(module).items():
        values, parts = weight.numel(), [weight]
        if isinstance(layer, Nf4Linear):
            values, parts = layer.in_features * layer.out_features, [weight, layer.scales]
        total += values - sum(part.numel() for part in parts)
        compact += values
        saved += values - sum(part.nbytes for part in parts) / 4
    return WeightCounts(total, compact, saved)


def estimate_weight_counts(settings: ModelConfig, dtype: torch.dtype) -> WeightCounts:
    """Predict the `WeightCounts` of the model that `load` would return, from its config alone."""
    skeleton = loading.load_skeleton(settings)
    formats = _choose_formats(skeleton, dtype, settings)
    files_are_bfloat16 = loading.load_architecture(settings).dtype == torch.bfloat16
    sizes = [
        (weight.numel(), _BYTES_PER_VALUE[formats[name]])
        for name, weight in skeleton.named_parameters()
        if name in formats and (formats[name] != "lossless" or files_are_bfloat16)
    ]
    saved = sum(values * (1 - size / 4) for values, size in sizes)
    return WeightCounts(skeleton.num_parameters(), sum(values for values, _ in sizes), saved)


def _choose_formats(
    module: PreTrainedModel, dtype: torch.dtype, settings: ModelConfig | None = None
) -> dict[str, str]:
    """Return the format of each weight that need not stay in float32, by the weight's name.

    `nf4` is 4-bit quantization. `cast` stores the weight in `dtype`. `lossless` stores it in
    bfloat16 if no value changes, and otherwise in float32.
    """
    quantized = _choose_quantized(module, settings) if settings and settings.quantize else set()
    formats: dict[Tensor, str] = {}
    for weight, types in find_layer_types(module).items():
        if weight in quantized:
            formats[weight] = "nf4"
        elif dtype != torch.float32 and types <= {nn.Linear, nn.Embedding}:
            formats[weight] = "lossless" if nn.Embedding in types else "cast"
    named = module.named_parameters(remove_duplicate=False)
    return {name: formats[weight] for name, weight in named if weight in formats}


def _choose_quantized(module: PreTrainedModel, settings: ModelConfig) -> set[Tensor]:
    """Return the weights to quantize: the text model's linear layers, apart from the head.

    Raises `UserError` if most of the model could not be quantized.
    """
    towers = [module.get_submodule(name) for name in multimodal.non_text_modules(module)]
    weights: set[Tensor] = {layer.weight for layer in hf_layers.linear_layers(module)}
    weights.difference_update(*(tower.parameters() for tower in towers))
    if getattr(loading.load_architecture(settings), "quantization_config", None):
        cause = "its files are quantized, and quantizing twice would add the two errors"
    elif any("expert" in name and x.dim() > 2 for name, x in module.named_parameters()):
        cause = "its MoE experts are fused into 3-D tensors, and only linear layers are quantized"
    elif not weights:
        cause = "it has no `nn.Linear` layers, and only those are quantized"
    else:
        return weights
    raise UserError(
        f"`model.quantize` cannot be used with {settings.name}: {cause}. Set it to null."
    )


class _Converter:
    """Converts weights to compact formats, and then turns their layers into `FrozenLayer`s."""

    def __init__(
        self, formats: dict[str, str], dtype: torch.dtype, rounded: RoundedWeights | None = None
    ) -> None:
        self._formats, self._dtype, self._rounded = formats, dtype, rounded
        self._attributes: dict[Tensor, dict[str, object]] = {}
        """For each converted weight, the attributes to set on its `FrozenLayer`."""

    def convert_loaded(self, name: str, weight: nn.Parameter) -> None:
        if hf_weights.is_loaded(weight):
            self.convert(name, weight)

    def convert(self, name: str, weight: nn.Parameter) -> None:
        if name not in self._formats or weight in self._attributes:
            return
        values = weight.data
        attributes: dict[str, object] = {"fingerprint_bytes": loading.sample_weight_values(values)}
        if self._formats[name] == "nf4":
            stored, scales = quantize_nf4(values)
            attributes["scales"] = nn.Parameter(scales, requires_grad=False)
        elif self._formats[name] == "lossless":
            if not fits_bfloat16(values):
                return
            stored = values.bfloat16()
        else:
            stored = values.to(self._dtype)
            if self._rounded:
                self._rounded.record(name, values)
        weight.requires_grad_(False).data = stored
        self._attributes[weight] = attributes

    def replace_layers(self, module: nn.Module) -> None:
        for layer in module.modules():
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            if weight is None or weight not in self._attributes:
                continue
            for name, value in self._attributes[weight].items():
                setattr(layer, name, value)
            if isinstance(layer, nn.Embedding):
                layer.__class__ = Bfloat16Embedding
            else:
                layer.__class__ = HalfLinear if weight.is_floating_point() else Nf4Linear
            layer.requires_grad_(False)
