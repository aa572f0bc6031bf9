"""Megatron's process groups, and a rank's `GPTModel`s: one for each of its virtual stages."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from burnish.backends.megatron.layers import PackedAttention, RMSNorm
from burnish.backends.megatron.settings import virtual_stages
from burnish.config.schema import Config
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.parallel_dims import ParallelDims


def join(config: Config, grid: ParallelDims) -> ParallelDims:
    """Megatron orders ranks as the grid does, but for the experts, which take its own axes."""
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
    return replace(
        grid,
        expert=_axis(parallel_state.get_expert_model_parallel_group()),
        expert_shards=_axis(parallel_state.get_expert_data_parallel_group()),
    )


def own_layers(config: TransformerConfig) -> list[int]:
    spans = (
        (get_transformer_layer_offset(config, turn), get_num_layers_to_build(config, turn))
        for turn in _turns(config)
    )
    return [start + n for start, count in spans for n in range(count)]


def build(
    config: TransformerConfig, module: Any, grid: ParallelDims, valued: bool
) -> Iterator[GPTModel]:
    """With random weights. If `valued`, a `score` like the module's stands for the output layer."""
    embedding, turns = module.get_input_embeddings().weight, _turns(config)
    for turn in turns:
        chunk = GPTModel(
            config,
            _spec(config, turn),
            -(-len(embedding) // grid.tensor.size) * grid.tensor.size,
            module.config.max_position_embeddings,
            pre_process=grid.stages.index == 0 and turn == turns[0],
            post_process=grid.stages.index == grid.stages.size - 1 and turn == turns[-1],
            share_embeddings_and_output_weights=not valued and module.lm_head.weight is embedding,
            position_embedding_type="rope",
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            vp_stage=turn,
        )
        # Whatever its scaling, RoPE is these frequencies, and a factor that is in `softmax_scale`.
        chunk.rotary_pos_emb.inv_freq = module.model.rotary_emb.inv_freq.to(grid.device)
        if valued and chunk.post_process:
            chunk.output_layer = torch.nn.Identity()
            bias = module.score.bias is not None
            chunk.score = torch.nn.Linear(config.hidden_size, 1, bias, dtype=config.params_dtype)
        yield chunk.to(grid.device)


def _turns(config: TransformerConfig) -> list[int | None]:
    return [*range(config.virtual_pipeline_model_parallel_size or 0)] or [None]


def _spec(config: TransformerConfig, turn: int | None) -> Any:
    engine = config.transformer_impl != "local"
    block = get_gpt_decoder_block_spec(config, engine, config.normalization, vp_stage=turn)
    if not engine:
        block.layer_norm = RMSNorm
        for layer in (spec.submodules for spec in block.layer_specs):
            attention = layer.self_attention.submodules
            layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
            attention.core_attention = PackedAttention
            attention.q_layernorm = RMSNorm if config.qk_layernorm else IdentityOp
            attention.k_layernorm = attention.q_layernorm
    return block


def _axis(group: dist.ProcessGroup) -> ParallelAxis:
    return ParallelAxis(group, group.size(), group.rank())
