"""The LM head: log-probs and entropies from hidden states, without storing all the logits.

It applies temperature, top-k and top-p, alike for the sampler, the learner and the reference.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.model import matmul, training_matmul
from burnish.model.device import current_compute_dtype
from burnish.types import Distribution, Scores

# The logit of a filtered token. It is finite so that the token adds 0 to the entropy, not NaN.
FILTERED_LOGIT = -1e20
LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}
"""The maximum number of logits that one matmul computes, by device type."""
_LOGITS_PER_BLOCK = {"cpu": 2**19, "cuda": 2**27}
"""The number of logits per softmax call, chosen so that they fit in a CPU's cache."""
_VOCABULARY_PER_SLICE = {"cpu": 2**11, "cuda": 2**14}
"""The number of the weight's rows that one matmul of the backward pass uses, by device type."""
_NUCLEUS_CANDIDATES = 1024

HeadLookup = Callable[[slice, Tensor, Tensor], Tensor]
"""A replacement for `LogProbHead.multiply` that reads its result from the activation cache. The
arguments are a slice of the scored tokens, their features, and the output buffer."""


class ScoreGradient(NamedTuple):
    """The per-token inputs of the head's backward pass. Each field has the shape [tokens]."""

    targets: Tensor
    logprob: Tensor
    entropy: Tensor
    grad_logprob: Tensor
    grad_entropy: Tensor | None
    """None if the loss does not depend on the entropy."""

    def select(self, rows: slice) -> "ScoreGradient":
        return ScoreGradient._make(None if column is None else column[rows] for column in self)


