"""Expert parallelism: a rank holds some of each layer's experts, and tokens go to them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.distributed.collectives import ParallelAxis
from burnish.model import lora, moe_experts
from burnish.model.device import computing_dtype

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From hidden states [n, hidden], and the chosen experts and their weights [n, k]."""


def cuts(module: PreTrainedModel) -> dict[Tensor, int]:
    """An adapter's small factors stay whole."""
    banks = map(lora.base_of, moe_experts.banks(module))
    return {weight: 0 for bank in banks for weight in bank.parameters(recurse=False)}


def connect(module: PreTrainedModel, axis: ParallelAxis, alike: ParallelAxis) -> None:
    """The ranks of `alike` all have the same tokens, and so each sends only its part."""
    for bank in moe_experts.banks(module):
        base, run = lora.base_of(bank), bank.forward
        if axis.size > 1:
            run = partial(_dispatch, run, axis, base.num_experts)
            lora.keep_experts(bank, axis.chunk(base.num_experts))
            base.num_experts //= axis.size
        bank.forward = partial(_share_out, run, alike)


def _share_out(run: Experts, alike: ParallelAxis, *given: Tensor, **named: Tensor) -> Tensor:
    hidden, chosen, weights = (*given, *named.values())
    own = run(alike.own(hidden, 0), alike.own(chosen, 0), alike.own(weights, 0))
    return alike.gather(own, 0)[: len(hidden)]


def _dispatch(
    run: Experts, axis: ParallelAxis, count: int, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """A row for each choice goes to its expert's rank, and its result comes back."""
    order = chosen.flatten().argsort(stable=True)
    leaving = chosen.flatten().bincount(minlength=count)
    coming = axis.exchange(leaving)  # by rank, then by own expert
    sending, arriving = torch.stack([leaving, coming]).view(2, axis.size, -1).sum(-1).tolist()
    rows = hidden.to(computing_dtype(hidden.device))[order // chosen.shape[1]]
    rows = axis.exchange(rows, sending, arriving)
    own = (torch.arange(count, device=hidden.device) % (count // axis.size)).repeat_interleave(
        coming
    )
    # With a row of zeros: a rank that gets no token must still take part in the backward pass.
    rows, own = (torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in (rows, own))
    results = run(rows, own[:, None], rows.new_ones(len(rows), 1))[:-1]
    back = axis.exchange(results, arriving, sending)[order.argsort()].unflatten(0, chosen.shape)
    return (back * weights[..., None]).sum(1).to(hidden.dtype)
