"""Expert parallelism: each rank holds some of the experts, and tokens are dispatched to them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.distributed.collectives import ParallelAxis
from burnish.model import lora, moe
from burnish.model.device import current_compute_dtype

_Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""The forward function of an MoE layer's experts.

It takes the hidden states [n, hidden], the top-k expert ids [n, k] and the routing weights [n, k].
"""


def find_split_dims(module: PreTrainedModel) -> dict[Tensor, int]:
    """Map each weight that expert parallelism splits to the split dimension. LoRA is not split."""
    layers = map(lora.get_base_layer, moe.expert_modules(module))
    return {weight: 0 for experts in layers for weight in experts.parameters(recurse=False)}


def connect(module: PreTrainedModel, axis: ParallelAxis, replicas: ParallelAxis) -> None:
    """Patch the model's MoE layers in place, so that they dispatch tokens along `axis`.

    The ranks of the axis `replicas` all hold the same tokens. To avoid repeated work, each of those
    ranks dispatches only its own chunk of the tokens.
    """
    for experts in moe.expert_modules(module):
        base, run = lora.get_base_layer(experts), experts.forward
        if axis.size > 1:
            run = partial(_dispatch, run, axis, base.num_experts)
            lora.keep_experts(experts, axis.chunk(base.num_experts))
            base.num_experts //= axis.size
        experts.forward = partial(_run_on_chunk, run, replicas)


def _run_on_chunk(
    run: _Experts,
    replicas: ParallelAxis,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """Run the experts on this rank's chunk of the replicated tokens, and gather the outputs."""
    own = run(*(replicas.local_chunk(x, 0) for x in (hidden_states, top_k_index, top_k_weights)))
    return replicas.gather(own, 0)[: len(hidden_states)]


def _dispatch(
    run: _Experts,
    axis: ParallelAxis,
    num_experts: int,
    hidden: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
) -> Tensor:
    """Send each (token, expert) pair to the expert's rank, and combine the results that return."""
    order = expert_ids.flatten().argsort(stable=True)
    sent_per_expert = expert_ids.flatten().bincount(minlength=num_experts)
    # The received counts are ordered by source rank, then by local expert.
    received_per_expert = axis.all_to_all(sent_per_expert)
    counts = torch.stack([sent_per_expert, received_per_expert])
    send_counts, receive_counts = counts.view(2, axis.size, -1).sum(-1).tolist()
    rows = hidden.to(current_compute_dtype(hidden.device))[order // expert_ids.shape[1]]
    rows = axis.all_to_all(rows, send_counts, receive_counts)
    local_ids = torch.arange(num_experts, device=hidden.device) % (num_experts // axis.size)
    local_ids = local_ids.repeat_interleave(received_per_expert)
    # Append a row of zeros, so that a rank with no tokens still joins the backward collectives.
    rows, local_ids = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in (rows, local_ids))
    results = run(rows, local_ids[:, None], rows.new_ones(len(rows), 1))[:-1]
    returned = axis.all_to_all(results, receive_counts, send_counts)
    returned = returned[order.argsort()].unflatten(0, expert_ids.shape)
    return (returned * weights[..., None]).sum(1).to(hidden.dtype)
