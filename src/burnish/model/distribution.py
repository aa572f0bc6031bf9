"""From logits to the policy: the one definition that sampler, learner and reference share."""

from typing import NamedTuple

from torch import Tensor

from burnish.types import Distribution

# Not -inf: a token that is cut must add 0 * log 0 = 0 to the entropy, and no NaN.
CUT = -1e20


class Policy(NamedTuple):
    """Both [n, vocabulary], float32."""

    probs: Tensor
    logprobs: Tensor


def make_policy_(logits: Tensor, distribution: Distribution, keep: Tensor | None = None) -> Policy:
    """The policy after temperature, top-k and top-p, in that order, renormalised.

    A row's cut is never above its token in `keep`: a token that was sampled keeps a finite
    log-prob after the weights have moved. Overwrites `logits`.

    Temperature 0 has no density, so its log-probs are those at temperature 1.
    """
    if distribution.temperature not in (0, 1):
        logits /= distribution.temperature
    if distribution.top_k is not None or distribution.top_p < 1:
        cut = lowest_kept(logits, distribution)
        if keep is not None:
            cut = cut.minimum(logits.gather(1, keep[:, None]))
        logits.masked_fill_(logits < cut, CUT)
    # Not `log_softmax`: on a CPU its running sum drops a vocabulary's many small terms.
    probs = logits.sub_(logits.amax(-1, keepdim=True)).exp()
    total = probs.sum(-1, keepdim=True)
    return Policy(probs.div_(total), logits.sub_(total.log()))


def lowest_kept(logits: Tensor, distribution: Distribution) -> Tensor:
    vocabulary = logits.shape[-1]
    ranked = logits.topk(min(distribution.top_k or vocabulary, vocabulary)).values
    if distribution.top_p == 1:
        return ranked[:, -1:]
    reached = ranked.softmax(-1).cumsum(-1)[:, :-1]
    return ranked.gather(1, (reached < distribution.top_p).sum(-1, keepdim=True))