@dataclass(frozen=True)
class LogProbHead:
    """A model's output layer, which turns features (the last hidden states) into log-probs.

    With z = scale * (features W' + bias), the logits are softcap * tanh(z / softcap), or z if there
    is no softcap. If the model's head has another form, `weight` is None and the features are the
    model's own logits.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    product: Callable[[Tensor], Tensor] | None = None
    """A faster replacement for `multiply`, with a prepacked weight. It is used in decoding."""

    def multiply(self, features: Tensor, out: Tensor | None = None) -> Tensor:
        """Return features @ weight.T + bias in float32, written to `out` if it is given."""
        if self.weight is None:
            return features.to(torch.float32, copy=True) if out is None else out.copy_(features)
        return matmul.linear(features, _weight_for(features, self.weight), self.bias, out).float()

    def scale_and_cap_(self, product: Tensor) -> Tensor:
        """Apply the scale and the softcap in place, which turns `multiply`'s result into logits."""
        if self.scale != 1:
            product *= self.scale
        if self.softcap is not None:
            product.div_(self.softcap).tanh_().mul_(self.softcap)
        return product

    def logits(self, features: Tensor) -> Tensor:
        """Return new float32 logits [n, vocabulary] for features [n, hidden]."""
        return self.scale_and_cap_((self.product or self.multiply)(features).float())

    def score(
        self,
        features: Tensor,
        targets: Tensor,
        distribution: Distribution,
        chunk: int | None = None,
        head_lookup: HeadLookup | None = None,
    ) -> Scores:
        """Return each target token's log-prob and its distribution's entropy, both differentiable.

        Logits are computed for `chunk` rows at a time, and recomputed in the backward pass.
        """
        call = _ScoreCall(self, distribution, self.chunks(features, chunk), head_lookup)
        return Scores(*_Score.apply(features, self.weight, self.bias, targets, call))

    def score_with_lse(
        self, features: Tensor, targets: Tensor, temperature: float, chunk: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """Return the log-probs, the entropies and the logits' log-sum-exp, from a fused kernel.

        This base class has no such kernel, and returns None. All three results are differentiable,
        so tensor parallelism can merge slices of the vocabulary.
        """
        return None

    def score_logits_(self, logits: Tensor, targets: Tensor, distribution: Distribution) -> Scores:
        """Return each target's log-prob and its row's entropy. This may overwrite `logits`."""
        probs, logprobs = normalize_logits_(logits, distribution, targets)
        return Scores(logprobs.gather(1, targets[:, None])[:, 0], -logprobs.mul_(probs).sum(-1))

    def logits_to_gradient_(
        self, logits: Tensor, distribution: Distribution, rows: ScoreGradient
    ) -> None:
        """Overwrite `logits` with the loss's gradient with respect to the output layer's result.

        With respect to the logits after temperature, d logprob = onehot - p, and
        d entropy = -p (log p + entropy).
        """
        slope = self.scale / (distribution.temperature or 1)
        cap_slope = None if self.softcap is None else 1 - (logits / self.softcap).square()
        probs, logprobs = normalize_logits_(logits, distribution, rows.targets)
        logprob_term = slope * rows.grad_logprob[:, None]
        if rows.grad_entropy is None:
            torch.mul(probs, -logprob_term, out=logits)
        else:
            logprobs.add_(rows.entropy[:, None]).mul_(-slope * rows.grad_entropy[:, None])
            torch.mul(probs, logprobs.sub_(logprob_term), out=logits)
        logits.scatter_add_(1, rows.targets[:, None], logprob_term)
        if cap_slope is not None:
            logits *= cap_slope

    def vocabulary(self, features: Tensor) -> int:
        """Return the vocabulary size."""
        return features.shape[1] if self.weight is None else len(self.weight)

    def chunks(self, features: Tensor, size: int | None) -> list[slice]:
        """Split the rows of `features` into slices of `size` rows, or of the device's default."""
        default_size = LOGITS_PER_CHUNK[features.device.type] // self.vocabulary(features)
        return _split_rows(slice(0, len(features)), size or default_size)


def filter_logits_(logits: Tensor, distribution: Distribution, keep: Tensor | None = None) -> None:
    """Apply temperature, top-k and top-p to `logits` [n, vocabulary], in that order and in place.

    `keep` [n] holds one token per row, and the cutoff is lowered to include it if necessary. So a
    sampled token keeps a finite log-prob after the weights have changed.

    Temperature 0 (greedy decoding) leaves the logits unscaled, so its log-probs are those of
    temperature 1.
    """
    if distribution.temperature not in (0, 1):
        logits /= distribution.temperature
    if distribution.top_k is not None or distribution.top_p < 1:
        cutoff = find_cutoff_logit(logits, distribution)
        if keep is not None:
            cutoff = cutoff.minimum(logits.gather(1, keep[:, None]))
        logits.masked_fill_(logits < cutoff, FILTERED_LOGIT)


def normalize_logits_(
    logits: Tensor, distribution: Distribution, keep: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Apply `filter_logits_`, and return the probabilities and log-probs. Overwrites `logits`."""
    filter_logits_(logits, distribution, keep)
    # `log_softmax` is less exact on a CPU: its running sum loses the many small terms.
    probs = logits.sub_(logits.amax(-1, keepdim=True)).exp()
    total = probs.sum(-1, keepdim=True)
    return probs.div_(total), logits.sub_(total.log())


def find_cutoff_logit(logits: Tensor, distribution: Distribution) -> Tensor:
    """Return the smallest logit that top-k and top-p keep in each row, [n, 1]."""
    vocabulary, top_p = logits.shape[-1], distribution.top_p
    if distribution.top_k is not None:
        ranked = logits.topk(min(distribution.top_k, vocabulary)).values
        return ranked[:, -1:] if top_p == 1 else _find_nucleus(ranked, ranked.softmax(-1), top_p)[0]
    # The top-p set nearly always lies within the best `_NUCLEUS_CANDIDATES` tokens, so only the
    # rows where it does not are fully sorted.
    probs = logits.softmax(-1)
    ranked, tokens = logits.topk(min(_NUCLEUS_CANDIDATES, vocabulary))
    cutoff, found = _find_nucleus(ranked, probs.gather(1, tokens), top_p)
    if vocabulary > _NUCLEUS_CANDIDATES and len(rows := (~found).nonzero()[:, 0]):
        ranked = logits[rows].sort(descending=True).values
        cutoff[rows] = _find_nucleus(ranked, ranked.softmax(-1), top_p)[0]
    return cutoff


def _find_nucleus(ranked: Tensor, probs: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Return each row's top-p cutoff logit [n, 1], and whether its `probs` add up to `top_p`.

    `ranked` holds logits in descending order, and `probs` their probabilities. In a row that does
    not reach `top_p`, the cutoff is the last logit.
    """
    short = probs.cumsum(-1) < top_p
    return ranked.gather(1, short[:, :-1].sum(-1, keepdim=True)), ~short[:, -1]


def _weight_for(x: Tensor, weight: Tensor) -> Tensor:
    """Return `weight` in the dtype of `x`, or unchanged if autocast will cast it.

    The start-up checks run without autocast, so they need a frozen bfloat16 weight to be upcast.
    """
    return weight if torch.is_autocast_enabled(x.device.type) else weight.to(x.dtype)


def _split_rows(rows: slice, size: int) -> list[slice]:
    size = max(1, size)
    return [slice(n, min(n + size, rows.stop)) for n in range(rows.start, rows.stop, size)]


def _output_layer_backward(
    grad: Tensor, features: Tensor, weight: Tensor | None, grad_weight: Tensor | None
) -> Tensor:
    """Return the features' gradient, given the output layer's `grad`. Also add to `grad_weight`.

    It works on one slice of the vocabulary at a time, so that no temporary tensor is as large as
    the weight.
    """
    if weight is None:
        return grad
    dtype = current_compute_dtype(grad.device)
    grad_features, features = grad.new_zeros(features.shape), features.to(dtype)
    slice_size = _VOCABULARY_PER_SLICE[grad.device.type]
    for vocabulary_slice in _split_rows(slice(0, len(weight)), slice_size):
        part = grad[:, vocabulary_slice].to(dtype)
        grad_features += training_matmul.multiply(part, weight[vocabulary_slice])
        if grad_weight is not None:
            grad_weight[vocabulary_slice] += training_matmul.multiply(part.T, features)
    return grad_features


class _ScoreCall(NamedTuple):
    """The arguments of one `score` call that its forward and backward passes both need."""

    head: LogProbHead
    distribution: Distribution
    chunks: list[slice]
    head_lookup: HeadLookup | None

    def chunk_products(self, features: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield each chunk's slice of tokens, with the output layer's raw result for them.

        The chunks share one buffer, because glibc's malloc seldom reuses a freed block of this
        size.
        """
        shape = (self.chunks[0].stop, self.head.vocabulary(features))
        buffer = features.new_empty(shape, dtype=torch.float32)
        for rows in self.chunks:
            args = (features[rows], buffer[: rows.stop - rows.start])
            yield (
                rows,
                self.head_lookup(rows, *args) if self.head_lookup else self.head.multiply(*args),
            )

    def blocks(self, chunk: slice, product: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Split a chunk into slices that fit in the CPU cache, and yield each with its logits.

        The logits overwrite `product`.
        """
        size = max(1, _LOGITS_PER_BLOCK[product.device.type] // product.shape[1])
        logits = map(self.head.scale_and_cap_, product.split(size))
        return zip(_split_rows(chunk, size), logits, strict=True)


class _Score(torch.autograd.Function):
    """Computes log-probs and entropies in chunks, and recomputes the logits in backward."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        targets: Tensor,
        call: _ScoreCall,
    ) -> tuple[Tensor, Tensor]:
        logprob, entropy = (targets.new_empty(len(targets), dtype=torch.float32) for _ in range(2))
        for chunk, product in call.chunk_products(features):
            for rows, logits in call.blocks(chunk, product):
                scores = call.head.score_logits_(logits, targets[rows], call.distribution)
                logprob[rows], entropy[rows] = scores
        device = features.device.type
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.call = call
        ctx.save_for_backward(features, targets, logprob, entropy)
        ctx.set_materialize_grads(False)
        return logprob, entropy

    @staticmethod
    def backward(
        ctx: Any, grad_logprob: Tensor | None, grad_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        features, targets, logprob, entropy = ctx.saved_tensors
        call, head = ctx.call, ctx.call.head
        if grad_logprob is None:
            grad_logprob = torch.zeros_like(entropy)
        by_row = ScoreGradient(targets, logprob, entropy, grad_logprob, grad_entropy)
        grad_features = torch.empty_like(features)
        grad_weight = torch.zeros_like(head.weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(head.bias) if ctx.needs_input_grad[2] else None
        with torch.autocast(*ctx.autocast):
            for chunk, grad in call.chunk_products(features):
                for rows, logits in call.blocks(chunk, grad):
                    head.logits_to_gradient_(logits, call.distribution, by_row.select(rows))
                grad_features[chunk] = _output_layer_backward(
                    grad, features[chunk], head.weight, grad_weight
                )
                if grad_bias is not None:
                    grad_bias += grad.sum(0)
        return grad_features, grad_weight, grad_bias, None, None
