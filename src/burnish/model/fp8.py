"""Blockwise FP8 quantization, as DeepSeek and Qwen use it.

A weight is float8 e4m3, and has one scale for each block of it. Blocks start at the top left, so
the last ones may be smaller. The real weight is value * scale.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SCALE = "_scale_inv"
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


@dataclass(frozen=True)
class Quantization:
    """How a checkpoint is quantized, so that trained weights can be converted to its format."""

    settings: Mapping[str, Any]
    """The model's `quantization_config`."""
    scale_types: Mapping[str, torch.dtype]
    """The dtype of each quantized weight's scale, by the weight's name in the checkpoint."""

    def apply(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Quantize the float32 `weights` as the checkpoint does. Cast the others to `dtype`."""
        block, converted = get_block_shape(self.settings), {}
        power_of_two = self.settings.get("scale_fmt") == "ue8m0"
        for name, weight in weights.items():
            if name in self.scale_types:
                assert block
                pair = quantize(weight, block, self.scale_types[name], power_of_two)
                converted[name], converted[name + SCALE] = pair
            else:
                converted[name] = weight.to(dtype)
        return converted


def get_block_shape(settings: Any) -> tuple[int, int] | None:
    """Return the block shape of a `quantization_config`, or None if it is not blockwise FP8."""
    if not isinstance(settings, Mapping) or settings.get("quant_method") != "fp8":
        return None
    match settings.get("weight_block_size"), settings.get("activation_scheme", "dynamic"):
        case [int(rows), int(columns)], "dynamic" if rows > 0 and columns > 0:
            return rows, columns
    return None


def quantize(
    weight: Tensor, block: tuple[int, int], scale_type: torch.dtype, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    """Quantize `weight` blockwise to FP8. Returns the values, and one scale for each block.

    Each block's largest magnitude maps to FP8's maximum. With `power_of_two`, the scales are
    rounded up to powers of two.
    """
    (rows, columns), (height, width) = weight.shape[-2:], block
    magnitudes = torch.nn.functional.pad(weight.abs(), (0, -columns % width, 0, -rows % height))
    largest = magnitudes.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).amax((-1, -3))
    scale = torch.where(largest > 0, largest / _FP8_MAX, 1)
    scale = (scale.log2().ceil().exp2() if power_of_two else scale).to(scale_type)
    values = (weight / _expand_scale(scale, weight.shape, block)).clamp(-_FP8_MAX, _FP8_MAX)
    return values.to(torch.float8_e4m3fn), scale


def dequantize(values: Tensor, scale: Tensor, block: tuple[int, int]) -> Tensor:
    """Return the float32 weight for FP8 `values` and their blocks' scales.

    `transformers` infers the block size from the scale's shape, which is wrong if the last block is
    smaller than the others.
    """
    return values.float().mul_(_expand_scale(scale, values.shape, block))


def _expand_scale(scale: Tensor, shape: torch.Size, block: tuple[int, int]) -> Tensor:
    """Repeat each block's scale over its block, to the weight's `shape`."""
    expanded = scale.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return expanded[..., : shape[-2], : shape[-1]]
