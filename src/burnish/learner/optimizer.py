"""The optimizer step (gradient clipping, then AdamW, SGD or Muon) and the built-in schedules."""

import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from burnish.config.schema import TrainConfig
from burnish.distributed.weights import local
from burnish.errors import UserError, first_line
from burnish.learner.checkpoint import load_optimizer_state
from burnish.learner.forward_backward import ForwardBackward
from burnish.model.hf_layers import find_hidden_matrices

_MOMENTS: dict[type, tuple[str, ...]] = {
    torch.optim.AdamW: ("exp_avg", "exp_avg_sq"),
    torch.optim.Muon: ("momentum_buffer",),
}


class Optimizer(Protocol):
    """What the learner needs from a backend's optimizer."""

    def prepare(self) -> None:
        """Allocate the optimizer's state. This is called before an update's first forward pass."""

    def step(self, lr: float) -> Tensor:
        """Apply the gradient if it is finite, and clear it. Returns its norm before clipping."""

    def state(self) -> dict[str, Tensor]:
        """Return this rank's optimizer state, which is sharded like the weights.

        Each key has the form `<parameter name>/<state name>`, as in `lm_head.weight/exp_avg`.
        """

    def restore(self, folder: Path) -> None:
        """Load the state from a checkpoint, which may have been written under another layout."""


class TorchOptimizer:
    """PyTorch's AdamW, SGD or Muon, with clipping. It skips a gradient that is not finite."""

    def __init__(
        self, forward_backward: ForwardBackward, config: TrainConfig, offload: bool
    ) -> None:
        """With `offload`, the state stays in CPU memory except during `step`."""
        self._weights, self._device = forward_backward.weights, forward_backward.network.device
        self._offload, self._max_grad_norm = offload, config.max_grad_norm
        named = self._weights.module.named_parameters()
        self._trained = {name: weight for name, weight in named if weight.requires_grad}
        self._optimizers = self._build(config)

    def prepare(self) -> None:
        """Allocate the moments now, instead of lazily in the first step.

        Allocated after a backward pass, they would fragment the memory that its activations
        freed, and the next pass could not reuse that memory.
        """
        for optimizer in self._optimizers:
            parameters = (p for group in optimizer.param_groups for p in group["params"])
            for parameter in (p for p in parameters if not optimizer.state[p]):
                device = torch.device("cpu") if self._offload else parameter.device
                state = optimizer.state[parameter]
                if isinstance(optimizer, torch.optim.AdamW):
                    state["step"] = torch.zeros((), device=device)
                for name in _MOMENTS.get(type(optimizer), ()):
                    state[name] = torch.zeros_like(parameter).to(device)

    def step(self, lr: float) -> Tensor:
        if all(parameter.grad is None for parameter in self._trained.values()):
            # Dropping groups whose advantages are all zero must not change the result. So step
            # with a zero gradient, on which momentum still acts.
            for parameter in self._trained.values():
                parameter.grad = torch.zeros_like(parameter)
        norm = self._weights.finish_gradients()
        grads = [local(p.grad) for p in self._trained.values() if p.grad is not None]
        if norm.isfinite():
            if grads and self._max_grad_norm is not None and norm > self._max_grad_norm:
                scale = self._max_grad_norm / (norm + 1e-6)
                torch._foreach_mul_(grads, scale.to(grads[0].device))
            self._move_state(self._device)
            self._apply_gradients(lr)
            self._move_state(torch.device("cpu"))
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        return norm

    def state(self) -> dict[str, Tensor]:
        self.prepare()
        return {
            f"{name}/{key}": self._weights.wrap_shard(name, tensor)
            for name, parameter in self._trained.items()
            for optimizer in self._optimizers
            for key, tensor in optimizer.state.get(parameter, {}).items()
        }

    def restore(self, folder: Path) -> None:
        load_optimizer_state(self.state(), folder)

    def _build(self, config: TrainConfig) -> list[torch.optim.Optimizer]:
        """Create the optimizers. Each trained weight belongs to one of them."""
        assert not config.has_custom_optimizer
        hidden = find_hidden_matrices(self._weights.module) if config.optimizer == "muon" else []
        in_muon = set(hidden)
        rest = [x for x in self._trained.values() if x not in in_muon]
        decayed = {x for x in rest if x.dim() > 1 or config.weight_decay_on == "all"}
        # A sparse attention's indexer gets no gradient, so decay would only erase it.
        decayed -= {x for name, x in self._trained.items() if ".indexer." in name}
        groups = [
            group | {"weight_decay": config.weight_decay * decays}
            for decays in (True, False)
            for group in group_by_mesh(x for x in rest if (x in decayed) == decays)
        ]
        if config.optimizer == "sgd":
            return [torch.optim.SGD(groups, config.lr)]
        adamw = torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)
        return [adamw, _build_muon(hidden, config)] if config.optimizer == "muon" else [adamw]

    def _apply_gradients(self, lr: float) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()

    def _move_state(self, device: torch.device) -> None:
        for optimizer in self._optimizers if self._offload else ():
            for state in optimizer.state.values():
                state.update({key: tensor.to(device) for key, tensor in state.items()})


def group_by_mesh(weights: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Make a parameter group for each device mesh, since a fused step cannot mix their DTensors."""
    # The empty group is for a pipeline stage that has nothing to train.
    by_mesh: dict[object, list[Tensor]] = {None: []}
    for weight in weights:
        by_mesh.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    return [{"params": group} for group in by_mesh.values()]


def _build_muon(matrices: list[nn.Parameter], config: TrainConfig) -> torch.optim.Optimizer:
    # This scaling lets Muon share AdamW's learning rate and weight decay (Liu et al. 2025).
    options: dict[str, Any] = {"adjust_lr_fn": "match_rms_adamw", **config.optimizer_options}
    build = partial(torch.optim.Muon, lr=config.lr, weight_decay=config.weight_decay)
    try:
        if taken := options.keys() & build.keywords:
            raise ValueError(f"set `train.{min(taken)}` instead of `{min(taken)}`")
        # Muon checks some of its options only when it steps.
        probe = torch.ones(2, 2)
        probe.grad = probe.clone()
        build([probe], **options).step()
    except (TypeError, ValueError) as error:
        raise UserError(
            f"`train.optimizer_options` do not suit Muon: {first_line(error)}."
        ) from None
    return build([{"params": matrices}], **options)


def learning_rate(config: TrainConfig, step: int) -> float:
    """Return the learning rate for all the updates of `step`, which counts from 1.

    The last warmup step and the first decay step both use the peak rate. The decay would reach its
    floor one step after the last, so no step is wasted on a rate of 0. With `warmup_from_zero`, the
    warmup starts at 0, and only the first decay step uses the peak rate.
    """
    assert not config.has_custom_schedule
    if step <= config.warmup_steps:
        return config.lr * (step - 1 if config.warmup_from_zero else step) / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    progress = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    decay = 1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * decay)
