"""Flash attention over a prefix tree in Triton, and the tile operations of all our kernels.

The kernels use FlashAttention's names: `dx` is the gradient of x, and `delta` is grad . out.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.flash import (
    FlashLayout,
    VisibilityRanges,
    empty_result,
    find_block_pairs,
    to_block_indices,
)
from burnish.model.attention import (
    AttentionInputs,
    AttentionMaskRule,
    AttentionSpec,
    PartialAttention,
)
from burnish.model.prefix_tree import PrefixTree

MASKED = tl.constexpr(-1e30)
"""The score of a masked key. It is finite so that a fully masked tile produces no NaN."""
_TILE_BYTES = {2: 2**14, 4: 2**13}
"""Maps the bytes of one element to the bytes of a tile of keys. A kernel must fit in the 64 KB of
shared memory of a T4 or an AMD GPU. In float32, the tiles of the scores take more of that
memory."""


class _BlockMask(NamedTuple):
    """The block-sparse mask: the key blocks that each query block visits, and the reverse.

    Both are [blocks, 1 + blocks]. Each row holds a count, followed by that many block indices.
    """

    key_blocks: Tensor
    query_blocks: Tensor


class TritonTreeLayout(FlashLayout):
    """Prefix tree attention with the Triton kernels, forward and backward.

    The row is split into fixed-size blocks regardless of its segments, and each block of queries
    visits only the key blocks that it can see. No prefix is copied, and no atomic add is used.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self._block_masks: dict[tuple[AttentionMaskRule, int], _BlockMask] = {}

    def forward(self, inputs: AttentionInputs, layer: AttentionSpec) -> PartialAttention:
        visibility, mask, constants = self._prepare(inputs, layer)
        out, lse = total = empty_result(inputs)
        _forward[len(mask.key_blocks), len(lse)](
            *inputs, layer.sinks, out, lse, *visibility, mask.key_blocks, len(out), **constants
        )
        return total

    def backward(
        self, inputs: AttentionInputs, layer: AttentionSpec, total: PartialAttention, grad: Tensor
    ) -> tuple[Tensor, ...]:
        visibility, mask, constants = self._prepare(inputs, layer)
        (out, lse), blocks = total, len(mask.key_blocks)
        grad_query, grad_key, grad_value, delta = map(torch.empty_like, (*inputs, lse))
        common = (*inputs, grad.contiguous(), lse, delta, *visibility)
        _backward_queries[blocks, len(lse)](
            *common, out, grad_query, mask.key_blocks, len(out), **constants
        )
        _backward_keys[blocks, inputs.key.shape[1]](
            *common, grad_key, grad_value, mask.query_blocks, len(out), **constants
        )
        return grad_query, grad_key, grad_value, delta

    def _prepare(
        self, inputs: AttentionInputs, layer: AttentionSpec
    ) -> tuple[VisibilityRanges, _BlockMask, dict[str, Any]]:
        visibility = self.visibility(layer.rule)
        _, kv_heads, value_dim = inputs.value.shape
        constants = shape_constants(inputs.query, kv_heads, value_dim, layer)
        plan_key = (layer.rule, constants["BLOCK"])
        if plan_key not in self._block_masks:
            self._block_masks[plan_key] = _make_block_mask(visibility, constants["BLOCK"])
        return visibility, self._block_masks[plan_key], constants


def padded(size: int) -> int:
    """Round up to a valid tile side: a power of two, and at least 16 as `tl.dot` requires."""
    return max(16, triton.next_power_of_2(size))


