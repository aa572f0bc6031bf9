"""The parts of a mixture of experts, in the form that `transformers` gives most families.

A block has a *bank*, whose weights have a row for each expert, and beside it a *router*, which
gives logits [n, experts], and the weights and numbers of the chosen experts [n, k].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model.lora import base_of


class Routed(NamedTuple):
    logits: Tensor
    weights: Tensor
    chosen: Tensor


Listener = Callable[["Switch", Callable[[], Routed]], Routed]
"""Takes a router's place for a pass. It is given what runs the router."""


class Switch:
    """A router's `forward`. It computes in float32, since rounding there changes the experts."""

    def __init__(self, router: nn.Module, number: int, experts: int, top_k: int) -> None:
        """`number` counts the model's routers."""
        self._router, self.number, self.experts, self.top_k = router, number, experts, top_k
        self.listener: Listener | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden: Tensor) -> Routed:
        def run() -> Routed:
            return Routed(*type(self._router).forward(self._router, hidden.float()))

        with torch.autocast(hidden.device.type, enabled=False):
            return self.listener(self, run) if self.listener else run()


def banks(module: nn.Module) -> list[Any]:
    """With any adapter's wrappers around them."""
    return [bank for _, bank in _blocks(module)]


def routers(module: nn.Module) -> list[nn.Module]:
    """Those that have a `Switch`, likewise."""
    children = (child for block, _ in _blocks(module) for child in block.children())
    return [child for child in children if isinstance(base_of(child).forward, Switch)]


def switches(module: nn.Module) -> list[Switch]:
    return [base_of(router).forward for router in routers(module)]


@torch.no_grad()
def add_switches(module: PreTrainedModel) -> None:
    """To all its routers, or to none if one has another form."""
    probe = torch.zeros(2, module.config.get_text_config().hidden_size, device=module.device)
    found = {}
    for number, (block, bank) in enumerate(_blocks(module)):
        router = getattr(block, "gate", None) or getattr(block, "router", None)
        result = router(probe) if router and type(router) is not nn.Linear else None
        if not router or not isinstance(result, tuple) or len(result) != len(Routed._fields):
            return
        (logits, weights, chosen), count = result, base_of(bank).num_experts
        if (
            logits.shape != (2, count)
            or weights.shape != chosen.shape
            or chosen.is_floating_point()
        ):
            return
        found[router] = Switch(router, number, count, chosen.shape[1])
    for router, switch in found.items():
        router.forward = switch


def _blocks(module: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    return [
        (block, child)
        for block in module.modules()
        if base_of(block) is block
        for child in block.children()
        if hasattr(base_of(child), "_apply_gate") and hasattr(base_of(child), "num_experts")
    ]
