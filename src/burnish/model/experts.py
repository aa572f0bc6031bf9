"""Runs fused MoE experts as grouped matmuls in the compute dtype.

Autocast does not cover `grouped_mm`, so `transformers` runs it in the dtype of the weights, which
is float32 here. We register an implementation that casts them first. It reads the weights through
the module's attributes, so it sees any LoRA adapter and any slice of expert parallelism.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface, grouped_mm_experts_forward

from burnish.model.device import current_compute_dtype

OUR_EXPERTS = "burnish"
_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


def is_fused(layer: nn.Module) -> bool:
    """Return whether `layer` holds all of an MoE block's experts, stacked in each weight."""
    return hasattr(layer, "_apply_gate") and hasattr(layer, "num_experts")


def find_matrices(module: nn.Module) -> list[str]:
    """Return the names of the fused experts' matrices, such as `layers.0.mlp.experts.down_proj`."""
    layers = ((path, layer) for path, layer in module.named_modules() if is_fused(layer))
    return [
        f"{path}.{name}" for path, layer in layers for name in _MATRICES if hasattr(layer, name)
    ]


class _CastExperts:
    """A view of an experts module whose matrices are in another dtype."""

    def __init__(self, experts: nn.Module, dtype: torch.dtype) -> None:
        self._experts, self._dtype = experts, dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        return value.to(self._dtype) if name in _MATRICES else value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def run_grouped(
    experts: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Run an experts module on hidden states [n, hidden], expert ids and their weights [n, k].

    The arguments have the names that `transformers` gives them, since a model may pass keywords.
    """
    view: Any = _CastExperts(experts, current_compute_dtype(hidden_states.device))
    return grouped_mm_experts_forward(view, hidden_states, top_k_index, top_k_weights)


ExpertsInterface.register(OUR_EXPERTS, run_grouped)


def find_cast_matrices(module: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return the owner and name of each expert matrix that `run_grouped` uses only after a cast.

    Experts with a LoRA adapter are left out, since the adapter is added to them before the cast.
    """
    adapted = {getattr(layer, "base_layer", None) for layer in module.modules()}
    layers: list[Any] = [x for x in module.modules() if hasattr(x, "_apply_gate")]
    return [
        (layer, name)
        for layer in layers
        if layer not in adapted and hasattr(layer, "config")
        if layer.config._experts_implementation == OUR_EXPERTS
        for name in _MATRICES
        if hasattr(layer, name)
    ]
