"""Block-quantised FP8 checkpoints, as DeepSeek and Qwen publish them.

`X.weight` is float8 e4m3. `X.weight_scale_inv` has a number for each block of it, counted from the
top left, so the last blocks may be smaller. The weight is their product.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SCALE = "_scale_inv"
_FORM = "F8_E4M3"
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


@dataclass(frozen=True)
class Quantisation:
    settings: Mapping[str, Any]
    """The model's `quantization_config`."""
    scale_types: Mapping[str, torch.dtype]
    """By the names in the files of the weights that are quantised."""

    def apply(self, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        """Float32 `weights` in the checkpoint's own form. Those that it left alone are cast."""
        block, made = block_of(self.settings), {}
        powers = self.settings.get("scale_fmt") == "ue8m0"
        for name, weight in weights.items():
            if name in self.scale_types:
                assert block
                pair = quantise(weight, block, self.scale_types[name], powers)
                made[name], made[name + SCALE] = pair
            else:
                made[name] = weight.to(dtype)
        return made


def block_of(settings: Any) -> tuple[int, int] | None:
    """From a `quantization_config`. None if it is of another kind."""
    if not isinstance(settings, Mapping) or settings.get("quant_method") != "fp8":
        return None
    match settings.get("weight_block_size"), settings.get("activation_scheme", "dynamic"):
        case [int(rows), int(columns)], "dynamic" if rows > 0 and columns > 0:
            return rows, columns
    return None


def quantise(
    weight: Tensor, block: tuple[int, int], scale_type: torch.dtype, powers: bool
) -> tuple[Tensor, Tensor]:
    """Each block's largest value becomes FP8's. With `powers`, scales are powers of two."""
    (rows, columns), (height, width) = weight.shape[-2:], block
    sizes = torch.nn.functional.pad(weight.abs(), (0, -columns % width, 0, -rows % height))
    largest = sizes.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).amax((-1, -3))
    scale = torch.where(largest > 0, largest / _LARGEST, 1)
    scale = (scale.log2().ceil().exp2() if powers else scale).to(scale_type)
    values = (weight / _spread(scale, weight.shape, block)).clamp(-_LARGEST, _LARGEST)
    return values.to(torch.float8_e4m3fn), scale


def dequantised(stored: Mapping[str, Any], block: tuple[int, int]) -> dict[str, Any]:
    """From safetensors slices, to the same without the scales. Each is read when asked for."""
    pairs = dict(_pairs(stored, block))
    return {
        name: _Product(weight, pairs[name], block) if name in pairs else weight
        for name, weight in stored.items()
        if not name.endswith(SCALE)
    }


def describe(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> Quantisation:
    block = block_of(settings)
    assert block
    return Quantisation(settings, {name: x[:0].dtype for name, (_, x) in _pairs(stored, block)})


def _pairs(
    stored: Mapping[str, Any], block: tuple[int, int]
) -> Iterator[tuple[str, tuple[str, Any]]]:
    """Each quantised weight's name, with its scale's name and slice."""
    for name, weight in stored.items():
        if name.endswith(SCALE):
            if name.removesuffix(SCALE) not in stored:
                raise ValueError(f"The scale `{name}` has no weight.")
            continue
        scale, form, shape = stored.get(name + SCALE), weight.get_dtype(), weight.get_shape()
        if scale is None:
            if form.startswith("F8"):
                raise ValueError(f"`{name}` is FP8, and there is no `{name}{SCALE}`.")
            continue
        if form != _FORM or len(shape) < 2:
            raise ValueError(f"`{name}` has a scale, but is {form} {shape}, not an {_FORM} matrix.")
        due = [*shape[:-2], *(-(-n // size) for n, size in zip(shape[-2:], block, strict=True))]
        if scale.get_shape() != due or not scale.get_dtype().startswith(("F", "BF")):
            raise ValueError(
                f"`{name}` is {shape}, so in blocks of {list(block)} its scale should be {due} "
                f"floats. `{name}{SCALE}` is {scale.get_dtype()} {scale.get_shape()}."
            )
        yield name, (name + SCALE, scale)


class _Product:
    def __init__(self, weight: Any, scale: tuple[str, Any], block: tuple[int, int]) -> None:
        self._weight, (self._name, self._scale), self._block = weight, scale, block

    def get_shape(self) -> list[int]:
        return self._weight.get_shape()

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, where: Any) -> Tensor:
        weight, scale = self._weight[...].float(), self._scale[...].float()
        if not (scale.isfinite() & (scale >= 0)).all():
            raise ValueError(f"`{self._name}` has a scale that is negative, or not finite.")
        return weight.mul_(_spread(scale, weight.shape, self._block))[where]


def _spread(scale: Tensor, shape: torch.Size, block: tuple[int, int]) -> Tensor:
    each = scale.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return each[..., : shape[-2], : shape[-1]]
