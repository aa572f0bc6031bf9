"""The optimizer, and its state."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from burnish.config.schema import TrainConfig
from burnish.parallel.shards import fill, local

STATES_PER_PARAMETER = {"adamw": 2, "sgd": 0}


def make_optimizer(module: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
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


def named_state(optimizer: torch.optim.Optimizer, module: nn.Module) -> dict[str, Tensor]:
    """Each tensor goes by `parameter name/state name`."""
    return {
        f"{name}/{kind}": tensor
        for name, parameter in module.named_parameters()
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
