"""Tensor parallelism that follows the model's `tp_plan`, with optional sequence parallelism.

A column-wise layer computes some of the output features, and the row-wise layer after it consumes
just those. So each attention or MLP block needs one all-reduce. The `transformers` modules stay in
place with smaller weights, and hooks add the communication. The embedding and the output head are
split by vocabulary.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from burnish.distributed.collectives import ParallelAxis
from burnish.model import lora, moe
from burnish.model.head import FILTERED_LOGIT, HeadLookup, LogProbHead, find_cutoff_logit
from burnish.model.value_head import ValueHead
from burnish.types import Distribution, Scores

_SPLIT_DIMS = {"colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}
_REPLICATED_STYLES = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
"""The `tp_plan` styles of layers that stay replicated on every rank.

They need no hooks, because the gradients of all replicated weights are summed anyway.
"""


def find_split_error(module: PreTrainedModel, ranks: int) -> str | None:
    """Return why the model's layers cannot be split over `ranks` ranks, or None if they can."""
    if ranks == 1:
        return None
    planned, config = _planned_layers(module), module.config.get_text_config()
    if not planned:
        return f"{type(module).__name__} has no `tp_plan`"
    for name, layer, style in planned:
        if style not in _SPLIT_DIMS or type(layer) is not nn.Linear:
            return f"its `tp_plan` has `{style}` for `{name}`, which Burnish cannot apply"
    if any(style == "colwise" for *_, style in planned):
        for key in ("num_key_value_heads", "num_attention_heads"):
            if (count := getattr(config, key, None)) and count % ranks:
                return f"it must divide the model's `{key}`, which is {count}"
    for name, layer, style in planned:
        if (width := layer.weight.shape[_SPLIT_DIMS[style]]) % ranks:
            return f"it must divide the {width} features of `{name}`"
    return None


def find_split_dims(module: PreTrainedModel) -> dict[Tensor, int]:
    """Map each weight that tensor parallelism splits, including LoRA's, to the split dimension."""
    embeddings = (module.get_input_embeddings(), module.get_output_embeddings())
    found = {weight: 0 for layer in embeddings for weight in layer.parameters()}
    for _, layer, style in _planned_layers(module):
        dim, base = _SPLIT_DIMS[style], lora.get_base_layer(layer)
        weights = [base.weight, *lora.factors(layer, "BA"[dim])]
        weights += [base.bias] if dim == 0 and base.bias is not None else []
        found |= dict.fromkeys(weights, dim)
    return found


def connect(
    module: PreTrainedModel, head: LogProbHead, axis: ParallelAxis, sequence: bool = False
) -> LogProbHead:
    """Add tensor-parallel collectives to the model, and return the output head that fits it.

    This does not split the weights. With `sequence` parallelism, a rank holds only its chunk of the
    tokens outside the attention and MLP blocks.
    """
    blocks: set[nn.Module] = set()
    for name, layer, style in _planned_layers(module):
        if style == "colwise_gather_output":
            layer.register_forward_hook(lambda _, __, out: axis.gather(out, -1))
        if style == "rowwise_split_input":
            layer.register_forward_pre_hook(lambda _, args: axis.local_chunk(args[0], -1))
        if _SPLIT_DIMS[style] == 1:
            layer.register_forward_hook(partial(_all_reduce_output, axis, sequence))
            blocks.add(module.base_model.get_submodule(name.rpartition(".")[0]))
    for block in blocks if sequence else ():
        block.register_forward_pre_hook(partial(_gather_tokens, axis), with_kwargs=True)

    embedding: Any = module.get_input_embeddings()
    own, pad = axis.chunk(embedding.num_embeddings), embedding.padding_idx
    embedding.padding_idx = pad - own.start if pad in range(own.start, own.stop) else None
    embedding.forward = partial(_embed, embedding.forward, own, axis)
    if isinstance(head, ValueHead):
        return head
    vocabulary = module.get_output_embeddings().out_features
    return VocabParallelHead(**vars(head), axis=axis, total=vocabulary, local_class=type(head))


