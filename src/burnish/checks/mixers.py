"""The parity check of a hybrid model's mixers, such as linear attention and state-space layers.

Each mixer must be able to continue from a given recurrent state.
"""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.checks.harness import distance, require_small_error
from burnish.model.mixers import find_mixers
from burnish.model.prefix_tree import build_tree
from burnish.model.tree_mixers import TreeMixerLayout

_SHARED_TOKENS = 4
"""The length of each shared segment in the test input. It must keep every test sequence within 16
tokens. On longer ones, flash-linear-attention always rounds to TF32, which could exceed the
tolerance."""


def check_mixers(module: PreTrainedModel) -> None:
    """Check that mixers give the same results on a prefix tree as on each sequence alone.

    One mixer of each class is tested. The whole-model parity check does not cover this, because its
    inputs are too short for any segment to start from its parent's state. Gradients are compared
    too, since a kernel may accept an initial state and not differentiate it.
    """
    for mixer in {type(x): x for x in reversed(find_mixers(module))}.values():
        _check_mixer(mixer, module.config.get_text_config().hidden_size, module.device)


@torch.enable_grad()
def _check_mixer(mixer: nn.Module, width: int, device: torch.device) -> None:
    first, second = (0,) * _SHARED_TOKENS, (1,) * _SHARED_TOKENS
    tree = build_tree([(*first, *second, 2), (*first, *second, 3, 3, 3), (*first, 4, 4), second])
    values = torch.randn(2, len(tree.tokens), width, generator=torch.Generator().manual_seed(0))
    hidden, weights = values.to(device).unbind()
    hidden = hidden.clone().requires_grad_()
    paths = [torch.tensor(path, device=device) for path in tree.paths]

    def with_gradient(outputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        output = torch.cat(outputs)
        (grad,) = torch.autograd.grad(output, hidden, weights[torch.cat(paths)])
        return output.detach(), grad

    packed = TreeMixerLayout(tree, device, _SHARED_TOKENS).mix(mixer, hidden[None])[0]
    actual = with_gradient([packed[path] for path in paths])
    expected = with_gradient([mixer(hidden[path][None])[0] for path in paths])
    for what, *pair in zip(("outputs", "gradients"), actual, expected, strict=True):
        require_small_error(f"recurrent layers' {what} on a prefix tree", distance(*pair))
