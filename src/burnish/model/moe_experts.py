"""Finding the experts and routers of a mixture-of-experts (MoE) model, and wrapping its routers.

In most `transformers` families, an MoE block has a fused experts module (a *bank*), whose weights
have one row per expert, and a router beside it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model.lora import get_base_layer


class RouterOutput(NamedTuple):
    """A router's logits [n, experts], and its chosen experts' weights and indices [n, top_k]."""

    logits: Tensor
    weights: Tensor
    chosen: Tensor


Listener = Callable[["RouterWrapper", Callable[[], RouterOutput]], RouterOutput]
"""Intercepts a router's call. Its second argument runs the real router."""


class RouterWrapper:
    """Replaces a router's `forward`, to run it in float32 and to let a `Listener` intercept it.

    In bfloat16, rounding would change which experts are chosen.
    """

    def __init__(self, router: nn.Module, number: int, experts: int, top_k: int) -> None:
        """`number` is the router's index among the model's routers."""
        self._router, self.number, self.experts, self.top_k = router, number, experts, top_k
        self.listener: Listener | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden: Tensor) -> RouterOutput:
        def run() -> RouterOutput:
            return RouterOutput(*type(self._router).forward(self._router, hidden.float()))

        with torch.autocast(hidden.device.type, enabled=False):
            return self.listener(self, run) if self.listener else run()


def banks(module: nn.Module) -> list[Any]:
    """Return the fused experts module of each MoE block, inside any LoRA wrappers that it has."""
    return [bank for _, bank in _blocks(module)]


def routers(module: nn.Module) -> list[nn.Module]:
    """Return the routers that we have wrapped, inside any LoRA wrappers that they have."""
    children = (child for block, _ in _blocks(module) for child in block.children())
    return [child for child in children if isinstance(get_base_layer(child).forward, RouterWrapper)]


def router_wrappers(module: nn.Module) -> list[RouterWrapper]:
    """Return the wrappers that replace the routers' `forward`, in layer order."""
    return [get_base_layer(router).forward for router in routers(module)]


@torch.no_grad()
def wrap_routers(module: PreTrainedModel) -> None:
    """Wrap the `forward` of all routers, or of none if any router has an unknown form."""
    probe = torch.zeros(2, module.config.get_text_config().hidden_size, device=module.device)
    found = {}
    for number, (block, bank) in enumerate(_blocks(module)):
        router = getattr(block, "gate", None) or getattr(block, "router", None)
        result = router(probe) if router and type(router) is not nn.Linear else None
        if not router or not isinstance(result, tuple) or len(result) != len(RouterOutput._fields):
            return
        (logits, weights, chosen), count = result, get_base_layer(bank).num_experts
        if (
            logits.shape != (2, count)
            or weights.shape != chosen.shape
            or chosen.is_floating_point()
        ):
            return
        found[router] = RouterWrapper(router, number, count, chosen.shape[1])
    for router, switch in found.items():
        router.forward = switch


def _blocks(module: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Return each MoE block with its fused experts module."""
    return [
        (block, child)
        for block in module.modules()
        if get_base_layer(block) is block
        for child in block.children()
        if hasattr(get_base_layer(child), "_apply_gate")
        and hasattr(get_base_layer(child), "num_experts")
    ]
