import pytest
import torch

from burnish.model import attention
from burnish.model.attention import TreeLayout
from burnish.model.kernels import Scoring
from burnish.model.layout import Layer, Rule
from burnish.model.tree import build_tree
from tests.support import parts, stock

RULES = {
    "causal": Rule(lambda q, k: k <= q, causal=True),
    "wide window": Rule(lambda q, k: (k <= q) & (k > q - 5000), causal=False),
    "window": Rule(lambda q, k: (k <= q) & (k > q - 3), causal=False),
}


def by_the_book(query, key, value, layer):
    """One sequence, in float64, with the whole matrix of scores."""
    query = query.double()
    key, value = (x.double().repeat_interleave(2, dim=1) for x in (key, value))
    scores = query @ key.mT * layer.scoring.scale
    if cap := layer.scoring.softcap:
        scores = cap * torch.tanh(scores / cap)
    places = torch.arange(query.shape[2])
    scores = scores.masked_fill(~layer.rule.sees(places[:, None], places), -torch.inf)
    if layer.sinks is None:
        return scores.softmax(-1) @ value
    sinks = layer.sinks.double()[None, :, None, None].expand(1, -1, len(places), 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ value


@pytest.mark.parametrize("lengths", [(3, 4, 5), (530, 40, 300)], ids=["short", "many flash blocks"])
@pytest.mark.parametrize(
    ("softcap", "value_dim", "sinks"), [(None, 8, False), (None, 8, True), (2.0, 6, True)]
)
@pytest.mark.parametrize("rule", RULES)
def test_forward_and_backward(monkeypatch, rule, softcap, value_dim, sinks, lengths):
    monkeypatch.setattr(attention, "_SCORES_PER_TILE", 2 * lengths[0] ** 2 // 7)
    system, question, response = lengths
    rows = [(0,) * system + (q,) * question + (r,) * (response - r) for q in (1, 2) for r in (3, 4)]
    tree = build_tree([*rows, rows[0][:-1], (9, 9)])
    torch.manual_seed(0)
    shapes = [(4, 8), (2, 8), (2, value_dim)]
    inputs = [torch.randn(1, h, len(tree.tokens), d, requires_grad=True) for h, d in shapes]
    layer = Layer(
        Scoring(0.4, softcap), RULES[rule], torch.randn(4, requires_grad=True) if sinks else None
    )

    packed = TreeLayout(tree, torch.device("cpu")).attend(*inputs, layer)
    ours = torch.cat([packed[:, :, path] for path in tree.paths], 2)
    theirs = torch.cat(
        [by_the_book(*(x[:, :, path] for x in inputs), layer) for path in tree.paths], 2
    )
    assert stock.distance(ours, theirs) < 1e-5

    leaves, upstream = inputs + [layer.sinks] * sinks, torch.randn_like(ours)
    gradients = (torch.autograd.grad((out * upstream).sum(), leaves) for out in (ours, theirs))
    for got, expected in zip(*gradients, strict=True):
        assert stock.distance(got, expected) < 1e-5


@pytest.mark.parametrize("family", ["llama", "mistral", "lfm2"])
def test_packed_sequences_do_not_see_each_other(family):
    learner = parts.make_learner(parts.make_network(family))
    b = parts.make_trajectory((20, 21, 22), (30, 31, 32, 33))
    (alone,) = learner.score([b])
    for prompt, response in [
        ((7, 8), (9, 10, 11)),
        ((8, 7), (12, 13)),
        (b.prompt_ids, (9, 10, 11)),
    ]:
        _, packed = learner.score([parts.make_trajectory(prompt, response), b])
        torch.testing.assert_close(packed.logprob, alone.logprob, rtol=1e-5, atol=0)
