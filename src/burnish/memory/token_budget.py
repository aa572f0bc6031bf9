"""How many tokens fit in memory, from what a few are measured to cost."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.errors import UserError
from burnish.memory import accounting
from burnish.model import hf_internals
from burnish.model.decoder import SharedDecoder
from burnish.model.device import available_memory
from burnish.model.kv_cache import CacheCapacity
from burnish.model.network import Network
from burnish.model.prefix_tree import build_tree

log = logging.getLogger(__name__)

_PROBE_TOKENS = 8


@dataclass(frozen=True)
class TokenBudget:
    """In tokens. Sampling and training take turns, so each may use all that is spare."""

    cache: int
    activations: int
    recomputed_activations: int
    tape: int = 0
    """This one stands beside the others."""

    @property
    def activation_cache(self) -> int:
        return self.tape


def measure_token_budget(
    network: Network,
    copies: float,
    step_tokens: int = 0,
    tape_tokens: int | None = None,
    casts: float = 1,
    neighbours: int = 1,
    probing: Callable[[PreTrainedModel], AbstractContextManager[object]] = nullcontext,
) -> TokenBudget:
    """`copies` is how many float32 values stay resident for each parameter. `casts` is how many
    do in the type that is computed in.

    The tape holds no more than `step_tokens`. Without `tape_tokens`, it may take a third of what
    is spare. A CPU's memory is divided among `neighbours`. Passes are run while `probing`, which
    may leave out layers.
    """
    network = replace(network, kernels=replace(network.kernels, compiled=False, capture=None))
    parameters = sum(parameter.numel() for parameter in network.module.parameters())
    cast = casts * accounting.cast_bytes_per_parameter(network.dtype.itemsize)
    resident, total = parameters * (4 * copies + cast), available_memory(network.device)
    total //= neighbours if network.device.type == "cpu" else 1
    usable = accounting.usable_bytes(total, network.device.type)
    if resident > usable:
        log.warning(
            "Weights, gradients and the optimizer's state take %.1f GB, and the device has %.1f. "
            "Expect to run out of memory: a smaller model, or more ranks, would fit.",
            resident / 1e9,
            total / 1e9,
        )
    left, each = max(usable - resident, 0), _tape_bytes(network)
    usual = accounting.tokens_that_fit(accounting.default_activation_cache_bytes(left), each)
    tape = min(step_tokens, usual if tape_tokens is None else tape_tokens)
    if tape * each > left:
        raise UserError(
            f"`rollout.reuse_tokens` would take {tape * each / 1e9:.1f} GB, and {left / 1e9:.1f} "
            "are spare. Lower it, or leave it null."
        )
    spare = accounting.spare_bytes(left - tape * each)

    layers = _depth(network)
    with probing(network.module):
        scale = layers / _depth(network)
        kept, inputs = (scale * _activation_bytes(network, again) for again in (False, True))
        cached = _cache_bytes(network) * (scale if network.shared else 1)
    one_layer = kept / layers
    stored = accounting.peak_activation_bytes(kept, one_layer, recompute=False)
    recomputed = accounting.peak_activation_bytes(inputs, one_layer, recompute=True)
    return TokenBudget(
        cache=accounting.tokens_that_fit(spare, cached),
        activations=accounting.tokens_that_fit(spare, stored),
        recomputed_activations=accounting.tokens_that_fit(spare, recomputed),
        tape=tape,
    )


def _depth(network: Network) -> int:
    return max(1, len(hf_internals.decoder_layers(network.module)))


def _tape_bytes(network: Network) -> int:
    return max(
        1, sum(4 * m.out_features for m in hf_internals.linear_layers(network.module, network.head))
    )


def _activation_bytes(network: Network, recompute: bool) -> float:
    """What one more token leaves for the backward pass. The difference cancels the weights."""
    short, long = (_saved_bytes(network, n * _PROBE_TOKENS, recompute) for n in (1, 2))
    return max(1, long - short) / _PROBE_TOKENS


def _saved_bytes(network: Network, tokens: int, recompute: bool) -> int:
    storages: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0))
    with torch.enable_grad(), network.computing(), hooks:
        network.features(build_tree([(1,) * tokens]), recompute)
    return sum(storage.nbytes() for storage in storages.values())


@torch.no_grad()
def _cache_bytes(network: Network) -> int:
    if not network.shared:  # an estimate: a key and a value of full width in every layer
        config = network.module.config.get_text_config()
        return 2 * config.hidden_size * config.num_hidden_layers * network.dtype.itemsize
    decoder = SharedDecoder(network, CacheCapacity(1, 1, 1, 1, 1))
    with network.computing():
        decoder.prefill({0: (1,)})
    return sum(store[:, 0].nbytes for layer in decoder.cache.layers for store in layer)
