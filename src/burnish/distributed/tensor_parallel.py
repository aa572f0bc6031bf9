"""Tensor parallelism, by the model's own `tp_plan`, and sequence parallelism within it.

A column-wise layer has some of the outputs, and the row-wise layer after it takes just those. So a
block needs one sum. The modules stay as they are, with smaller weights, and hooks do the rest.
"""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.distributed.collectives import ParallelAxis
from burnish.model import lora, moe_experts

_DIMS = {"colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}
_WHOLE = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
"""Their gradients are added up, like those of all weights that are not cut."""


def obstacles(module: PreTrainedModel, ranks: int) -> Iterator[str]:
    """Why so many ranks cannot share its layers."""
    planned, config = _planned(module), module.config.get_text_config()
    if not planned:
        yield f"{type(module).__name__} has no `tp_plan`"
    for name, style in planned.items():
        layer = _find(module, name)
        if style not in _DIMS or type(layer) is not nn.Linear:
            yield f"its `tp_plan` has `{style}` for `{name}`, which Burnish cannot apply"
            return
    if "colwise" in planned.values():
        for key in ("num_key_value_heads", "num_attention_heads"):
            if (count := getattr(config, key, None)) and count % ranks:
                yield f"it must divide the model's `{key}`, which is {count}"
    for name, style in planned.items():
        if (width := _find(module, name).weight.shape[_DIMS[style]]) % ranks:
            yield f"it must divide the {width} features of `{name}`"


def cuts(module: PreTrainedModel) -> dict[Tensor, int]:
    """The dimension along which each weight is cut. An adapter follows its layer."""
    found: dict[Tensor, int] = {}
    for name, style in _planned(module).items():
        dim, layer = _DIMS[style], _find(module, name)
        base = lora.base_of(layer)
        weights = [base.weight, *lora.factors(layer, "BA"[dim])]
        weights += [base.bias] if dim == 0 and base.bias is not None else []
        found |= dict.fromkeys(weights, dim)
    return found


def connect(module: PreTrainedModel, axis: ParallelAxis, sequence: bool = False) -> None:
    """With `sequence`, a rank has only its own tokens outside the blocks."""
    blocks: set[nn.Module] = set()
    for name, style in _planned(module).items():
        layer = _find(module, name)
        if style == "colwise_gather_output":
            layer.register_forward_hook(lambda _, __, out: axis.gather(out, -1))
        if style == "rowwise_split_input":
            layer.register_forward_pre_hook(lambda _, given: axis.own(given[0], -1))
        if _DIMS[style] == 1:
            layer.register_forward_hook(partial(_add_up, axis, sequence))
            blocks.add(_find(module, name.rpartition(".")[0]))
    for block in blocks if sequence else ():
        block.register_forward_pre_hook(partial(_gather_tokens, axis), with_kwargs=True)


def _add_up(axis: ParallelAxis, sequence: bool, layer: nn.Module, _: object, out: Tensor) -> Tensor:
    total = axis.sum_own(out, -2) if sequence else axis.sum(out)
    bias = lora.base_of(layer).bias  # every rank has added it
    return total if bias is None else total - (axis.size - 1) * bias.to(total.dtype)


def _gather_tokens(
    axis: ParallelAxis, _: nn.Module, given: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if given:
        return (axis.gather(given[0], -2), *given[1:]), named
    return given, named | {"hidden_states": axis.gather(named["hidden_states"], -2)}


def _planned(module: PreTrainedModel) -> dict[str, str]:
    """The style of each part that the plan cuts, by name. Experts have an axis of their own."""
    plan, body = module.config.get_text_config().base_model_tp_plan or {}, module.base_model
    routed = {
        x for bank in moe_experts.banks(module) for x in (*bank.modules(), *bank.parameters())
    }
    return {
        name: style
        for name, part in (*body.named_modules(), *body.named_parameters())
        if (style := plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)))
        and style not in _WHOLE
        and part not in routed
    }


def _find(module: PreTrainedModel, name: str) -> Any:
    found = module.base_model
    for step in name.split("."):
        found = getattr(found, step)
    return found
