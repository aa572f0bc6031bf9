"""Running a range of a model's decoder layers, as a pipeline stage does.

The model's own forward pass still builds the masks and the RoPE tables, so no model family needs
code of its own.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model import hf_internals


class _Skipped(nn.Module):
    """An identity layer that replaces a skipped one, so that not even that layer's hooks run."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self)["_layer"] = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_layer"], name)

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden


class _StopForward(Exception):
    """Raised by a hook to end the forward pass early."""


def without_embedding(inputs: Mapping[str, Any], hidden: Tensor) -> dict[str, Any]:
    """Replace the token ids in `inputs` with dummy embeddings, for a pass that skips layer 0.

    Only the shape of those embeddings is used.
    """
    blank = hidden.new_zeros(()).expand(*inputs["input_ids"].shape, hidden.shape[-1])
    return {**inputs, "input_ids": None, "inputs_embeds": blank}


@contextmanager
def starting_at(
    module: PreTrainedModel, first: int, enter: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Temporarily skip the layers before `first`, whose input becomes `enter(embeddings)`."""
    stack = hf_internals.layer_stack(module)
    earlier = list(stack)[:first]
    try:
        for index, layer in enumerate(earlier):
            stack[index] = _Skipped(layer)
        with stack[first].register_forward_pre_hook(
            lambda _, args: (enter(args[0]), *args[1:]), prepend=True
        ):
            yield
    finally:
        for index, layer in enumerate(earlier):
            stack[index] = layer


def run_until(module: PreTrainedModel, stop: int, inputs: Mapping[str, Any]) -> Tensor:
    """Run the model up to layer `stop`, and return the hidden states that would enter it."""
    captured: list[Tensor] = []

    def capture(_: nn.Module, __: object, output: Tensor) -> None:
        captured.append(output)
        raise _StopForward

    try:
        with hf_internals.layer_stack(module)[stop - 1].register_forward_hook(capture):
            module(**inputs)
    except _StopForward:
        pass
    return captured.pop()
