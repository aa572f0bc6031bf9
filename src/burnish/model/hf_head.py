"""Separates a `transformers` model from its output layer, which `LogProbHead` replaces."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model.frozen_layers import HalfLinear
from burnish.model.head import LogProbHead

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""The names that models and versions of `transformers` give to the cache argument."""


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
