"""Short passes through a real model, on which two sets of kernels can be compared."""

import torch
from torch import Tensor, nn

from burnish.model.attention import TreeLayout
from burnish.model.cache import PAGE, Capacity, Cursor
from burnish.model.decoding import open_decoder
from burnish.model.layout import Layer, Rule
from burnish.model.network import Network
from burnish.model.tree import build_tree
from burnish.types import Distribution, TokenIds

_STEPS = 3
_PLACES_CHECKED = 64


def training(network: Network) -> list[Tensor]:
    """Log-probs, entropies, and their gradient at the embeddings, over several of a GPU's tiles."""
    prompt, first, second, other = _tokens(network, 45, 20, 19, 60)
    tree = build_tree([prompt + first, prompt + second, prompt[:3] + other], network.shared)
    embedded: list[Tensor] = []

    def watch(_: nn.Module, inputs: object, output: Tensor) -> None:
        embedded.append(output)

    hook = network.module.get_input_embeddings().register_forward_hook(watch)
    with torch.enable_grad():
        with hook, network.computing():
            targets = network.ids(tree.tokens[::-1])
            scores = network.head.score(network.features(tree), targets, Distribution(0.9))
        total = scores.logprob.sum() + scores.entropy.sum()
        grads = torch.autograd.grad(
            total, [x for x in embedded if x.requires_grad], allow_unused=True
        )
    return [*(x.detach() for x in scores), torch.cat([x[0] for x in grads if x is not None])]


def decoding(network: Network) -> list[Tensor]:
    """The logits of a prefill of more than a page, and of passes before and after a row ends."""
    long, short, responses = _tokens(network, PAGE + 3, 5, 3 * _STEPS)
    prompts = {0: long, 1: long[:2] + short} if network.shared else {0: long}
    rows = [(0, 0), (0, 1), (len(prompts) - 1, 2)]
    fed = network.ids(responses).view(_STEPS, len(rows))
    with open_decoder(network, Capacity(2, len(rows), len(long), _STEPS, len(rows))) as decoder:
        first = decoder.prefill(prompts)
        decoder.seat([Cursor(*row, 1) for row in rows], _STEPS - 1)
        later = [decoder.step(tokens) for tokens in fed[:-1]]
        decoder.seat([Cursor(*row, _STEPS) for row in rows[1:]], 1)
        later.append(decoder.step(fed[-1, 1:]))
    return [first, torch.cat(later)]


@torch.no_grad()
def require_unbroken_windows(network: Network, longest: int) -> None:
    """Kernels take each position to see one run that ends at itself. No short trial shows that."""
    rules: set[Rule] = set()

    class Noting(TreeLayout):
        def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
            rules.add(layer.rule)
            return super().attend(query, key, value, layer)

    layout = Noting(build_tree([(1, 1)]), network.device)
    network.run_packed(network.ids([1, 1]), layout.positions, layout)
    keys = torch.arange(longest, device=network.device)
    queries = keys.flip(0)[:: max(1, longest // _PLACES_CHECKED), None]
    for rule in rules:
        window = (rule.earliest(queries, longest) <= keys) & (keys <= queries)
        if not torch.equal(rule.sees(queries, keys), window):
            raise NotImplementedError("the model's attention has a pattern other than a window")


def _tokens(network: Network, *lengths: int) -> list[TokenIds]:
    """Runs of arbitrary tokens."""
    vocabulary = network.module.config.get_text_config().vocab_size
    return [
        tuple((11 * run + 7 * place + place**2) % vocabulary for place in range(length))
        for run, length in enumerate(lengths)
    ]
