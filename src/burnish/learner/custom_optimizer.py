"""An optimizer of the user's own: any `torch.optim.Optimizer`, with its state in safetensors."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, optim

from burnish.config.schema import Config, TrainConfig
from burnish.distributed.weights import ShardedWeights
from burnish.errors import UserError, first_line, is_out_of_memory
from burnish.learner.checkpoint import list_optimizer_state, load_optimizer_state
from burnish.learner.forward_backward import ForwardBackward
from burnish.learner.optimizer import TorchOptimizer, group_by_mesh
from burnish.plugins.finding import PassedObjects
from burnish.plugins.hook import Hook
from burnish.plugins.serialization import unwrap_callable
from burnish.runs.nested_state import join_state, split_state

_ELEMENTWISE = (
    optim.Adadelta,
    optim.Adagrad,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.SGD,
)
"""The optimizers that can run on sharded weights, because they update each value separately."""
_OTHER = "optimizer/"
"""The checkpoint name prefix for all optimizer state that is not a per-weight tensor.

The tensor named `_OTHER_JSON` holds that state's structure and non-tensor values, as JSON.
"""
_OTHER_JSON = f"{_OTHER}json"


def load_optimizer(config: Config, given: PassedObjects) -> Hook | None:
    """Find the user's optimizer, and check that it fits the run. None for a built-in one."""
    if not config.train.has_custom_optimizer:
        return None
    train, arguments = config.train, ("params", "named_params", "lr")
    hook = Hook("train.optimizer", train.optimizer, train.optimizer_options, given, arguments)
    if not (hook.takes("lr") and {"params", "named_params"} & {*hook.signature.names}):
        raise UserError(f"{hook.where} should take `lr`, and `params` or `named_params`.")
    if config.converts_weights and unwrap_callable(hook.function) not in _ELEMENTWISE:
        raise UserError(
            f"{hook.where} cannot be used with sharded weights, where it might give another "
            "result than in one process. Train on one rank, or use one of these classes of "
            f"torch.optim: {', '.join(kind.__name__ for kind in _ELEMENTWISE)}."
        )
    return hook


