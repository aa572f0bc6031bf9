"""The optimizer, and its state."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from burnish.config.schema import TrainConfig
from burnish.parallel.shards import fill, local
from burnish.parallel.weights import Weights

STATES_PER_PARAMETER = {"adamw": 2, "sgd": 0}


def make_optimizer(module: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    kinds: dict[tuple[bool, object], list[Tensor]] = {(True, None): []}  # a stage may train nothing
    for weight in (p for p in module.parameters() if p.requires_grad):
        # One fused step cannot take DTensors of several meshes.
        kinds.setdefault((weight.dim() > 1, getattr(weight, "device_mesh", None)), []).append(
            weight
        )
    groups = [
        {"params": weights, "weight_decay": config.weight_decay * decays}
        for (decays, _), weights in kinds.items()
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, config.lr)
    return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)


def allocate_state(optimizer: torch.optim.Optimizer, offload: bool) -> None:
    """Before the first pass, rather than in the first step as AdamW would.

    Made after a pass, the moments would lie scattered in the memory that its activations left,
    and the next pass could not use that again.
    """
    if isinstance(optimizer, torch.optim.AdamW):
        every = (p for group in optimizer.param_groups for p in group["params"])
        for parameter in (p for p in every if not optimizer.state[p]):
            device = torch.device("cpu") if offload else parameter.device
            optimizer.state[parameter].update(
                step=torch.zeros((), device=device),
                exp_avg=torch.zeros_like(parameter).to(device),
                exp_avg_sq=torch.zeros_like(parameter).to(device),
            )


def move_state(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    for state in optimizer.state.values():
        state.update({kind: tensor.to(device) for kind, tensor in state.items()})


def named_state(optimizer: torch.optim.Optimizer, weights: Weights) -> dict[str, Tensor]:
    """Each tensor goes by `parameter name/state name`."""
    return {
        f"{name}/{kind}": weights.placed(name, tensor)
        for name, parameter in weights.module.named_parameters()
        for kind, tensor in optimizer.state.get(parameter, {}).items()
    }


def load_state(state: Mapping[str, Tensor], file: Path) -> None:
    """Overwrite a `named_state`. Before its first update, an optimizer saved none."""
    with safe_open(file, "pt") as saved:
        for name, tensor in state.items():
            if not saved.keys():
                local(tensor).zero_()
            else:
                fill(tensor, saved.get_slice(name))
