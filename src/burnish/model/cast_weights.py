"""Finds the weights that a forward pass uses only after they are cast to the compute dtype.

A sampler's copy of such a weight, or a frozen one, can be stored in that dtype without changing any
result. Autocast casts the weights of linear layers, and a sharded learner also casts its fused MoE
experts. Embeddings, norms, biases, MoE routers and LoRA adapters are always stored in float32.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model import hf_layers, lora, moe, multimodal


def find_layer_types(module: PreTrainedModel) -> dict[Tensor, set[type]]:
    """Return the types of the layers that use each `weight`, apart from routers and adapters.

    A tied weight can have several types, such as `nn.Embedding` and `nn.Linear`.
    """
    types: dict[Tensor, set[type]] = defaultdict(set)
    for name, weight in module.named_parameters(remove_duplicate=False):
        path, _, leaf = name.rpartition(".")
        if leaf == "weight" and ".lora_" not in name and not hf_layers.is_in_router(path):
            types[weight].add(type(module.get_submodule(path)))
    return dict(types)


def find_cast_weights(module: PreTrainedModel, sharded: bool) -> set[Tensor]:
    """Return the weights that a forward pass uses only after a cast to the compute dtype.

    `sharded` says whether the learner is sharded.
    """
    weights = {weight for weight, types in find_layer_types(module).items() if types == {nn.Linear}}
    for experts in moe.expert_modules(module) if sharded else ():
        weights.update(lora.get_base_layer(experts).parameters(recurse=False))
    # A frozen vision or audio tower is exported as it was loaded, so it must not be rounded.
    return weights.difference(multimodal.tower_parameters(module))


def choose_storage_dtypes(
    module: PreTrainedModel, dtype: torch.dtype, sharded: bool
) -> dict[str, torch.dtype]:
    """Return, by name, the dtype in which each weight can be stored if it is not trained."""
    cast = find_cast_weights(module, sharded)
    named = module.named_parameters(remove_duplicate=False)
    return {name: dtype if weight in cast else torch.float32 for name, weight in named}
