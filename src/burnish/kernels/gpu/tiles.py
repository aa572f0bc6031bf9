"""What the attention kernels share: loading tiles, scoring them, and the running softmax."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from burnish.model.attention import ScoreTransform

HIDDEN = tl.constexpr(-1e30)
"""Not -inf: a query that sees none of a tile's keys must get no NaN from it."""
_TILE_BYTES = 2**14
"""Of a block of keys. A few such must fit in the 64 KB of shared memory that AMD's GPUs have."""


def _padded(size: int) -> int:
    """A tile's sides are powers of two, and 16 or more in a product."""
    return max(16, triton.next_power_of_2(size))


def shape_constants(
    query: Tensor, kv_heads: int, value_dim: int, scoring: ScoreTransform
) -> dict[str, Any]:
    """What an attention kernel is compiled for. `query` is [..., heads, dim]."""
    heads, dim = query.shape[-2:]
    line_bytes = _padded(max(dim, value_dim)) * query.element_size()
    return {
        "SCALE": scoring.scale,
        "CAP": scoring.softcap,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "V_DIM": value_dim,
        "PAD": _padded(dim),
        "V_PAD": _padded(value_dim),
        "BLOCK": min(64, max(16, _TILE_BYTES // line_bytes)),
        "num_stages": 2,
    }


@triton.jit
def load_lines(starts, present, DIM: tl.constexpr, PADDED: tl.constexpr):
    """[lines, PADDED] from a pointer to each line. What is absent or past DIM reads as 0."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + columns, present[:, None] & (columns < DIM), other=0.0)


@triton.jit
def store_lines(starts, present, tile, DIM: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    tile = tile.to(starts.dtype.element_ty)
    tl.store(starts[:, None] + columns, tile, present[:, None] & (columns < DIM))


@triton.jit
def dot(left, right):
    """In float32. Inputs in float32 are not rounded to TF32."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def capped(x, CAP: tl.constexpr):
    """CAP * tanh(x / CAP), or x if CAP is None."""
    if CAP is not None:
        x = x / CAP
        # The series near 0, where the form with a sigmoid would lose digits.
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
        x = CAP * tl.where(tl.abs(x) < 0.2, series, 2 * tl.sigmoid(2 * x) - 1)
    return x


@triton.jit
def absorb(out, top, weight, scores, visible, values):
    """Take in a tile of keys. The result so far is out / weight, with weights exp(score - top)."""
    scores = tl.where(visible, scores, HIDDEN)
    new_top = tl.maximum(top, tl.max(scores, 1))
    shares = tl.where(visible, tl.exp(scores - new_top[:, None]), 0.0)
    fade = tl.exp(top - new_top)
    return out * fade[:, None] + dot(shares, values), new_top, weight * fade + tl.sum(shares, 1)
