"""Critics and reward models: a language model with a scalar head in place of its LM head."""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from burnish.errors import UserError
from burnish.model.head import LogProbHead
from burnish.model.multimodal import VALUE_HEAD
from burnish.model.network import Network
from burnish.types import Scores


@dataclass(frozen=True)
class ValueHead(LogProbHead):
    """A head that outputs one value per token, in the `logprob` field of its scores."""

    def score(self, features: Tensor, *_: Any, **__: Any) -> Scores:
        """Compute values in float32 even under autocast, as reward margins are small."""
        assert self.weight is not None
        values = (features.float() * self.weight).sum(-1)
        values = values if self.bias is None else values + self.bias
        return Scores(values, torch.zeros_like(values))


def add_value_layer(module: PreTrainedModel, bias: bool) -> nn.Linear:
    """Add a linear value layer to `module`, and freeze the LM head unless it is tied.

    The layer starts at zero, so that a critic adds no noise before it has learned anything.
    """
    output = module.get_output_embeddings()
    layer = nn.utils.skip_init(nn.Linear, output.in_features, 1, bias, device=module.device)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    if output.weight is not module.get_input_embeddings().weight:
        output.requires_grad_(False)
    module.add_module(VALUE_HEAD, layer)
    return layer


def with_value_head(network: Network, bias: bool) -> Network:
    """Return `network` with a new value head. This modifies its module in place."""
    if network.head.weight is None:
        raise UserError(
            f"Cannot add a value head to {type(network.module).__name__}, because its output layer "
            "is not a plain linear layer. Use a model of another family."
        )
    layer = add_value_layer(network.module, bias)
    return replace(network, head=ValueHead(layer.weight, layer.bias))


def build_critic(policy: Network) -> Network:
    """Return a copy of `policy` with a value head. The two share any frozen weights."""
    frozen = {id(p): p for p in policy.module.parameters() if not p.requires_grad}
    return with_value_head(copy.deepcopy(policy, frozen), bias=True)


def head_layer(network: Network) -> nn.Linear:
    """Return the layer that owns the parameters of the network's head."""
    module = network.module
    has_value_head = isinstance(network.head, ValueHead)
    return getattr(module, VALUE_HEAD) if has_value_head else module.get_output_embeddings()


def as_classifier(module: PreTrainedModel) -> PreTrainedModel:
    """Wrap a reward model in its stock sequence classification class, sharing its tensors."""
    config = copy.deepcopy(module.config)
    config.num_labels = 1
    build, classifier = AutoModelForSequenceClassification.from_config, None
    with suppress(ValueError), torch.device("meta"):
        classifier = build(config, attn_implementation="eager")
    children = {name for name, _ in classifier.named_children()} if classifier else None
    if classifier is None or children != {classifier.base_model_prefix, VALUE_HEAD}:
        raise UserError(
            f"`reward_model`: transformers has no plain classifier for {type(module).__name__}, so "
            "nothing could load the result. Start from a model of another family."
        )
    setattr(classifier, classifier.base_model_prefix, module.base_model)
    setattr(classifier, VALUE_HEAD, getattr(module, VALUE_HEAD))
    return classifier
