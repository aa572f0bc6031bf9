"""Checks the grouped MoE experts against those of `transformers` in float32.

The check runs one experts module with fixed routing. In a whole model, rounding could send a token
to another expert, and that would change the output more than many bugs do.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from burnish.checks.harness import TOLERANCE, distance, in_full_precision, require_small_error
from burnish.model import experts, lora, moe
from burnish.model.network import Network

_TOKENS, _TOP_K = 37, 2
_MAX_ERROR_IN_EPSILONS = 4
"""The error that is allowed, in multiples of the compute dtype's machine epsilon."""


@in_full_precision()
@torch.enable_grad()
def use_grouped_experts(network: Network) -> Network:
    """Switch the network's module to `experts.run_grouped`, or raise if its results differ."""
    layer, device = lora.get_base_layer(moe.expert_modules(network.module)[0]), network.device
    width = layer.down_proj.shape[2 if layer.is_transposed else 1]
    hidden = torch.randn(_TOKENS, width, generator=torch.Generator().manual_seed(0)).to(device)
    # The experts get unequal numbers of tokens, and the last one gets none.
    routes = torch.arange(_TOKENS, device=device).square()[:, None]
    routes = (routes + torch.arange(_TOP_K, device=device)) % max(_TOP_K, layer.num_experts - 1)
    weights = hidden[:, :_TOP_K].square().requires_grad_()
    leaves = [hidden.requires_grad_(), weights, *(p for p in layer.parameters() if p.requires_grad)]

    def probe(run: Callable[..., Tensor]) -> list[Tensor]:
        out = run(hidden, routes, weights)
        return [out.detach(), *torch.autograd.grad(out, leaves, hidden.detach())]

    def run_grouped(*inputs: Tensor) -> Tensor:
        with network.autocast_context():
            return experts.run_grouped(layer, *inputs)

    allowed = TOLERANCE + _MAX_ERROR_IN_EPSILONS * torch.finfo(network.dtype).eps
    for found, expected in zip(probe(run_grouped), probe(layer), strict=True):
        require_small_error("outputs or gradients", distance(found, expected), allowed)
    network.module.set_experts_implementation(experts.OUR_EXPERTS)
    return network