def _all_reduce_output(
    axis: ParallelAxis, sequence: bool, layer: nn.Module, _: object, out: Tensor
) -> Tensor:
    """Sum the ranks' partial outputs of a row-wise layer."""
    total = axis.reduce_scatter(out, -2) if sequence else axis.sum(out)
    # Every rank has added the bias, so remove all but one copy.
    bias = lora.get_base_layer(layer).bias
    return total if bias is None else total - (axis.size - 1) * bias.to(total.dtype)


def _gather_tokens(
    axis: ParallelAxis, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args:
        return (axis.gather(args[0], -2), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": axis.gather(kwargs["hidden_states"], -2)}


def _planned_layers(module: PreTrainedModel) -> list[tuple[str, Any, str]]:
    """List the name, module and style (such as "colwise") of each non-expert layer in `tp_plan`."""
    plan, body = module.config.get_text_config().base_model_tp_plan or {}, module.base_model
    routed = {
        x for layer in moe.expert_modules(module) for x in (*layer.modules(), *layer.parameters())
    }
    return [
        (name, part, style)
        for name, part in (*body.named_modules(), *body.named_parameters())
        if (style := plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)))
        and style not in _REPLICATED_STYLES
        and part not in routed
    ]


def _embed(
    lookup: Callable[[Tensor], Tensor], own: slice, axis: ParallelAxis, tokens: Tensor
) -> Tensor:
    local_ids, is_local = _to_local_ids(tokens, own)
    return axis.sum(lookup(local_ids) * is_local[..., None])


def _to_local_ids(tokens: Tensor, own: slice) -> tuple[Tensor, Tensor]:
    """Return the tokens' indices in this rank's vocabulary slice, and a mask of those in it."""
    is_local = (own.start <= tokens) & (tokens < own.stop)
    return (tokens - own.start) * is_local, is_local