class CustomOptimizer(TorchOptimizer):
    """Runs an optimizer that the user supplies.

    Its state may have any structure, and may be created at any step. Each weight's state tensors
    are saved under the weight's name, as AdamW's are, so that any parallel layout can read them.
    """

    def __init__(self, forward_backward: ForwardBackward, config: TrainConfig, hook: Hook) -> None:
        self._hook = hook
        super().__init__(forward_backward, config, offload=False)
        (self._optimizer,) = self._optimizers
        self._peak_lr = config.lr or 1.0
        self._initial_lrs = [group["lr"] for group in self._optimizer.param_groups]
        self._initial_options = list(map(_describe_options, self._optimizer.param_groups))
        names = {weight: name for name, weight in self._trained.items()}
        self._names = [names[x] for group in self._optimizer.param_groups for x in group["params"]]
        """The weights' names, in the order by which a state dict numbers them."""
        self.state()  # Fail now if the state cannot be saved, and not at the first checkpoint.

    def prepare(self) -> None:
        """Do nothing, since only the optimizer knows what state it needs."""

    def state(self) -> dict[str, Tensor]:
        whole, tensors = self._optimizer.state_dict(), {}
        nested: dict[str, Any] = {}
        for number, entries in whole["state"].items():
            name = self._names[number]
            for key, value in entries.items():
                if isinstance(value, Tensor):
                    tensors[f"{name}/{key}"] = self._weights.wrap_shard(name, value).contiguous()
                else:
                    nested.setdefault(name, {})[key] = value
        if self._is_sharded:  # The optimizers that allow sharding have no other state.
            return tensors
        # Save only the group options that the optimizer has changed since it was created, so that a
        # forked run can set the other options.
        changed = [
            {key: group[key] for key, _ in sorted(_describe_options(group) - initial)}
            | {key: value for key, value in group.items() if isinstance(value, Tensor)}
            for group, initial in zip(whole["param_groups"], self._initial_options, strict=True)
        ]
        try:
            rest = whole | {"state": nested, "param_groups": changed}
            encoded, others = split_state(rest, Tensor, _OTHER)
        except TypeError as error:
            raise UserError(
                f"{self._hook.where} has a state that cannot be saved: {first_line(error)}. Its "
                "`state_dict` may hold tensors, numbers, text, None, lists, tuples and dicts."
            ) from None
        text = torch.frombuffer(bytearray(json.dumps(encoded).encode()), dtype=torch.uint8)
        others = {name: x.detach().contiguous() for name, x in others.items()}
        return _without_shared_memory(tensors | others | {_OTHER_JSON: text})

    def restore(self, folder: Path) -> None:
        stored = list_optimizer_state(folder)
        others = {
            k: torch.empty_like(x, device="cpu") for k, x in stored.items() if k.startswith(_OTHER)
        }
        own = list(self._allocate(stored))
        placed = {f"{name}/{key}": self._weights.wrap_shard(name, x) for name, key, x in own}
        load_optimizer_state(placed | others, folder)

        whole = {**self._optimizer.state_dict(), "state": {}}
        if others and not self._is_sharded:
            saved = join_state(json.loads(others[_OTHER_JSON].numpy().tobytes()), others)
            groups = zip(whole["param_groups"], saved["param_groups"], strict=True)
            whole = saved | {"param_groups": [group | changed for group, changed in groups]}
        by_name = whole["state"]
        for name, key, tensor in own:
            by_name.setdefault(name, {})[key] = tensor
        numbered = {n: by_name[name] for n, name in enumerate(self._names) if name in by_name}
        self._optimizer.load_state_dict(whole | {"state": numbered})
        for name, key, tensor in own:  # PyTorch has cast these to the weight's dtype.
            entries = self._optimizer.state[self._trained[name]]
            if isinstance(loaded := entries.get(key), Tensor) and loaded.dtype != tensor.dtype:
                entries[key] = tensor.to(loaded.device)

    @property
    def _is_sharded(self) -> bool:
        return isinstance(self._weights, ShardedWeights)

    def _allocate(self, stored: dict[str, Tensor]) -> Iterator[tuple[str, str, Tensor]]:
        """Allocate the stored optimizer state of this rank's weights, to load a checkpoint into.

        Yields (weight name, state key, empty tensor).
        """
        shapes = self._weights.shapes(trained=True)
        for stored_name, like in stored.items():
            name, _, key = stored_name.partition("/")
            if not key or name not in self._trained:  # It is a weight, or another stage's state.
                continue
            if like.shape == shapes[name]:
                yield name, key, torch.empty_like(self._trained[name], dtype=like.dtype)
            else:
                yield name, key, torch.empty_like(like, device="cpu")

    def _build(self, config: TrainConfig) -> list[optim.Optimizer]:
        hook, weights = self._hook, list(self._trained.values())
        offered = {
            "params": group_by_mesh(weights) if self._is_sharded else weights,
            "named_params": dict(self._trained),
        }
        offered = {name: x for name, x in offered.items() if name in hook.signature.names}
        optimizer = hook.call(lr=config.lr or 1.0, **offered)
        if not isinstance(optimizer, optim.Optimizer):
            kind = type(optimizer).__name__
            raise UserError(f"{hook.where} should return a torch.optim.Optimizer, not a {kind}.")
        try:
            inspect.signature(optimizer.step).bind()
        except TypeError as error:
            raise UserError(
                f"{hook.where} needs an argument for `step`, such as a closure that computes the "
                "loss again. Use an optimizer that needs only the gradient."
            ) from error
        if {x for group in optimizer.param_groups for x in group["params"]} != set(weights):
            raise UserError(f"{hook.where} should optimize all the weights that it is given.")
        return [optimizer]

    def _apply_gradients(self, lr: float) -> None:
        """Take an optimizer step at the scheduled learning rate `lr`.

        Each parameter group's rate is its initial rate times `lr` / `train.lr`.
        """
        for group, initial in zip(self._optimizer.param_groups, self._initial_lrs, strict=True):
            group["lr"] = lr * (initial / self._peak_lr)
        try:
            self._optimizer.step()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            # Some weights may have changed. The loop saves no checkpoint on a plain `UserError`.
            raise UserError(str(self._hook.failure(error))) from error


def _describe_options(group: dict[str, Any]) -> set[tuple[str, str]]:
    """Return the name and the `repr` of each of a parameter group's options, to detect a change."""
    return {(key, repr(value)) for key, value in group.items() if key not in ("params", "lr")}


def _without_shared_memory(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Clone each tensor that shares memory with another, since safetensors cannot save those."""
    owners: dict[int, str] = {}
    return {
        name: x if owners.setdefault(x.untyped_storage().data_ptr(), name) == name else x.clone()
        for name, x in tensors.items()
    }
