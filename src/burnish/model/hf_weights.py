"""Helpers to watch a `transformers` model's weights load, cast them, and rename them for export."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from burnish.model import experts
from burnish.model.env_vars import environment_variable
from burnish.model.head import LogProbHead
from burnish.model.hf_layers import Forwards, linear_layers, override_forwards

LOADED = "_is_hf_initialized"
"""The attribute with which `from_pretrained` marks a parameter that has its values."""


@contextmanager
def watching_parameters(callback: Callable[[str, nn.Parameter], None]) -> Iterator[None]:
    """Within this context, call `callback(name, parameter)` as `from_pretrained` loads each one.

    The callback may replace the parameter's data before the next parameter is read. It is not
    called for meta tensors.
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


@contextmanager
def with_cast_weights(
    module: PreTrainedModel,
    head: LogProbHead,
    dtype: torch.dtype,
    copies: dict[Tensor, Tensor],
    prepacked: Collection[nn.Module],
) -> Iterator[LogProbHead]:
    """Temporarily replace the matmuls' weights with copies in `dtype`.

    Yields a `LogProbHead` whose weight is cast too. Without the copies, every decoding pass would
    cast the weights again. `copies` maps each weight to its copy. An existing copy is overwritten
    in place, so it keeps its address. The `prepacked` layers already have copies, and are left out.
    """

    def cast(weight: Tensor) -> Tensor:
        if weight.dtype != dtype and weight not in copies:
            copies[weight] = torch.empty_like(weight, dtype=dtype)
        return weight if weight.dtype == dtype else copies[weight].copy_(weight)

    layers = [x for x in linear_layers(module, types=(nn.Linear, Conv1D)) if x not in prepacked]
    output = module.get_output_embeddings()
    skipped: Forwards = {}
    if head.weight is not None:  # Then `run_to_head` gives the stock output layer no rows.
        width = len(head.weight)
        skipped[output] = lambda x: x.new_empty(*x.shape[:-1], width)
        if output not in prepacked:
            head = replace(head, weight=cast(head.weight))
    elif type(output) is nn.Linear:
        layers.append(output)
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
