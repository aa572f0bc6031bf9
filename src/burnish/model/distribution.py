"""Temperature, top-k and top-p, defined once for the sampler, the learner and the reference."""

from typing import NamedTuple

from torch import Tensor

from burnish.types import Distribution

# The logit of a filtered token. It is finite so that the token adds 0 to the entropy, not NaN.
FILTERED_LOGIT = -1e20


class Policy(NamedTuple):
    """Next-token probabilities and log-probs, both [n, vocabulary] in float32."""

    probs: Tensor
    logprobs: Tensor


def make_policy_(logits: Tensor, distribution: Distribution, keep: Tensor | None = None) -> Policy:
    """Apply temperature, top-k and top-p in that order, and normalize. Overwrites `logits`.

    `keep` [n] holds one token per row, and the cutoff is lowered to include it if necessary. So a
    sampled token keeps a finite log-prob after the weights have changed.

    Greedy decoding (temperature 0) has no density, so it gets the log-probs of temperature 1.
    """
    if distribution.temperature not in (0, 1):
        logits /= distribution.temperature
    if distribution.top_k is not None or distribution.top_p < 1:
        cutoff = find_cutoff_logit(logits, distribution)
        if keep is not None:
            cutoff = cutoff.minimum(logits.gather(1, keep[:, None]))
        logits.masked_fill_(logits < cutoff, FILTERED_LOGIT)
    # `log_softmax` is less exact on a CPU: its running sum loses the many small terms.
    probs = logits.sub_(logits.amax(-1, keepdim=True)).exp()
    total = probs.sum(-1, keepdim=True)
    return Policy(probs.div_(total), logits.sub_(total.log()))


def find_cutoff_logit(logits: Tensor, distribution: Distribution) -> Tensor:
    """Return the smallest logit that top-k and top-p keep in each row, [n, 1]."""
    vocabulary = logits.shape[-1]
    ranked = logits.topk(min(distribution.top_k or vocabulary, vocabulary)).values
    if distribution.top_p == 1:
        return ranked[:, -1:]
    cumulative = ranked.softmax(-1).cumsum(-1)[:, :-1]
    return ranked.gather(1, (cumulative < distribution.top_p).sum(-1, keepdim=True))
