"""A reference implementation of attention, and checks that compare any layout with it."""

import torch

from burnish.inference.scheduler import Scheduler
from burnish.inference.sequence import SequenceState
from burnish.inference.stats import EngineStats
from burnish.model.attention import AttentionMaskRule, AttentionSpec
from burnish.model.kv_cache import KVCache, build_metadata
from burnish.model.prefix_tree import build_tree
from burnish.types import Distribution, Request, Sampling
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


def reference_attention(query, key, value, layer):
    """Compute attention over one sequence in float64, with the full score matrix."""
    query = query.double()
    group_size = query.shape[1] // key.shape[1]
    key, value = (x.double().repeat_interleave(group_size, dim=1) for x in (key, value))
    scores = query @ key.mT * layer.scale
    if cap := layer.softcap:
        scores = cap * torch.tanh(scores / cap)
    positions = torch.arange(query.shape[2], device=query.device)
    scores = scores.masked_fill(~layer.rule.sees(positions[:, None], positions), -torch.inf)
    if layer.sinks is None:
        return scores.softmax(-1) @ value
    sinks = layer.sinks.double()[None, :, None, None].expand(1, -1, len(positions), 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1] @ value


class Case:
    """An attention layer with four heads and two KV heads, and a tolerance that suits its dtype."""

    def __init__(
        self, rule, dim=8, value_dim=8, softcap=None, sinks=False, device="cpu", dtype=torch.float32
    ):
        torch.manual_seed(0)
        self.device, self.dtype = torch.device(device), dtype
        self.tolerance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
        self.shapes = [(4, dim), (2, dim), (2, value_dim)]
        sinks = torch.randn(4, device=device, requires_grad=True) if sinks else None
        self.layer = AttentionSpec(RULES[rule], 1.1 / dim**0.5, softcap, sinks)

    def inputs(self, tokens):
        return [torch.randn(1, h, tokens, d).to(self.device, self.dtype) for h, d in self.shapes]

    def check_tree(self, layout_class, system, question, response):
        """Check forward and backward on a three-level tree, a prefix of it and an unrelated row."""
        prompts = [(0,) * system + (q,) * question for q in (1, 2)]
        rows = [prompt + (r,) * (response - r) for prompt in prompts for r in (3, 4)]
        tree = build_tree([*rows, rows[0][:-1], (9, 9)])
        inputs = [x.requires_grad_() for x in self.inputs(len(tree.tokens))]
        packed = layout_class(tree, self.device).attend(*inputs, self.layer)
        ours = torch.cat([packed[:, :, path] for path in tree.paths], 2)
        each = [
            reference_attention(*(x[:, :, path] for x in inputs), self.layer) for path in tree.paths
        ]
        theirs = torch.cat(each, 2)
        assert stock.distance(ours, theirs) < self.tolerance

        leaves = [x for x in (*inputs, self.layer.sinks) if x is not None]
        upstream = torch.randn_like(ours)
        gradients = (torch.autograd.grad((out * upstream).sum(), leaves) for out in (ours, theirs))
        for got, expected in zip(*gradients, strict=True):
            assert stock.distance(got, expected) < self.tolerance

    @torch.no_grad()
    def check_decoding(self, layout_class, padded=None, checked=(1, 2, 6, 9, 17, 23)):
        """Check passes that prefill in chunks and decode, with prefixes shared at any position.

        `layout_class` attends in the passes `checked`. The others only write to the cache, whose
        unused entries are NaN. Passes that only decode are `padded` to that many rows.
        """
        long, fork = (2,) * 70, (2,) * 41 + (3,) * 5
        arrivals = {1: [(long, 23), ((0,) * 5, 4), (long, 17)], 6: [((1,) * 32, 23), (fork, 23)]}
        arrivals[9] = [(long, 23), (long[:32], 23)]
        scheduler, cache, by_prefix = Scheduler(1000, 50, EngineStats()), KVCache(pages=63), {}
        for cached in cache.layer(0, *self.inputs(1)[1:]):
            cached.fill_(torch.nan)

        def inputs_of(tokens, start, stop):
            prefixes = [tuple(tokens[: n + 1]) for n in range(start, stop)]
            by_prefix.update({x: self.inputs(1) for x in prefixes if x not in by_prefix})
            return [by_prefix[prefix] for prefix in prefixes]

        def join(rows):
            return [torch.cat(parts, 2) for parts in zip(*rows, strict=True)]

        for now in range(1, max(checked) + 1):
            for n, (prompt, length) in enumerate(arrivals.get(now, ())):
                request = Request(prompt, Sampling(Distribution(), 1, length), ())
                scheduler.add(SequenceState(10 * now + n, request))
            batch = scheduler.schedule()
            metadata = build_metadata(batch.spans, [(s, t) for t, s in batch.copies.items()])
            rows = [
                x for span in batch.spans for x in inputs_of(span.tokens, span.start, span.stop)
            ]
            if padded and batch.only_decodes:
                metadata = metadata.padded(padded, 16)
                rows += [self.inputs(1)] * (padded - len(rows))
            layout = layout_class(cache, metadata.to(self.device))
            if now not in checked:
                layout.read = lambda query, *_: query
            out, first = layout.attend(*join(rows), self.layer), 0
            for span in batch.spans if now in checked else ():
                whole = reference_attention(*join(inputs_of(span.tokens, 0, span.stop)), self.layer)
                ours, first = out[:, :, first : first + span.size], first + span.size
                assert stock.distance(ours, whole[:, :, span.start :]) < self.tolerance
            for sequence in batch.sampled:
                sequence.tokens.append(sequence.id)
                sequence.logprobs.append(0.0)
            scheduler.finish_pass(batch)
            for sequence in [x for x in batch.sampled if not x.tokens_left]:
                scheduler.remove(sequence)
