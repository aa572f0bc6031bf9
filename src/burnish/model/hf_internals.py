"""The code that depends on `transformers` internals: attention, layers, LM head and config.

Everything here relies on conventions that all model families follow. None of it is per family. The
model's own forward pass always runs, so it builds the masks and the RoPE tables itself, even when a
pipeline stage skips some of its layers.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.masking_utils import causal_mask_function
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from burnish.model import experts
from burnish.model.attention import AttentionLayout, AttentionMaskRule, AttentionSpec
from burnish.model.environment import environment_variable
from burnish.model.frozen_layers import HalfLinear
from burnish.model.head import LogProbHead

Forwards = dict[nn.Module, Callable[..., Any]]
"""Replacement `forward` functions, by module."""
Within = Callable[[nn.Module], AbstractContextManager[object]]
"""Returns the context in which a decoder layer runs, also when it is recomputed."""

OUR_ATTENTION = "burnish"
LOADED = "_is_hf_initialized"
"""The attribute with which `from_pretrained` marks a parameter that has its values."""
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""The names that models and versions of `transformers` give to the cache argument."""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: AttentionMaskRule,
    *,
    burnish_layout: AttentionLayout,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The attention function that we register with `transformers`. It calls `burnish_layout`.

    The layout is an argument, because a global would be stale when a layer is recomputed.
    """
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    layer = AttentionSpec(attention_mask, scale, softcap, s_aux)
    # Under autocast, RoPE leaves queries and keys in float32 and values in bfloat16.
    query, key = query.to(value.dtype), key.to(value.dtype)
    out = burnish_layout.attend(query, key, value, layer)
    return out.transpose(1, 2).contiguous(), None


def _mask(*, mask_function: Any, **_: Any) -> AttentionMaskRule:
    """The mask builder that we register. It passes the model's mask function to `_attention`.

    Layers also pass a `sliding_window` argument, but it is unreliable because some leave it out.
    """

    def sees(queries: Tensor, keys: Tensor) -> Tensor:
        first = queries.new_zeros(1)
        return mask_function(first, first, queries, keys)

    return AttentionMaskRule(sees, causal=mask_function is causal_mask_function)


AttentionInterface.register(OUR_ATTENTION, _attention)
AttentionMaskInterface.register(OUR_ATTENTION, _mask)


def packed_inputs(
    tokens: Tensor, positions: Tensor, layout: AttentionLayout, is_hybrid: bool = False
) -> dict[str, Any]:
    """Return the model's keyword arguments for one packed row of tokens."""
    mask = torch.ones_like(tokens, dtype=torch.bool)
    return {
        "input_ids": tokens[None],
        "position_ids": positions[None],
        # Without a mask, `transformers` would infer sequence boundaries from the positions. A
        # hybrid model would look for padding in a 2-D mask, which waits for the GPU.
        "attention_mask": mask if is_hybrid else mask[None],
        "use_cache": False,
        "burnish_layout": layout,
    }


