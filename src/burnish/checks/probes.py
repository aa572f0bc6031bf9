"""The probes of the kernel check: short training and decoding passes through the real model."""

import torch
from torch import Tensor

from burnish.model import hf_internals
from burnish.model.attention import AttentionMaskRule, AttentionSpec
from burnish.model.decoder import open_decoder
from burnish.model.kv_cache import PAGE, CacheCapacity, SequencePosition
from burnish.model.network import Network
from burnish.model.positions import context_length
from burnish.model.prefix_tree import build_tree
from burnish.model.tree_attention import TreeLayout
from burnish.types import Distribution, TokenIds

_STEPS = 3
_POSITIONS_CHECKED = 64


def training(network: Network) -> list[Tensor]:
    """Run a forward and backward pass. Returns log-probs, entropies and sketches of gradients.

    The input is long enough to span several tiles of a GPU kernel. The gradients are those of the
    head and the first layer.
    """
    prompt, first, second, other = _make_tokens(network, 45, 20, 19, 47)
    tree = build_tree(
        [prompt + first, prompt + second, prompt[:3] + other], network.packs_sequences
    )
    head, first_layer = network.head, hf_internals.decoder_layers(network.module)[:1]
    in_layer: list[Tensor] = [p for layer in first_layer for p in layer.parameters()]
    # The groups are compared separately, so that large tensors cannot hide an error in small ones,
    # such as the attention sinks.
    groups: list[list[Tensor]] = [
        [p for p in (head.weight, head.bias) if p is not None],
        [p for p in in_layer if p.dim() > 1],
        [p for p in in_layer if p.dim() == 1],
    ]
    groups = [[p for p in group if p.requires_grad] for group in groups]
    with torch.enable_grad():
        with network.autocast_context():
            targets = network.ids(tree.tokens[::-1])
            scores = head.score(network.features(tree), targets, Distribution(0.9))
        total = scores.logprob.sum() + scores.entropy.sum()
        parameters = [p for group in groups for p in group]
        found = torch.autograd.grad(total, parameters, materialize_grads=True) if parameters else []
        grads = dict(zip(parameters, found, strict=True))
    sketches = [torch.cat([_sketch(grads[p]) for p in group]) for group in groups if group]
    return [*(x.detach() for x in scores), *sketches]


def _sketch(x: Tensor) -> Tensor:
    """Reduce a gradient to a vector that is small enough to keep, and depends on every element."""
    mix = torch.arange(x.shape[-1], device=x.device).cos()
    return x if x.dim() == 1 else (x @ mix).flatten()


def decoding(network: Network) -> list[Tensor]:
    """Return the logits of a multi-page prefill, and of decode steps in which a row ends."""
    long, short = _make_tokens(network, PAGE + 3, 2 * _STEPS)
    prompts = {0: long, 1: long[:2] + short} if network.has_paged_cache else {0: long}
    rows = [(0, 0), (0, 1), (len(prompts) - 1, 2)]
    fed = network.ids((long * _STEPS)[: _STEPS * len(rows)]).view(_STEPS, len(rows))
    with open_decoder(
        network, CacheCapacity(2, len(rows), len(long), _STEPS, len(rows))
    ) as decoder:
        first = decoder.prefill(prompts)
        decoder.seat([SequencePosition(*row, 1) for row in rows], _STEPS - 1)
        later = [decoder.step(tokens) for tokens in fed[:-1]]
        decoder.seat([SequencePosition(*row, _STEPS) for row in rows[1:]], 1)
        later.append(decoder.step(fed[-1, 1:]))
    return [first, torch.cat(later)]


@torch.no_grad()
def require_contiguous_windows(network: Network, longest: int) -> None:
    """Raise `NotImplementedError` unless each position attends to one window that ends at itself.

    The attention kernels assume this. A short probe cannot show it, so the masks are evaluated at
    the length `longest`.
    """
    rules: set[AttentionMaskRule] = set()

    class RuleCollector(TreeLayout):
        def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
            rules.add(layer.rule)
            return super().attend(query, key, value, layer)

    layout = RuleCollector(build_tree([(1, 1)]), network.device)
    network.run_packed(network.ids([1, 1]), layout.positions, layout)
    keys = torch.arange(longest, device=network.device)
    queries = keys.flip(0)[:: max(1, longest // _POSITIONS_CHECKED), None]
    for rule in rules:
        window = (rule.earliest(queries, longest) <= keys) & (keys <= queries)
        if not torch.equal(rule.sees(queries, keys), window):
            raise NotImplementedError("the model's attention has a pattern other than a window")


def _make_tokens(network: Network, *lengths: int) -> list[TokenIds]:
    """Return arbitrary token sequences, all shortened if the first two exceed the context."""
    vocabulary = network.module.config.get_text_config().vocab_size
    longest = lengths[0] + lengths[1]
    context = min(longest, context_length(network.module.config) or longest)
    return [
        tuple(
            (11 * run + 7 * position + position**2) % vocabulary
            for position in range(length * context // longest)
        )
        for run, length in enumerate(lengths)
    ]
