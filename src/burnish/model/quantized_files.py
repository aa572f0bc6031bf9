"""Reads quantized checkpoints. Each weight is dequantized to float32 only when it is read.

- DeepSeek-V3 and Qwen have `X.weight` in FP8, and `X.weight_scale_inv` with a scale for each block.
- DeepSeek-V4 calls that scale `X.scale`.
- DeepSeek-V4's instruct experts have `X.weight`, int8 [out, in/2], and `X.scale` [out, in/32].
- gpt-oss's experts have `X_blocks` [experts, out, in/32, 16], and `X_scales` [experts, out, in/32].

The last two are MXFP4: a byte holds two 4-bit floats, and 32 values share a power-of-two scale. The
weights keep their names in the checkpoint, and `from_pretrained` converts those to the model's.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from burnish.errors import UserError
from burnish.model import fp8

CONFIG_KEYS = ("quantization_config", "expert_dtype")
"""The keys of a model's config that describe its quantization."""
_MXFP4_GROUP = 32
_MXFP4_GROUPS_PER_CHUNK = 2**20
_FP8_SCALE_TYPES = ("F32", "BF16", "F16", "F8_E8M0")
_OTHER_NAMES = (
    "An engine expects the weight names of DeepSeek-V4's format, and `transformers` does not "
    "restore them all. Set rollout.engine=builtin."
)


def is_mxfp4(settings: Any) -> bool:
    """Return whether a `quantization_config` is MXFP4, as gpt-oss's is."""
    return isinstance(settings, Mapping) and settings.get("quant_method") == "mxfp4"


def is_supported(settings: Any) -> bool:
    """Return whether a checkpoint with this `quantization_config` can be read."""
    return is_mxfp4(settings) or fp8.get_block_shape(settings) is not None


def bytes_per_expert_value(settings: Any) -> float:
    """Return the bytes per element of an expert's matrix in an FP8 or MXFP4 checkpoint."""
    is_fp4 = is_mxfp4(settings) or settings.get("expert_dtype") == "fp4"
    return 0.5 + 1 / _MXFP4_GROUP if is_fp4 else 1


def dequantize_lazily(stored: Mapping[str, Any], settings: Any) -> dict[str, Any]:
    """Wrap safetensors slices so that quantized weights read as float32. Scales are left out.

    Raises `ValueError` if a weight and its scale do not fit together.
    """
    block, tensors = fp8.get_block_shape(settings), dict(stored)
    for name in stored:
        pair = _pair_fp8(name, stored, block) if block else _pair_mxfp4(name, stored)
        if pair:
            del tensors[name], tensors[pair.scale_name]
            tensors[name.removesuffix("_blocks")] = pair
    suffix = fp8.SCALE if block else "_proj_scales"
    if unused := [name for name in tensors if name.endswith(suffix)]:
        raise ValueError(f"The scale `{unused[0]}` has no weight.")
    return tensors


def check_engine_support(architecture: Any, lora: bool) -> None:
    """Raise `UserError` if vLLM or SGLang could not receive trained weights for this model.

    With `lora`, the engine keeps its own weights, and is sent only the adapter.
    """
    if is_mxfp4(getattr(architecture, "quantization_config", None)) and not lora:
        raise UserError(
            "An engine that has loaded an MXFP4 checkpoint cannot be sent trained weights, because "
            "4 bits would lose the updates. Set `model.lora.rank`, or rollout.engine=builtin."
        )
    if architecture.model_type == "deepseek_v4":
        raise UserError(_OTHER_NAMES)


def read_quantization(stored: Mapping[str, Any], settings: Any) -> fp8.Quantization:
    """Return how to quantize trained weights for an engine that has loaded this checkpoint."""
    tensors = dequantize_lazily(stored, settings)
    pairs = {name: x for name, x in tensors.items() if isinstance(x, _DequantizedSlice)}
    if any(x.scale_name.endswith(".scale") for x in pairs.values()):
        raise UserError(_OTHER_NAMES)
    return fp8.Quantization(settings, {name: x.scale[:0].dtype for name, x in pairs.items()})


def find_unused_scales(unexpected: list[str], model_keys: Mapping[str, Any]) -> list[str]:
    """Return the quantization scales among the tensors that a model's loader has not used."""
    return [
        name
        for name in unexpected
        if name.endswith(fp8.SCALE)
        or (name.endswith(".scale") and name.removesuffix("scale") + "weight" in model_keys)
    ]