def run_to_head(
    module: PreTrainedModel, head: LogProbHead, inputs: Mapping[str, Any]
) -> tuple[Tensor, dict[str, Any]]:
    """Run the model up to its output layer.

    Returns the features [batch, tokens, hidden], and the stock KV cache keyed by its argument name.
    The model's own output layer receives zero rows, so it computes no logits.
    """
    captured: list[Tensor] = []

    def capture_input(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        captured.append(arguments[0])
        return arguments[0][:, :0]

    if head.weight is None:
        output = module(**inputs)
        captured.append(output.logits)
    else:
        with module.get_output_embeddings().register_forward_pre_hook(capture_input):
            output = module(**inputs)
    return captured[0], {name: output[name] for name in CACHE_NAMES if name in output.keys()}  # noqa: SIM118


def measure_head(module: PreTrainedModel) -> LogProbHead:
    """Build the model's `LogProbHead`, measuring its logit scale and softcap with known inputs.

    If the model does anything else to its logits, the head has no weight and uses the stock logits.
    """
    layer = module.get_output_embeddings()
    if type(layer) not in (nn.Linear, HalfLinear):
        return LogProbHead()
    small, huge = 2.0**-20, 2.0**40
    known = torch.tensor([small, huge, -30.0, -1.0, 0.0, 3.0, 100.0], device=module.device)
    logits_in = known[None, :, None].expand(-1, -1, layer.out_features).clone()
    with torch.no_grad(), layer.register_forward_hook(lambda *_: logits_in):
        tokens = torch.zeros(1, len(known), dtype=torch.long, device=module.device)
        logits_out = module(input_ids=tokens, use_cache=False).logits
    scale, limit = logits_out[0, 0, 0].item() / small, logits_out[0, 1, 0].item()
    softcap = limit if limit < scale * huge / 2 else None
    identity = known.new_ones(layer.out_features, 1)
    expected = LogProbHead(identity, None, scale, softcap).logits(known[:, None])
    if logits_out[0].shape != expected.shape or not logits_out[0].allclose(expected):
        return LogProbHead()
    weight = layer.stored if isinstance(layer, HalfLinear) else layer.weight
    return LogProbHead(weight, layer.bias, scale, softcap)


def set_attention(module: PreTrainedModel, name: str) -> None:
    """Set the attention implementation. Raises `NotImplementedError` if the model cannot."""
    if not module._can_set_attn_implementation():
        raise NotImplementedError("it does not use the attention interface")
    module.set_attn_implementation(name)


def use_stock_attention(module: PreTrainedModel) -> None:
    """Select SDPA attention, unless the model lacks it or has a softcap, which SDPA ignores."""
    if module._can_set_attn_implementation():
        capped = getattr(module.config.get_text_config(), "attn_logit_softcapping", None)
        set_attention(module, "sdpa" if module._supports_sdpa and not capped else "eager")


@contextmanager
def stock_text_attention(module: PreTrainedModel) -> Iterator[None]:
    """Temporarily give the text model eager attention, which is the reference, in place of ours."""
    set_attention(text_model(module), "eager")
    try:
        yield
    finally:
        set_attention(text_model(module), OUR_ATTENTION)


def text_model(module: PreTrainedModel) -> PreTrainedModel:
    """Return the part of a multimodal model that has the text config, or else the whole model."""
    config_class = type(module.config.get_text_config())
    models = (m for m in module.modules() if isinstance(m, PreTrainedModel))
    return next((m for m in models if type(m.config) is config_class), module)


def decoder_layers(module: PreTrainedModel, with_towers: bool = False) -> list[nn.Module]:
    """Return the text model's layers and, `with_towers`, those of any vision or audio tower."""
    parts = (module if with_towers else text_model(module)).modules()
    return [layer for layer in parts if isinstance(layer, GradientCheckpointingLayer)]


def layer_stack(module: PreTrainedModel) -> nn.ModuleList:
    """Return the list of decoder layers that the model's forward pass iterates over."""
    lists = (m for m in text_model(module).modules() if isinstance(m, nn.ModuleList))
    stacks = (m for m in lists if any(isinstance(x, GradientCheckpointingLayer) for x in m))
    return max(stacks, key=len, default=nn.ModuleList())


def find_distinct_layers(module: PreTrainedModel) -> set[int]:
    """Return the indices of the first layers with each attention type and set of weight shapes."""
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


@contextmanager
def watching_parameters(callback: Callable[[str, nn.Parameter], None]) -> Iterator[None]:
    """Call `callback` with each parameter and its name, as `from_pretrained` sets it in a model.

    It may replace the parameter's data before the next one is read. Meta tensors are left out.
    """
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}

    def record_parent(parent: nn.Module, name: str, child: nn.Module) -> None:
        parents[child] = parent, name

    def path(owner: nn.Module) -> list[str]:
        return [*path(parents[owner][0]), parents[owner][1]] if owner in parents else []

    def report(owner: nn.Module, name: str, weight: nn.Parameter) -> None:
        if not weight.is_meta:
            callback(".".join([*path(owner), name]), weight)

    with (
        # Without this, loader threads read ahead, and may hold the whole model in memory.
        environment_variable("HF_DEACTIVATE_ASYNC_LOAD", "1"),
        modules.register_module_module_registration_hook(record_parent),
        modules.register_module_parameter_registration_hook(report),
    ):
        yield


def is_loaded(weight: nn.Parameter) -> bool:
    """Return whether `from_pretrained` has read the parameter from a file."""
    return getattr(weight, LOADED, False)


