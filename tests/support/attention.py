"""Attention by its definition, and checks that hold any layout to it."""

import torch

from burnish.model.attention import AttentionMaskRule, AttentionSpec, ScoreTransform
from burnish.model.kv_cache import CacheCapacity, DecodeMetadata, KVCache, SequencePosition
from burnish.model.paged_attention import PrefillLayout
from burnish.model.prefix_tree import build_tree
from burnish.model.tree_attention import TreeLayout
from tests.support import stock

RULES = {
    "causal": AttentionMaskRule(lambda q, k: k <= q, causal=True),
    "wide window": AttentionMaskRule(lambda q, k: (k <= q) & (k > q - 5000), causal=False),
    "window": AttentionMaskRule(lambda q, k: (k <= q) & (k > q - 3), causal=False),
    "chunks": AttentionMaskRule(lambda q, k: (k <= q) & (k // 37 == q // 37), causal=False),
}
VARIANTS = {
    "usual": {},
    "wide, sinks": {"dim": 72, "value_dim": 72, "sinks": True},
    "cap, sinks, narrow values": {"softcap": 2.0, "value_dim": 6, "sinks": True},
    "narrow values": {"dim": 12, "value_dim": 6},
}


def by_the_book(query, key, value, layer):
    """One sequence, in float64, with the whole matrix of scores."""
    query = query.double()
    sharers = query.shape[1] // key.shape[1]
    key, value = (x.double().repeat_interleave(sharers, dim=1) for x in (key, value))
    scores = query @ key.mT * layer.scoring.scale
    if cap := layer.scoring.softcap:
        scores = cap * torch.tanh(scores / cap)
    places = torch.arange(query.shape[2], device=query.device)
    scores = scores.masked_fill(~layer.rule.sees(places[:, None], places), -torch.inf)
    if layer.sinks is None:
        return scores.softmax(-1) @ value
    sinks = layer.sinks.double()[None, :, None, None].expand(1, -1, len(places), 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ value


class Case:
    """Random inputs of four heads on two KV heads. The tolerance follows from the dtype."""

    def __init__(
        self, rule, dim=8, value_dim=8, softcap=None, sinks=False, device="cpu", dtype=torch.float32
    ):
        torch.manual_seed(0)
        self.device, self.dtype = torch.device(device), dtype
        self.tolerance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        self.shapes = [(4, dim), (2, dim), (2, value_dim)]
        sinks = torch.randn(4, device=device, requires_grad=True) if sinks else None
        self.layer = AttentionSpec(ScoreTransform(1.1 / dim**0.5, softcap), RULES[rule], sinks)

    def inputs(self, tokens):
        return [torch.randn(1, h, tokens, d).to(self.device, self.dtype) for h, d in self.shapes]

    def check_tree(self, kind, system, question, response):
        """Forward and backward, on a tree of three levels, a prefix of it, and a stranger."""
        prompts = [(0,) * system + (q,) * question for q in (1, 2)]
        rows = [prompt + (r,) * (response - r) for prompt in prompts for r in (3, 4)]
        tree = build_tree([*rows, rows[0][:-1], (9, 9)])
        inputs = [x.requires_grad_() for x in self.inputs(len(tree.tokens))]
        packed = kind(tree, self.device).attend(*inputs, self.layer)
        ours = torch.cat([packed[:, :, path] for path in tree.paths], 2)
        each = [by_the_book(*(x[:, :, path] for x in inputs), self.layer) for path in tree.paths]
        theirs = torch.cat(each, 2)
        assert stock.distance(ours, theirs) < self.tolerance

        leaves = [x for x in (*inputs, self.layer.sinks) if x is not None]
        upstream = torch.randn_like(ours)
        gradients = (torch.autograd.grad((out * upstream).sum(), leaves) for out in (ours, theirs))
        for got, expected in zip(*gradients, strict=True):
            assert stock.distance(got, expected) < self.tolerance

    @torch.no_grad()
    def check_decoding(self, kind, padded=None, checked=(1, 17, 23)):
        """Rows that start and end at different times, in a cache whose unused places are NaN.

        `kind` runs on the passes `checked`. The others only leave their keys and values.
        """
        lengths = {2: 70, 0: 5, 1: 32}
        spans = {(2, 0): (1, 23), (0, 0): (1, 4), (2, 1): (1, 17), (1, 3): (6, 23), (2, 4): (9, 23)}
        cache = KVCache(CacheCapacity(3, 5, 70, 23, 3))
        cache.add_layer(*self.inputs(1)[1:])
        for store in cache.layers[0]:
            store.fill_(torch.nan)
        tree = build_tree([(slot,) * length for slot, length in lengths.items()])
        given = self.inputs(len(tree.tokens))
        prefill = PrefillLayout(cache, tree, list(lengths), TreeLayout(tree, self.device))
        prefill.attend(*given, self.layer)
        paths = dict(zip(lengths, tree.paths, strict=True))
        seen = {row: [x[:, :, paths[row[0]]] for x in given] for row in spans}

        for now in range(1, max(checked) + 1):
            cursors = [
                SequencePosition(*row, now - a + 1)
                for row, (a, b) in spans.items()
                if a <= now <= b
            ]
            seats = DecodeMetadata(*(x.to(self.device) for x in cache.seat(cursors, 1, padded)))
            layout, new = kind(cache, seats), self.inputs(len(seats.lengths))
            if now not in checked:
                layout.read = lambda query, *_: query
            out = layout.attend(*new, self.layer)
            for n, row in enumerate(cursor[:2] for cursor in cursors):
                pairs = zip(seen[row], new, strict=True)
                seen[row] = [torch.cat([old, x[:, :, n : n + 1]], 2) for old, x in pairs]
                if now in checked:
                    expected = by_the_book(*seen[row], self.layer)[:, :, -1]
                    assert stock.distance(out[:, :, n], expected) < self.tolerance