def shape_constants(
    query: Tensor, kv_heads: int, value_dim: int, layer: AttentionSpec
) -> dict[str, Any]:
    """Return an attention kernel's compile-time constants. `query` is [..., heads, dim]."""
    heads, dim = query.shape[-2:]
    size = 4 if _multiplies_in_float32() else query.element_size()
    row_bytes = padded(max(dim, value_dim)) * size
    return {
        "SCALE": layer.scale,
        "CAP": layer.softcap,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "V_DIM": value_dim,
        "PAD": padded(dim),
        "V_PAD": padded(value_dim),
        "BLOCK": min(64, max(16, _TILE_BYTES[size] // row_bytes)),
        "num_stages": 2,
    }


@cache
def _multiplies_in_float32() -> bool:
    """Return whether Triton converts tiles to float32 to multiply them.

    It does so on NVIDIA GPUs before sm_80, where it does not use tensor cores.
    """
    if triton.knobs.runtime.interpret:
        return False
    target = triton.runtime.driver.active.get_current_target()
    return target.backend == "cuda" and target.arch < 80


def _make_block_mask(visibility: VisibilityRanges, block: int) -> _BlockMask:
    """Find the pairs of blocks in which some query may attend to some key."""
    sees, _ = find_block_pairs(visibility, block)
    return _BlockMask._make(torch.column_stack(to_block_indices(x)) for x in (sees, sees.T))


# fmt: off
@triton.jit
def load_rows(starts, present, DIM: tl.constexpr, PADDED: tl.constexpr):
    """Load a tile [rows, PADDED] from a pointer per row. Absent rows and padding read as 0."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(starts[:, None] + columns, present[:, None] & (columns < DIM), other=0.0)


@triton.jit
def store_rows(starts, present, tile, DIM: tl.constexpr, PADDED: tl.constexpr):
    """Store the first DIM columns of each present row of `tile`."""
    columns = tl.arange(0, PADDED)[None, :]
    tile = tile.to(starts.dtype.element_ty)
    tl.store(starts[:, None] + columns, tile, present[:, None] & (columns < DIM))


@triton.jit
def dot(left, right):
    """Multiply two tiles with float32 accumulation. Float32 inputs are not rounded to TF32."""
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def softcap(x, CAP: tl.constexpr):
    """Apply a softcap: return CAP * tanh(x / CAP), or x if CAP is None."""
    if CAP is not None:
        x = x / CAP
        # Use the Taylor series near 0, where the sigmoid form would lose precision.
        series = x * (1 + x * x * (-1 / 3 + x * x * (2 / 15 - x * x * (17 / 315))))
        x = CAP * tl.where(tl.abs(x) < 0.2, series, 2 * tl.sigmoid(2 * x) - 1)
    return x


@triton.jit
def online_softmax(out, peak, total, scores, visible, values):
    """Add one tile of keys to an online softmax, and return the new (out, peak, total).

    `peak` is the running maximum score, and `total` is the running sum of exp(score - peak). The
    attention output so far is out / total.
    """
    scores = tl.where(visible, scores, MASKED)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    probs = tl.where(visible, tl.exp(scores - new_peak[:, None]), 0.0)
    rescale = tl.exp(peak - new_peak)
    out = out * rescale[:, None] + dot(probs, values)
    return out, new_peak, total * rescale + tl.sum(probs, 1)


@triton.jit
def _load_head(x, ids, head, tokens, HEADS: tl.constexpr, DIM: tl.constexpr, PAD: tl.constexpr):
    """Load one head's vectors for the token indices `ids` from x [tokens, HEADS, DIM]."""
    starts = x + (ids.to(tl.int64) * HEADS + head) * DIM
    return load_rows(starts, ids < tokens, DIM, PAD)


@triton.jit
def _visible(queries, keys, positions, reach, earliest, tokens):
    """Return the attention mask. `queries` and `keys` are token indices that broadcast together."""
    in_path = (keys <= queries) & (queries < tl.load(reach + keys, keys < tokens, other=0))
    first = tl.load(earliest + queries, queries < tokens, other=0)
    return in_path & (first <= tl.load(positions + keys, keys < tokens, other=0))


@triton.jit
def _probs_and_ds(scores, visible, lse, delta, dp, SCALE: tl.constexpr, CAP: tl.constexpr):
    """Return the attention probabilities and the gradient of q.k.

    `dp` is the gradient of the probabilities.
    """
    probs = tl.exp(tl.where(visible, scores - lse, MASKED))
    ds = probs * (dp - delta) * SCALE
    if CAP is not None:
        ds *= 1 - scores * scores / (CAP * CAP)
    return probs, ds


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    query, key, value, sinks, result, lse, positions, reach, earliest, key_blocks, tokens,
    SCALE: tl.constexpr, CAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr, PAD: tl.constexpr, V_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Compute the output and the log-sum-exp for one block of queries and one head."""
    block, head = tl.program_id(0), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    queries = block * BLOCK + tl.arange(0, BLOCK)
    q = _load_head(query, queries, head, tokens, HEADS, DIM, PAD)
    out = tl.zeros((BLOCK, V_PAD), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    peak = total + MASKED
    if sinks is not None:
        peak, total = total + tl.load(sinks + head).to(tl.float32), total + 1
    blocks = key_blocks + block * (1 + tl.num_programs(0))
    for n in range(tl.load(blocks)):
        keys = tl.load(blocks + 1 + n) * BLOCK + tl.arange(0, BLOCK)
        k = _load_head(key, keys, kv_head, tokens, KV_HEADS, DIM, PAD)
        v = _load_head(value, keys, kv_head, tokens, KV_HEADS, V_DIM, V_PAD)
        scores = softcap(dot(q, tl.trans(k)) * SCALE, CAP)
        visible = _visible(queries[:, None], keys[None, :], positions, reach, earliest, tokens)
        out, peak, total = online_softmax(out, peak, total, scores, visible, v)
    present = queries < tokens
    total = tl.where(present, total, 1.0)
    starts = result + (queries.to(tl.int64) * HEADS + head) * V_DIM
    store_rows(starts, present, out / total[:, None], V_DIM, V_PAD)
    tl.store(lse + head * tokens + queries, peak + tl.log(total), present)


@triton.jit(do_not_specialize=["tokens"])
def _backward_queries(
    query, key, value, grad, lse, delta, positions, reach, earliest, result, grad_query,
    key_blocks, tokens,
    SCALE: tl.constexpr, CAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr, PAD: tl.constexpr, V_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Compute the gradient of one block of queries, and fill `delta` for `_backward_keys`."""
    block, head = tl.program_id(0), tl.program_id(1)
    kv_head = head // (HEADS // KV_HEADS)
    queries = block * BLOCK + tl.arange(0, BLOCK)
    present = queries < tokens
    q = _load_head(query, queries, head, tokens, HEADS, DIM, PAD)
    g = _load_head(grad, queries, head, tokens, HEADS, V_DIM, V_PAD)
    out = _load_head(result, queries, head, tokens, HEADS, V_DIM, V_PAD)
    deltas = tl.sum(g.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(delta + head * tokens + queries, deltas, present)
    row_lse = tl.load(lse + head * tokens + queries, present, other=0.0)
    dq = tl.zeros((BLOCK, PAD), tl.float32)
    blocks = key_blocks + block * (1 + tl.num_programs(0))
    for n in range(tl.load(blocks)):
        keys = tl.load(blocks + 1 + n) * BLOCK + tl.arange(0, BLOCK)
        k = _load_head(key, keys, kv_head, tokens, KV_HEADS, DIM, PAD)
        v = _load_head(value, keys, kv_head, tokens, KV_HEADS, V_DIM, V_PAD)
        scores = softcap(dot(q, tl.trans(k)) * SCALE, CAP)
        visible = _visible(queries[:, None], keys[None, :], positions, reach, earliest, tokens)
        dp = dot(g, tl.trans(v))
        _, ds = _probs_and_ds(scores, visible, row_lse[:, None], deltas[:, None], dp, SCALE, CAP)
        dq += dot(ds, k)
    store_rows(grad_query + (queries.to(tl.int64) * HEADS + head) * DIM, present, dq, DIM, PAD)


@triton.jit(do_not_specialize=["tokens"])
def _backward_keys(
    query, key, value, grad, lse, delta, positions, reach, earliest, grad_key, grad_value,
    query_blocks, tokens,
    SCALE: tl.constexpr, CAP: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr, PAD: tl.constexpr, V_PAD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Compute the gradients of one block of keys and values. Its tiles are [keys, queries]."""
    block, kv_head = tl.program_id(0), tl.program_id(1)
    keys = block * BLOCK + tl.arange(0, BLOCK)
    k = _load_head(key, keys, kv_head, tokens, KV_HEADS, DIM, PAD)
    v = _load_head(value, keys, kv_head, tokens, KV_HEADS, V_DIM, V_PAD)
    dk = tl.zeros((BLOCK, PAD), tl.float32)
    dv = tl.zeros((BLOCK, V_PAD), tl.float32)
    blocks = query_blocks + block * (1 + tl.num_programs(0))
    for member in range(HEADS // KV_HEADS):
        head = kv_head * (HEADS // KV_HEADS) + member
        for n in range(tl.load(blocks)):
            queries = tl.load(blocks + 1 + n) * BLOCK + tl.arange(0, BLOCK)
            q = _load_head(query, queries, head, tokens, HEADS, DIM, PAD)
            g = _load_head(grad, queries, head, tokens, HEADS, V_DIM, V_PAD)
            row_lse = tl.load(lse + head * tokens + queries, queries < tokens, other=0.0)
            deltas = tl.load(delta + head * tokens + queries, queries < tokens, other=0.0)
            scores = softcap(dot(k, tl.trans(q)) * SCALE, CAP)
            visible = _visible(queries[None, :], keys[:, None], positions, reach, earliest, tokens)
            probs, ds = _probs_and_ds(
                scores, visible, row_lse[None, :], deltas[None, :], dot(v, tl.trans(g)), SCALE, CAP
            )
            dv += dot(probs, g)
            dk += dot(ds, q)
    flat = keys.to(tl.int64) * KV_HEADS + kv_head
    store_rows(grad_key + flat * DIM, keys < tokens, dk, DIM, PAD)
    store_rows(grad_value + flat * V_DIM, keys < tokens, dv, V_DIM, V_PAD)
# fmt: on
