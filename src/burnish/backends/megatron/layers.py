"""Replacements for the norm and attention of Megatron's local layers, set in the layer spec.

Megatron's local norm rejects sequence parallelism, and its local attention rejects packed sequences
and context parallelism. With these replacements, a micro-batch has the same format with and without
Transformer Engine.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from burnish.backends.megatron.packing import zigzag_positions
from burnish.distributed.collectives import ParallelAxis


class RMSNorm(nn.RMSNorm):
    """torch's RMSNorm, with Megatron's constructor and support for sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        # This flag makes Megatron sum the gradient over the sequence-parallel ranks.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class PackedAttention(nn.Module):
    """Causal attention within each packed sequence. Context-parallel ranks gather all K and V."""

    def __init__(self, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        group, self._scale = pg_collection.cp, config.softmax_scale
        self._context = ParallelAxis(group, group.size(), group.rank())

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Any, **__: Any
    ) -> Tensor:
        """Map [tokens, heads, head dim] inputs to a [tokens, heads x head dim] output."""
        context = self._context
        keys, values = (context.gather(x[None], 0) for x in (key, value))
        bounds, results = (packed_seq_params.cu_seqlens_q // context.size).tolist(), []
        for start, stop in pairwise(bounds):
            own = (query[start:stop], *(x[:, start:stop].flatten(0, 1) for x in (keys, values)))
            mask = self._mask((stop - start) * context.size, query.device)
            q, k, v = (x.transpose(0, 1)[None] for x in own)
            result = nn.functional.scaled_dot_product_attention(
                q, k, v, mask, is_causal=mask is None, scale=self._scale, enable_gqa=True
            )
            results.append(result[0].transpose(0, 1).flatten(1))
        return torch.cat(results)

    def _mask(self, length: int, device: torch.device) -> Tensor | None:
        """Build the causal mask for the zigzag token order. None without context parallelism."""
        if (ranks := self._context.size) == 1:
            return None
        positions = torch.tensor(
            [zigzag_positions(length, ranks, n) for n in range(ranks)], device=device
        )
        return positions[self._context.index, :, None] >= positions.flatten()
