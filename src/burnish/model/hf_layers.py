"""Finds the layers of a `transformers` model, and temporarily wraps, replaces or skips them.

This and the other `hf_` modules rely on conventions that all model families follow. None of it is
per family. The model's own forward pass always runs, so it builds the masks and the RoPE tables
itself, even when a pipeline stage skips some of its layers.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.model.head import LogProbHead

Forwards = dict[nn.Module, Callable[..., Any]]
"""Replacement `forward` functions, by module."""
LayerScope = Callable[[nn.Module], AbstractContextManager[object]]
"""A function that takes a decoder layer, and returns a context manager to run that layer in. The
context is entered again when activation checkpointing recomputes the layer."""
_ROUTER_NAMES = {"gate", "router"}


def text_model(module: PreTrainedModel) -> PreTrainedModel:
    """Return the language model inside a multimodal model, or a text-only model itself."""
    config_class = type(module.config.get_text_config())
    models = (m for m in module.modules() if isinstance(m, PreTrainedModel))
    return next((m for m in models if type(m.config) is config_class), module)


def decoder_layers(module: PreTrainedModel, with_towers: bool = False) -> list[nn.Module]:
    """Return the text model's layers. With `with_towers`, add any vision or audio tower's."""
    parts = (module if with_towers else text_model(module)).modules()
    return [layer for layer in parts if isinstance(layer, GradientCheckpointingLayer)]


def layer_stack(module: PreTrainedModel) -> nn.ModuleList:
    """Return the list of decoder layers that the model's forward pass iterates over."""
    lists = (m for m in text_model(module).modules() if isinstance(m, nn.ModuleList))
    stacks = (m for m in lists if any(isinstance(x, GradientCheckpointingLayer) for x in m))
    return max(stacks, key=len, default=nn.ModuleList())


def find_distinct_layers(module: PreTrainedModel) -> set[int]:
    """Return the index of the first decoder layer of each kind.

    Two layers are of one kind if they have the same attention type, weight names and weight shapes.
    """
    types = getattr(module.config.get_text_config(), "layer_types", None) or []
    kinds = [
        (types[n : n + 1], [(name, p.shape) for name, p in layer.named_parameters()])
        for n, layer in enumerate(layer_stack(module))
    ]
    return set(map(kinds.index, kinds))


@contextmanager
def first_layers_only(module: PreTrainedModel) -> Iterator[None]:
    """Temporarily keep only the model's first layers: at least two, and one of each layer type."""
    stack, kept = layer_stack(module), max(1, *find_distinct_layers(module), 0) + 1
    rest = list(stack)[kept:]
    del stack[kept:]
    try:
        yield
    finally:
        stack.extend(rest)


def linear_layers(
    module: PreTrainedModel,
    head: LogProbHead | None = None,
    types: Collection[type] = (nn.Linear,),
) -> list[nn.Linear]:
    """Return the text model's layers that have exactly one of these `types`.

    The output layer is included if `head` has a weight. MoE routers are left out, because they run
    in float32 whatever the compute dtype is.
    """
    output = module.get_output_embeddings()
    named = text_model(module).named_modules()
    layers: list[Any] = [x for path, x in named if x is not output and not is_in_router(path)]
    if head and head.weight is not None:
        layers.append(output)
    return [layer for layer in layers if type(layer) in types]


def is_in_router(path: str) -> bool:
    """Return whether the module with this dotted name is an MoE router, or a part of one."""
    return not _ROUTER_NAMES.isdisjoint(path.split("."))


@contextmanager
def running_layers(
    module: PreTrainedModel,
    recompute: bool,
    compiled: bool = False,
    layer_scope: LayerScope | None = None,
) -> Iterator[None]:
    """Change how the decoder layers run within this context.

    `recompute` turns on activation checkpointing, `compiled` applies `torch.compile`, and
    `layer_scope` gives a context to run each layer in. The gradient checkpointing of `transformers`
    is not used, because it needs training mode, which would enable dropout.
    """

    def forward(layer: nn.Module) -> Callable[..., Any]:
        run = partial(_compiled(type(layer).forward), layer) if compiled else layer.forward
        run = partial(_run_in_scope, partial(layer_scope, layer), run) if layer_scope else run
        return partial(checkpoint, run, use_reentrant=False) if recompute else run

    layers = decoder_layers(module) if recompute or compiled or layer_scope else []
    with ExitStack() as stack:
        if compiled:
            # Raise the limit, since training, scoring and decoding each recompile every wrapper
            # function in `transformers`.
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=64))
            stack.enter_context(torch._functorch.config.patch(backward_pass_autocast="off"))
        stack.enter_context(override_forwards({layer: forward(layer) for layer in layers}))
        yield


def _run_in_scope(context: Callable[[], Any], run: Any, *args: Any, **kwargs: Any) -> Any:
    with context():
        return run(*args, **kwargs)


@cache
def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a layer class's `forward` once, for all its instances and all sequence lengths."""
    return torch.compile(forward, dynamic=True)


@contextmanager
def override_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Temporarily replace each module's `forward` with the given function."""
    try:
        for layer, forward in forwards.items():
            vars(layer)["forward"] = forward
        yield
    finally:
        for layer in forwards:
            vars(layer).pop("forward", None)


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
    """Temporarily start the model at layer `first`, whose input becomes `enter(embeddings)`."""
    stack = layer_stack(module)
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

    with suppress(_StopForward), layer_stack(module)[stop - 1].register_forward_hook(capture):
        module(**inputs)
    return captured.pop()


def run_to_text_model(module: PreTrainedModel, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Run a multimodal model until it calls its text model, and return that call's arguments."""
    captured: dict[str, Any] = {}

    def capture(_: nn.Module, __: object, arguments: dict[str, Any]) -> None:
        captured.update(arguments)
        raise _StopForward

    hook = text_model(module).register_forward_pre_hook(capture, with_kwargs=True)
    with suppress(_StopForward), hook:
        module(**inputs)
    return captured


def find_hidden_matrices(module: PreTrainedModel) -> list[nn.Parameter]:
    """Return the trained matrices, except those of embeddings, the LM head and a value head."""
    embeddings = [layer for layer in module.modules() if isinstance(layer, nn.Embedding)]
    ends = (*embeddings, module.get_input_embeddings(), module.get_output_embeddings())
    outer = {weight for layer in ends for weight in layer.parameters()}
    matrices = (x for x in module.parameters() if x.requires_grad and x.dim() == 2)
    return [x for x in matrices if x not in outer and len(x) > 1]