@dataclass(frozen=True)
class _DequantizedSlice:
    """Acts as a safetensors slice, and dequantizes its weight when it is indexed."""

    values: Any
    scale: Any
    scale_name: str
    shape: list[int]
    dequantize: Callable[[Tensor, Tensor], Tensor]

    def get_shape(self) -> list[int]:
        return self.shape

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        scale = self.scale[...]
        if scale.dtype == torch.uint8:
            scale = scale.view(torch.float8_e8m0fnu)
        if not ((factors := scale.float()).isfinite() & (factors >= 0)).all():
            raise ValueError(f"`{self.scale_name}` has a scale that is negative, or not finite.")
        return self.dequantize(self.values[...], scale)[index]


def _pair_fp8(
    name: str, stored: Mapping[str, Any], block: tuple[int, int]
) -> _DequantizedSlice | None:
    """Pair a tensor of an FP8 checkpoint with its scale. Returns None if it is not quantized."""
    values, scale_name = stored[name], name + fp8.SCALE
    dtype, shape = values.get_dtype(), values.get_shape()
    if not dtype.startswith(("F8_E4", "F8_E5", "I8")) and scale_name not in stored:
        return None
    # Other parameters may be called `scale` too, so try that name only for a quantized weight.
    if scale_name not in stored and (short := name.removesuffix("weight") + "scale") in stored:
        scale_name = short
    if scale_name not in stored:
        kind = "FP4" if dtype == "I8" else "FP8"
        raise ValueError(f"`{name}` is {kind}, and there is no scale for it.")
    scale = stored[scale_name]
    if dtype == "I8" and len(shape) == 2:
        rows, columns = shape[0], 2 * shape[1]
        _check_scale(name, scale_name, stored, [rows, -(-columns // _MXFP4_GROUP)], ("F8_E8M0",))
        return _DequantizedSlice(values, scale, scale_name, [rows, columns], _dequantize_fp4_matrix)
    if dtype != "F8_E4M3" or len(shape) < 2:
        raise ValueError(f"`{name}` has a scale, but is {dtype} {shape}, not an F8_E4M3 matrix.")
    blocks = (-(-n // size) for n, size in zip(shape[-2:], block, strict=True))
    _check_scale(name, scale_name, stored, [*shape[:-2], *blocks], _FP8_SCALE_TYPES)
    return _DequantizedSlice(values, scale, scale_name, shape, partial(fp8.dequantize, block=block))


def _pair_mxfp4(name: str, stored: Mapping[str, Any]) -> _DequantizedSlice | None:
    """Pair a tensor of an MXFP4 checkpoint with its scale. Returns None if it is not quantized."""
    if not name.endswith("_blocks"):
        return None
    values, scale_name = stored[name], name.removesuffix("blocks") + "scales"
    if scale_name not in stored:
        raise ValueError(f"`{name}` is FP4, and there is no scale for it.")
    dtype, shape = values.get_dtype(), values.get_shape()
    if dtype != "U8" or shape[3:] != [_MXFP4_GROUP // 2]:
        raise ValueError(f"`{name}` is {dtype} {shape}, not U8 [experts, rows, groups, 16].")
    _check_scale(name, scale_name, stored, shape[:-1], ("U8",))
    transposed = [shape[0], shape[2] * _MXFP4_GROUP, shape[1]]
    return _DequantizedSlice(values, stored[scale_name], scale_name, transposed, _dequantize_mxfp4)


def _check_scale(
    name: str, scale_name: str, stored: Mapping[str, Any], shape: list[int], dtypes: tuple[str, ...]
) -> None:
    values, scale = stored[name], stored[scale_name]
    if scale.get_shape() != shape or scale.get_dtype() not in dtypes:
        raise ValueError(
            f"`{name}` is {values.get_dtype()} {values.get_shape()}, so its scale should be "
            f"{shape} in {' or '.join(dtypes)}. `{scale_name}` is {scale.get_dtype()} "
            f"{scale.get_shape()}."
        )


def _dequantize_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """Dequantize blocks [experts, out, in/32, 16] to gpt-oss's layout, [experts, in, out]."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    exponents, chunk = scales.view(torch.uint8), _MXFP4_GROUPS_PER_CHUNK
    return convert_moe_packed_tensors(blocks, exponents, dtype=torch.float32, rows_per_chunk=chunk)


def _dequantize_fp4_matrix(values: Tensor, scales: Tensor) -> Tensor:
    """Dequantize values [out, in/2] to [out, in], by treating each row as an expert."""
    blocks = values.view(torch.uint8).view(len(values), 1, -1, _MXFP4_GROUP // 2)
    return _dequantize_mxfp4(blocks, scales[:, None])[..., 0]
