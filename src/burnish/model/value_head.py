"""A language model with a value head in place of its output layer: a critic, or a reward model."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from burnish.errors import UserError
from burnish.model.head import LogProbHead
from burnish.model.network import Network
from burnish.types import Scores

_NAME = "score"
"""As the classifiers of `transformers` call theirs."""


@dataclass(frozen=True)
class ValueHead(LogProbHead):
    def score(self, features: Tensor, *_: Any, **__: Any) -> Scores:
        """In float32 even under autocast: a margin is a small difference of two values."""
        assert self.weight is not None
        values = (features.float() * self.weight).sum(-1)
        values = values if self.bias is None else values + self.bias
        return Scores(values, torch.zeros_like(values))


def add_value_layer(module: PreTrainedModel, bias: bool) -> nn.Linear:
    """It starts at 0, so that a critic adds no noise before it has learnt anything."""
    output = module.get_output_embeddings()
    layer = nn.utils.skip_init(nn.Linear, output.in_features, 1, bias, device=module.device)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    if output.weight is not module.get_input_embeddings().weight:
        output.requires_grad_(False)
    module.add_module(_NAME, layer)
    return layer


def with_value_head(network: Network, bias: bool) -> Network:
    """This changes the network's module."""
    if network.head.weight is None:
        raise UserError("This model's output layer is of a kind that a value head cannot replace.")
    layer = add_value_layer(network.module, bias)
    return replace(network, head=ValueHead(layer.weight, layer.bias))


def critic_of(policy: Network) -> Network:
    """A copy, which shares whatever the policy has frozen."""
    frozen = {id(p): p for p in policy.module.parameters() if not p.requires_grad}
    return with_value_head(copy.deepcopy(policy, frozen), bias=True)


def head_layer(network: Network) -> nn.Linear:
    """The layer whose parameters the network's head holds."""
    module = network.module
    valued = isinstance(network.head, ValueHead)
    return getattr(module, _NAME) if valued else module.get_output_embeddings()


def as_classifier(module: PreTrainedModel) -> PreTrainedModel:
    """A reward model as the stock class for one, holding the same tensors."""
    config = copy.deepcopy(module.config)
    config.num_labels = 1
    try:
        with torch.device("meta"):
            made = AutoModelForSequenceClassification.from_config(
                config, attn_implementation="eager"
            )
    except ValueError:
        made = None
    if made is None or {name for name, _ in made.named_children()} != {
        made.base_model_prefix,
        _NAME,
    }:
        raise UserError(
            f"`reward_model`: transformers has no plain classifier for {type(module).__name__}, so "
            "nothing could load the result. Start from a model of another family."
        )
    setattr(made, made.base_model_prefix, module.base_model)
    setattr(made, _NAME, getattr(module, _NAME))
    return made
