"""Running only some of a stock model's layers, through its own forward pass.

That pass still makes the masks and RoPE's tables, so no family needs code of its own.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model import hf_internals


class _Skipped(nn.Module):
    """Stands in a layer's place, so that not even its hooks run."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self)["_layer"] = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden


class _Reached(Exception):
    pass


def without_embedding(inputs: Mapping[str, Any], hidden: Tensor) -> dict[str, Any]:
    """For a pass that starts after the first layer. Only these embeddings' shape is read."""
    blank = hidden.new_zeros(()).expand(*inputs["input_ids"].shape, hidden.shape[-1])
    return {**inputs, "input_ids": None, "inputs_embeds": blank}


@contextmanager
def starting_at(
    module: PreTrainedModel, first: int, enter: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Within this, layer `first` is the first to run, on what `enter` makes of the embeddings."""
    stack = hf_internals.layer_stack(module)
    earlier = list(stack)[:first]
    try:
        for number, layer in enumerate(earlier):
            stack[number] = _Skipped(layer)
        with stack[first].register_forward_pre_hook(
            lambda _, given: (enter(given[0]), *given[1:]), prepend=True
        ):
            yield
    finally:
        for number, layer in enumerate(earlier):
            stack[number] = layer


def run_until(module: PreTrainedModel, stop: int, inputs: Mapping[str, Any]) -> Tensor:
    """The hidden states that would enter layer `stop`."""
    taken: list[Tensor] = []

    def take(_: nn.Module, __: object, output: Tensor) -> None:
        taken.append(output)
        raise _Reached

    try:
        with hf_internals.layer_stack(module)[stop - 1].register_forward_hook(take):
            module(**inputs)
    except _Reached:
        pass
    return taken.pop()
