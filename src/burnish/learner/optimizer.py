"""The optimizer, and its state as a safetensors file."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from burnish.config.schema import TrainConfig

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


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Before the first pass, rather than in the first step as AdamW would.

    Made after a pass, the moments would lie scattered in the memory that its activations left,
    and the next pass could not use that again.
    """
    if isinstance(optimizer, torch.optim.AdamW):
        every = (p for group in optimizer.param_groups for p in group["params"])
        for parameter in (p for p in every if not optimizer.state[p]):
            optimizer.state[parameter].update(
                step=parameter.new_zeros(()),
                exp_avg=torch.zeros_like(parameter),
                exp_avg_sq=torch.zeros_like(parameter),
            )


def save_state(optimizer: torch.optim.Optimizer, module: nn.Module, file: Path) -> None:
    """Each tensor goes by `parameter name/state name`."""
    tensors = {
        f"{name}/{kind}": tensor
        for name, parameter in module.named_parameters()
        for kind, tensor in optimizer.state.get(parameter, {}).items()
    }
    save_file(tensors, file)


def load_state(optimizer: torch.optim.Optimizer, module: nn.Module, file: Path) -> None:
    parameters = dict(module.named_parameters())
    optimizer.state.clear()
    for key, tensor in load_file(file).items():
        name, _, kind = key.rpartition("/")
        # A copy, or the tensor would keep the file mapped after its checkpoint is deleted.
        optimizer.state[parameters[name]][kind] = tensor.to(parameters[name].device, copy=True)