def to_checkpoint_names(module: PreTrainedModel, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Convert `weights` to the names and layout of `save_pretrained`, which engines expect."""
    return revert_weight_conversion(module, weights)


def linear_layers(module: PreTrainedModel, head: LogProbHead | None = None) -> list[nn.Linear]:
    """Return the text model's `nn.Linear` layers, with the output layer if `head` has a weight."""
    excluded = None if head and head.weight is not None else module.get_output_embeddings()
    return [m for m in _text_modules(module) if type(m) is nn.Linear and m is not excluded]


def _text_modules(module: PreTrainedModel) -> list[Any]:
    """Return the modules of the text model, and the output layer."""
    return list(dict.fromkeys([*text_model(module).modules(), module.get_output_embeddings()]))


@contextmanager
def running_layers(
    module: PreTrainedModel, recompute: bool, compiled: bool = False, within: Within | None = None
) -> Iterator[None]:
    """Within this context, run decoder layers with activation checkpointing, compiled, or wrapped.

    The gradient checkpointing of `transformers` needs training mode, which would enable dropout.
    """

    def forward(layer: nn.Module) -> Callable[..., Any]:
        run = partial(_compiled(type(layer).forward), layer) if compiled else layer.forward
        run = partial(_run_within, partial(within, layer), run) if within else run
        return partial(checkpoint, run, use_reentrant=False) if recompute else run

    layers = decoder_layers(module) if recompute or compiled or within else []
    with ExitStack() as stack:
        if compiled:
            # Training, scoring and decoding each recompile every wrapper in `transformers`.
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=64))
            stack.enter_context(torch._functorch.config.patch(backward_pass_autocast="off"))
        stack.enter_context(override_forwards({layer: forward(layer) for layer in layers}))
        yield


def _run_within(context: Callable[[], Any], run: Any, *args: Any, **kwargs: Any) -> Any:
    with context():
        return run(*args, **kwargs)


@cache
def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a layer class's `forward` once, for all its instances and all sequence lengths."""
    return torch.compile(forward, dynamic=True)


@contextmanager
def with_cast_weights(
    module: PreTrainedModel, head: LogProbHead, dtype: torch.dtype, copies: dict[Tensor, Tensor]
) -> Iterator[LogProbHead]:
    """Temporarily replace the matmuls' weights with copies in `dtype`. Yields the cast head.

    Otherwise they would be cast again in every decoding pass. They are stored in `copies`, by
    weight, and those that are already there keep their addresses.
    """

    def cast(weight: Tensor) -> Tensor:
        if weight.dtype != dtype and weight not in copies:
            copies[weight] = torch.empty_like(weight, dtype=dtype)
        return weight if weight.dtype == dtype else copies[weight].copy_(weight)

    layers = [m for m in _text_modules(module) if type(m) in (nn.Linear, Conv1D)]
    skipped: Forwards = {}
    if head.weight is not None:  # Then `run_to_head` gives the stock output layer no rows.
        output, width = module.get_output_embeddings(), len(head.weight)
        layers = [layer for layer in layers if layer is not output]
        skipped[output] = lambda x: x.new_empty(*x.shape[:-1], width)
        head = replace(head, weight=cast(head.weight))
    places = [*((layer, "weight") for layer in layers), *experts.find_cast_matrices(module)]
    masters = {place: getattr(*place) for place in places}
    try:
        for place, master in masters.items():
            setattr(*place, nn.Parameter(cast(master), requires_grad=False))
        with override_forwards(skipped):
            yield head
    finally:
        for place, master in masters.items():
            setattr(*place, master)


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


def context_length(architecture: Any) -> int | None:
    """Return the model's context length, including RoPE scaling, or None if it has no limit."""
    stated = getattr(architecture.get_text_config(), "max_position_embeddings", None)
    if not stated:
        return None
    scaled = (
        (rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)
        for rope in _ropes(architecture)
        if rope["rope_type"] in ("dynamic", "yarn")
    )
    return int(max([stated, *scaled]))


def rope_switch_length(module: PreTrainedModel) -> int | None:
    """Return the length above which RoPE's frequencies depend on the input's length, or None.

    Only dynamic RoPE and LongRoPE have such a length.
    """
    stated = getattr(module.config.get_text_config(), "max_position_embeddings", 0)
    lengths = [
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else stated
        for rope in _ropes(module.config)
        if rope["rope_type"] in ("dynamic", "longrope")
    ]
    return min(lengths, default=None)


def scales_by_row_index(module: PreTrainedModel) -> bool:
    """Return whether the model scales queries by their index in the input, as Llama 4 can.

    Packing would change that index, and only long rows would reveal the error.
    """
    return bool(getattr(module.config.get_text_config(), "attn_temperature_tuning", False))


def compresses_keys(module: PreTrainedModel) -> bool:
    """Return whether attention pools runs of tokens into one key, as DeepSeek-V4's does.

    In a packed row, those runs would cross from one sequence into the next.
    """
    kinds = getattr(module.config.get_text_config(), "layer_types", None) or ()
    return any("compressed" in kind for kind in kinds)


def _ropes(architecture: Any) -> list[dict[str, Any]]:
    """Return the RoPE parameters: one set, or one for each layer type."""
    found = getattr(architecture.get_text_config(), "rope_parameters", None) or {}
    return [r for r in (found, *found.values()) if isinstance(r, dict) and "rope_type" in r]
