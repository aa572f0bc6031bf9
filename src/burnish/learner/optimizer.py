"""The optimizer, and its state."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Protocol

import torch
from safetensors import safe_open
from torch import Tensor, nn

from burnish.config.schema import TrainConfig
from burnish.distributed.dtensor import fill, local
from burnish.learner.forward_backward import ForwardBackward

STATES_PER_PARAMETER = {"adamw": 2, "sgd": 0}


class Optimizer(Protocol):
    def prepare(self) -> None:
        """Before an update's first pass."""

    def step(self, lr: float) -> Tensor:
        """Apply the gradient if it is finite, and clear it. Returns its norm before clipping."""

    def state(self) -> dict[str, Tensor]:
        """This rank's parts, laid out as the weights' are, by `parameter name/state name`."""

    def overwriting(self) -> AbstractContextManager[dict[str, Tensor]]:
        """Tensors like `state`. What is written to them is the state once this ends."""


class TorchOptimizer:
    def __init__(self, passes: ForwardBackward, config: TrainConfig, offload: bool) -> None:
        """With `offload`, its state is on the device only while it steps."""
        self._weights, self._device = passes.weights, passes.network.device
        self._offload, self._max_grad_norm = offload, config.max_grad_norm
        self._inner = _make(passes.network.module, config)
        self._parameters = [p for group in self._inner.param_groups for p in group["params"]]

    def prepare(self) -> None:
        """Make the moments now, rather than in the first step as AdamW would.

        Made after a pass, they would lie scattered in the memory that its activations left, and
        the next pass could not use that again.
        """
        if isinstance(self._inner, torch.optim.AdamW):
            for parameter in (p for p in self._parameters if not self._inner.state[p]):
                device = torch.device("cpu") if self._offload else parameter.device
                self._inner.state[parameter].update(
                    step=torch.zeros((), device=device),
                    exp_avg=torch.zeros_like(parameter).to(device),
                    exp_avg_sq=torch.zeros_like(parameter).to(device),
                )

    def step(self, lr: float) -> Tensor:
        if all(parameter.grad is None for parameter in self._parameters):
            # Leaving out flat groups must change nothing, and momentum acts on a zero gradient.
            for parameter in self._parameters:
                parameter.grad = torch.zeros_like(parameter)
        norm = self._weights.finish_gradients()
        grads = [local(p.grad) for p in self._parameters if p.grad is not None]
        if norm.isfinite():
            if grads and self._max_grad_norm is not None and norm > self._max_grad_norm:
                scale = self._max_grad_norm / (norm + 1e-6)
                torch._foreach_mul_(grads, scale.to(grads[0].device))
            for group in self._inner.param_groups:
                group["lr"] = lr
            self._move_state(self._device)
            self._inner.step()
            self._move_state(torch.device("cpu"))
        self._inner.zero_grad()
        return norm

    def state(self) -> dict[str, Tensor]:
        self.prepare()
        return {
            f"{name}/{kind}": self._weights.placed(name, tensor)
            for name, parameter in self._weights.module.named_parameters()
            for kind, tensor in self._inner.state.get(parameter, {}).items()
        }

    def overwriting(self) -> AbstractContextManager[dict[str, Tensor]]:
        return nullcontext(self.state())

    def _move_state(self, device: torch.device) -> None:
        for state in self._inner.state.values() if self._offload else ():
            state.update({kind: tensor.to(device) for kind, tensor in state.items()})


def _make(module: nn.Module, config: TrainConfig) -> torch.optim.Optimizer:
    kinds: dict[tuple[bool, object], list[Tensor]] = {(True, None): []}  # a stage may train nothing
    for weight in (p for p in module.parameters() if p.requires_grad):
        decays = weight.dim() > 1 or config.weight_decay_on == "all"
        # One fused step cannot take DTensors of several meshes.
        kinds.setdefault((decays, getattr(weight, "device_mesh", None)), []).append(weight)
    groups = [
        {"params": weights, "weight_decay": config.weight_decay * decays}
        for (decays, _), weights in kinds.items()
    ]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, config.lr)
    return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)


def load_state(state: Mapping[str, Tensor], file: Path) -> None:
    """Overwrite an optimizer's `state`. Before its first update, it saved none."""
    with safe_open(file, "pt") as saved:
        for name, tensor in state.items():
            if not saved.keys():
                local(tensor).zero_()
            else:
                fill(tensor, saved.get_slice(name))
