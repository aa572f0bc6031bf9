"""Sets up Megatron's process groups, and builds one `GPTModel` for each virtual stage.

Without Transformer Engine, Megatron uses its own "local" layers. Their norm rejects sequence
parallelism, and their attention rejects packed sequences and context parallelism. So this module
replaces both, and a micro-batch has the same format with and without Transformer Engine.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn

from burnish.backends.megatron.packing import zigzag_positions
from burnish.backends.megatron.settings import virtual_stages
from burnish.config.schema import Config
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.parallel_dims import ParallelDims


def init_process_groups(config: Config, dims: ParallelDims) -> ParallelDims:
    """Initialize Megatron's process groups, and return `dims` with Megatron's expert axes.

    Megatron orders ranks as `ParallelDims` does along every other axis.
    """
    layout = config.parallel
    parallel_state.initialize_model_parallel(
        layout.tensor,
        layout.pipeline,
        virtual_stages(config),
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=math.ceil(config.placement.timeout / 30) + 1,
    )
    model_parallel_cuda_manual_seed(config.run.seed + 1)
    expert = ParallelAxis.of(parallel_state.get_expert_model_parallel_group())
    expert_shards = ParallelAxis.of(parallel_state.get_expert_data_parallel_group())
    return replace(dims, expert=expert, expert_shards=expert_shards)


def local_layer_indices(config: TransformerConfig) -> list[int]:
    """List the indices of the decoder layers on this pipeline stage."""
    ranges = (
        (get_transformer_layer_offset(config, vp_stage), get_num_layers_to_build(config, vp_stage))
        for vp_stage in _vp_stages(config)
    )
    return [start + n for start, count in ranges for n in range(count)]


def build_chunks(
    config: TransformerConfig, module: Any, dims: ParallelDims, has_value_head: bool
) -> Iterator[GPTModel]:
    """Build a randomly initialized `GPTModel` for each of this rank's virtual stages.

    `module` is the `transformers` model whose architecture they copy. With `has_value_head`, a
    linear `score` layer shaped like `module.score` replaces the output layer.
    """
    embedding, vp_stages = module.get_input_embeddings().weight, _vp_stages(config)
    tied = not has_value_head and module.lm_head.weight is embedding
    for vp_stage in vp_stages:
        chunk = GPTModel(
            config,
            _block_spec(config, vp_stage),
            -(-len(embedding) // dims.tensor.size) * dims.tensor.size,
            module.config.max_position_embeddings,
            pre_process=dims.stages.index == 0 and vp_stage == vp_stages[0],
            post_process=dims.stages.index == dims.stages.size - 1 and vp_stage == vp_stages[-1],
            share_embeddings_and_output_weights=tied,
            position_embedding_type="rope",
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=vp_stage,
        )
        # RoPE scaling only changes these frequencies and an attention factor. The factor is already
        # part of `softmax_scale`.
        chunk.rotary_pos_emb.inv_freq = module.model.rotary_emb.inv_freq.to(dims.device)
        if has_value_head and chunk.post_process:
            chunk.output_layer = torch.nn.Identity()
            bias = module.score.bias is not None
            chunk.score = torch.nn.Linear(config.hidden_size, 1, bias, dtype=config.params_dtype)
        yield chunk.to(dims.device)


def _vp_stages(config: TransformerConfig) -> list[int | None]:
    """List the virtual stage indices. Megatron expects None if there is no interleaving."""
    return [*range(config.virtual_pipeline_model_parallel_size or 0)] or [None]


def _block_spec(config: TransformerConfig, vp_stage: int | None) -> Any:
    use_te = config.transformer_impl != "local"
    block = get_gpt_decoder_block_spec(config, use_te, config.normalization, vp_stage=vp_stage)
    if not use_te:
        block.layer_norm = RMSNorm
        for layer in (spec.submodules for spec in block.layer_specs):
            attention = layer.self_attention.submodules
            layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
            attention.core_attention = PackedAttention
            attention.q_layernorm = RMSNorm if config.qk_layernorm else IdentityOp
            attention.k_layernorm = attention.q_layernorm
    return block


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
        self._context, self._scale = ParallelAxis.of(pg_collection.cp), config.softmax_scale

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
        by_rank = [zigzag_positions(length, ranks, rank) for rank in range(ranks)]
        positions = torch.tensor(by_rank, device=device)
        return positions[self._context.index, :, None] >= positions.flatten()
