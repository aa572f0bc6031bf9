"""The embedding and the head, with each tensor-parallel rank holding some of the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from burnish.distributed.collectives import ParallelAxis, padded
from burnish.model.distribution import CUT, lowest_kept
from burnish.model.head import LogProbHead, Recall
from burnish.model.value_head import ValueHead
from burnish.types import Distribution, Scores


def cuts(module: PreTrainedModel) -> dict[Tensor, int]:
    ends = (module.get_input_embeddings(), module.get_output_embeddings())
    return {weight: 0 for end in ends for weight in end.parameters()}


def connect(module: PreTrainedModel, head: LogProbHead, axis: ParallelAxis) -> LogProbHead:
    """Gives the head to use from now on."""
    embedding: Any = module.get_input_embeddings()
    own, pad = axis.chunk(embedding.num_embeddings), embedding.padding_idx
    embedding.padding_idx = pad - own.start if pad in range(own.start, own.stop) else None
    embedding.forward = partial(_embed, embedding.forward, own, axis)
    if isinstance(head, ValueHead):
        return head
    return VocabParallelHead(
        **vars(head), axis=axis, total=module.get_output_embeddings().out_features
    )


def _embed(
    look_up: Callable[[Tensor], Tensor], own: slice, axis: ParallelAxis, tokens: Tensor
) -> Tensor:
    places, mine = _within(tokens, own)
    return axis.sum(look_up(places) * mine[..., None])


def _within(tokens: Tensor, own: slice) -> tuple[Tensor, Tensor]:
    """Their places among this rank's rows, and which of them are there."""
    mine = (own.start <= tokens) & (tokens < own.stop)
    return (tokens - own.start) * mine, mine


@dataclass(frozen=True)
class VocabParallelHead(LogProbHead):
    """For a score, ranks exchange four numbers a token. Only top-k and top-p need logits too."""

    axis: ParallelAxis = field(default_factory=ParallelAxis)
    total: int = 0
    """The whole vocabulary's size."""

    def logits(self, features: Tensor) -> Tensor:
        own = padded(super().logits(features), -1, -(-self.total // self.axis.size))
        return self.axis.gather(own, -1)[:, : self.total].contiguous()

    def score(
        self,
        features: Tensor,
        targets: Tensor,
        distribution: Distribution,
        chunk: int | None = None,
        recall: Recall | None = None,
    ) -> Scores:
        """With z = logits - their maximum: log-prob = z_target - log S0, and entropy = log S0 -
        S1 / S0, where S0 = sum exp z and S1 = sum z exp z."""
        parts = []
        for rows in self.chunks(features, chunk):
            given = (features[rows], targets[rows], distribution.temperature or 1)
            floor = self._floor(*given, distribution)
            parts.append(checkpoint(self._sums, *given, floor, use_reentrant=False))
        tops, s0, s1, picked = self.axis.gather(torch.cat(parts, 1)[:, None], 1)
        top = tops.detach().amax(0)
        gaps = tops.detach() - top
        total, moment = ((x * gaps.exp()).sum(0) for x in (s0, s1 + gaps * s0))
        return Scores(picked.sum(0) - top - total.log(), total.log() - moment / total)

    def vocabulary(self, features: Tensor) -> int:
        """The same on all ranks, so that they cut the same chunks."""
        return -(-self.total // self.axis.size)

    def _own(self, features: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """This rank's logits, and each target's if it is among them, or else 0."""
        assert self.weight is not None
        logits = nn.functional.linear(features, self.weight, self.bias).float() * self.scale
        if self.softcap is not None:
            logits = (logits / self.softcap).tanh() * self.softcap
        logits = logits / temperature
        places, mine = _within(targets, self.axis.chunk(self.total))
        return logits, logits.gather(1, places[:, None])[:, 0] * mine

    def _sums(
        self, features: Tensor, targets: Tensor, temperature: float, floor: Tensor | None
    ) -> Tensor:
        logits, picked = self._own(features, targets, temperature)
        if floor is not None:
            logits = logits.masked_fill(logits < floor, CUT)
        top = logits.detach().amax(-1)
        shifted = logits - top[:, None]
        weights = shifted.exp()
        return torch.stack([top, weights.sum(-1), (weights * shifted).sum(-1), picked])

    @torch.no_grad()
    def _floor(
        self, features: Tensor, targets: Tensor, temperature: float, distribution: Distribution
    ) -> Tensor | None:
        """The lowest logit that top-k and top-p keep. Top-p alone needs every rank's logits."""
        if distribution.top_k is None and distribution.top_p == 1:
            return None
        logits, picked = self._own(features, targets, temperature)
        most = min(distribution.top_k or self.total, self.vocabulary(features))
        best = logits.topk(min(most, logits.shape[1])).values
        best = nn.functional.pad(best, (0, most - best.shape[1]), value=CUT)
        floor = lowest_kept(self.axis.gather(best, -1), distribution)
        return floor.minimum(self.axis.sum(picked)[:, None])