@dataclass(frozen=True)
class VocabParallelHead(LogProbHead):
    """An output head that holds one slice of the vocabulary.

    To score a token, each rank sends only four softmax statistics (see `_partial_sums`). The ranks
    exchange logits only for top-k and top-p.
    """

    axis: ParallelAxis = field(default_factory=ParallelAxis)
    total: int = 0
    """The size of the full vocabulary."""
    local_class: type[LogProbHead] = LogProbHead
    """The class of the unsplit head, whose kernels run on this rank's slice."""

    @property
    def _local(self) -> LogProbHead:
        return self.local_class(self.weight, self.bias, self.scale, self.softcap)

    def multiply(self, features: Tensor, out: Tensor | None = None) -> Tensor:
        return self._local.multiply(features, out)

    def logits(self, features: Tensor) -> Tensor:
        """Gather the logits over the full vocabulary, [tokens, vocabulary]."""
        return self.axis.gather_chunks(super().logits(features), -1, self.total).contiguous()

    def score(
        self,
        features: Tensor,
        targets: Tensor,
        distribution: Distribution,
        chunk: int | None = None,
        head_lookup: HeadLookup | None = None,
    ) -> Scores:
        """Compute each target's log-prob and the entropy from the ranks' partial softmax sums.

        With z = logits - max(logits), S0 = sum(exp z) and S1 = sum(z exp z), the log-prob is
        z_target - log S0, and the entropy is log S0 - S1 / S0.
        """
        sums = self._fused_sums(features, targets, distribution, chunk)
        if sums is None:
            sums = self._plain_sums(features, targets, distribution, chunk)
        maxima, s0, s1, target_logits = self.axis.gather(sums[:, None], 1)
        maximum = maxima.detach().amax(0)
        gaps = maxima.detach() - maximum
        total, moment = ((x * gaps.exp()).sum(0) for x in (s0, s1 + gaps * s0))
        return Scores(target_logits.sum(0) - maximum - total.log(), total.log() - moment / total)

    def vocabulary(self, features: Tensor) -> int:
        """Return the padded vocabulary size per rank.

        It is the same on all ranks, so they all divide their tokens into the same chunks.
        """
        return -(-self.total // self.axis.size)

    def _fused_sums(
        self, features: Tensor, targets: Tensor, distribution: Distribution, chunk: int | None
    ) -> Tensor | None:
        """Compute the statistics of `_partial_sums` with the head's fused kernel.

        Returns None if no kernel applies. The logits are shifted by their log-sum-exp instead of
        their maximum, which gives the same scores.
        """
        if distribution.top_k is not None or distribution.top_p < 1:
            return None
        local_ids, is_local = _to_local_ids(targets, self.axis.chunk(self.total))
        found = self._local.score_with_lse(
            features, local_ids, distribution.temperature or 1, chunk
        )
        if found is None:
            return None
        logprob, entropy, lse = found
        zero = lse - lse.detach()  # The value is 0, but it carries the gradient of `lse`.
        s0 = zero.exp()
        return torch.stack([lse.detach(), s0, s0 * (zero - entropy), (logprob + lse) * is_local])

    def _plain_sums(
        self, features: Tensor, targets: Tensor, distribution: Distribution, chunk: int | None
    ) -> Tensor:
        """Compute `_partial_sums` in chunks of tokens, with activation checkpointing."""
        parts = []
        for rows in self.chunks(features, chunk):
            args = (features[rows], targets[rows], distribution.temperature or 1)
            cutoff = self._logit_cutoff(*args, distribution)
            parts.append(checkpoint(self._partial_sums, *args, cutoff, use_reentrant=False))
        return torch.cat(parts, 1)

    def _local_logits(
        self, features: Tensor, targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Return this rank's logits, and each target's logit (0 if another rank holds it)."""
        assert self.weight is not None
        logits = nn.functional.linear(features, self.weight, self.bias).float() * self.scale
        if self.softcap is not None:
            logits = (logits / self.softcap).tanh() * self.softcap
        logits = logits / temperature
        local_ids, is_local = _to_local_ids(targets, self.axis.chunk(self.total))
        return logits, logits.gather(1, local_ids[:, None])[:, 0] * is_local

    def _partial_sums(
        self, features: Tensor, targets: Tensor, temperature: float, cutoff: Tensor | None
    ) -> Tensor:
        """Return softmax statistics for this rank's vocabulary slice, as [4, tokens].

        With z = logits - max(logits): max(logits), sum(exp z), sum(z exp z) and the target's logit.
        """
        logits, target_logits = self._local_logits(features, targets, temperature)
        if cutoff is not None:
            logits = logits.masked_fill(logits < cutoff, FILTERED_LOGIT)
        maximum = logits.detach().amax(-1)
        shifted = logits - maximum[:, None]
        weights = shifted.exp()
        return torch.stack([maximum, weights.sum(-1), (weights * shifted).sum(-1), target_logits])

    @torch.no_grad()
    def _logit_cutoff(
        self, features: Tensor, targets: Tensor, temperature: float, distribution: Distribution
    ) -> Tensor | None:
        """Return the lowest logit that top-k and top-p keep for each token. None if both are off.

        If the target's logit is lower, it becomes the cutoff, so the target is never filtered out.
        Top-p without top-k has to gather all the logits.
        """
        if distribution.top_k is None and distribution.top_p == 1:
            return None
        logits, target_logits = self._local_logits(features, targets, temperature)
        top_k = min(distribution.top_k or self.total, self.vocabulary(features))
        best = logits.topk(top_k).values if top_k < logits.shape[1] else logits
        best = nn.functional.pad(best, (0, top_k - best.shape[1]), value=FILTERED_LOGIT)
        cutoff = find_cutoff_logit(self.axis.gather(best, -1), distribution)
        return cutoff.minimum(self.axis.sum(target_logits)[:, None])
