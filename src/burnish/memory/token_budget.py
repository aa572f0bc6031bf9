"""Token budgets for the KV cache and for micro-batches, measured with short forward passes."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.memory import accounting
from burnish.memory.cache_size import CacheSize
from burnish.model import frozen, hf_layers, mixers
from burnish.model.device import available_memory
from burnish.model.kv_cache import KVCache, TokenSpan, build_metadata
from burnish.model.network import Network
from burnish.model.paged_attention import PagedLayout
from burnish.model.prefix_tree import build_tree

log = logging.getLogger(__name__)

_PROBE_TOKENS = 8
_SATURATING_TOKENS = {"cpu": 2048, "cuda": 16384}
"""The micro-batch size to aim for. Matrix multiplications reach full speed well below it."""
_MIN_USEFUL_TOKENS = 2048
"""The sampler's weights are kept during training only if a micro-batch can still hold this many
tokens."""
_MICRO_BATCHES_PER_STAGE = 4


@dataclass(frozen=True)
class TokenBudget:
    """Token budgets for the KV cache and for one micro-batch, derived from spare memory.

    Sampling and training take turns, so each of them may use all of the spare memory.
    """

    cache: int
    """The size of the KV cache."""
    activations: int
    """The largest micro-batch without activation checkpointing."""
    recomputed_activations: int
    """The largest micro-batch with activation checkpointing."""
    spare_bytes: float = 0
    """The memory from which the micro-batch sizes were derived."""
    keeps_sampler_weights: bool = False
    """Whether the sampler's copy of the weights stays in memory during training."""

    def keep_sampler_weights_if_room(
        self, size: float, max_seq_len: int, checkpointing: bool | Literal["auto"]
    ) -> Self:
        """Return a budget that reserves `size` bytes for the sampler's weights, if there is room.

        CUDA graphs hold the addresses of those weights, so keeping them avoids another capture.
        There is room if a micro-batch can still hold `max_seq_len` tokens, and at least
        `_MIN_USEFUL_TOKENS`. Otherwise this budget is returned unchanged.
        """
        share_left = 1 - size / self.spare_bytes
        smaller = replace(
            self,
            activations=int(share_left * self.activations),
            recomputed_activations=int(share_left * self.recomputed_activations),
            spare_bytes=self.spare_bytes - size,
            keeps_sampler_weights=True,
        )
        fits = smaller.activations if checkpointing is False else smaller.recomputed_activations
        return smaller if fits >= max(max_seq_len, _MIN_USEFUL_TOKENS) else self


@dataclass(frozen=True)
class MicroBatchBudget:
    """Resolves `auto` in `train.micro_batch_tokens` and `train.activation_checkpointing`."""

    micro_batch_tokens: int | Literal["auto"]
    checkpointing: bool | Literal["auto"]
    token_budget: TokenBudget
    device_type: str
    context_ranks: int = 1
    """The number of context-parallel ranks that split a micro-batch's tokens."""
    pipeline_stages: int = 1

    def max_tokens(self, longest_prompt: int, response_tokens: int = 0) -> int:
        """Return the token limit of a micro-batch.

        `response_tokens` is the total for the whole batch, and matters only with a pipeline.
        """
        if self.micro_batch_tokens != "auto":
            return self.micro_batch_tokens
        fits = self.token_budget
        limit = fits.activations if self.checkpointing is False else fits.recomputed_activations
        target = min(_SATURATING_TOKENS[self.device_type] * self.context_ranks, fits.activations)
        if (stages := self.pipeline_stages) > 1:
            # A stage is idle for about (stages - 1) / micro-batches of the time, so make several.
            target = min(target, response_tokens // (_MICRO_BATCHES_PER_STAGE * stages))
        # A group that is split across micro-batches computes its prompt in each of them. Below
        # four prompt lengths per micro-batch, that costs more than activation checkpointing does.
        return min(max(target, 4 * longest_prompt), limit)

    def should_recompute(self, tokens: int) -> bool:
        """Return whether a micro-batch of this many tokens uses activation checkpointing."""
        if self.checkpointing == "auto":
            return tokens > self.token_budget.activations
        return self.checkpointing

    def reduce_after_oom(self, tokens: int, can_split: bool) -> tuple[Self, str] | None:
        """Return a smaller budget after a micro-batch of `tokens` ran out of memory, if any exists.

        It halves the micro-batch if that can be split, and otherwise turns on checkpointing. The
        string is the equivalent config override, for the warning to the user.
        """
        if can_split and tokens > 1:
            half = tokens // 2
            return replace(self, micro_batch_tokens=half), f"train.micro_batch_tokens={half}"
        if self.checkpointing == "auto" and not self.should_recompute(tokens):
            smaller = replace(self.token_budget, activations=tokens - 1)
            return replace(self, token_budget=smaller), "train.activation_checkpointing=true"
        return None


def measure_token_budget(
    network: Network,
    copies: float,
    cast_copies: float = 1,
    decoding_bytes: float = 0,
    local_processes: int = 1,
    probe_context: Callable[[PreTrainedModel], AbstractContextManager[object]] = nullcontext,
    max_seq_len: int = 0,
) -> TokenBudget:
    """Measure the memory that a token takes in `network`, and return how many fit on its device.

    Args:
        copies: The float32 values that stay on the device, per parameter of the network.
        cast_copies: The copies in the compute dtype that a pass makes of each float32 parameter.
        decoding_bytes: The memory that only sampling needs, besides the KV cache.
        local_processes: The processes that share this machine's memory. It is ignored on a GPU.
        probe_context: A context for the measuring passes. It may remove layers, and the results
            are then scaled up to the full depth.
        max_seq_len: The run's longest sequence, on which the memory of eager attention depends.
    """
    network = network.with_kernels(compiled=False, capture=None)
    counts = frozen.count_weights(network.module)
    cast = cast_copies * accounting.cast_bytes(counts.total - counts.compact, network.dtype)
    resident = 4 * copies * counts.total + cast
    sharing = local_processes if network.device.type == "cpu" else 1
    total = available_memory(network.device) // sharing
    usable = accounting.usable_bytes(total, network.device.type)
    if resident + decoding_bytes > usable:
        log.warning(
            "The weights, their copies, gradients and optimizer states take %.1f GB, and the "
            "device has %.1f GB. The run may run out of memory. Use a smaller model, or more "
            "ranks.",
            (resident + decoding_bytes) / 1e9,
            total / 1e9,
        )
    unused = max(usable - resident, 0)
    spare = accounting.spare_bytes(unused - network.hook.reserve_memory(unused))
    for_cache = accounting.spare_bytes(spare - decoding_bytes)

    layers = _count_layers(network)
    with probe_context(network.module):
        scale = layers / _count_layers(network)
        saved, checkpoints = (scale * _activation_bytes(network, x) for x in (False, True))
        kv_bytes = _kv_cache_bytes(network) * (scale if network.has_paged_cache else 1)
    if not network.packs_sequences:
        scores = accounting.attention_score_bytes(network.module, network.dtype, max_seq_len)
        saved += layers * scores
    one_layer = saved / layers
    stored = accounting.peak_activation_bytes(saved, one_layer, recompute=False)
    recomputed = accounting.peak_activation_bytes(checkpoints, one_layer, recompute=True)
    cache = int(for_cache / kv_bytes)
    if network.is_hybrid and network.has_paged_cache:
        cache = CacheSize.of(network.module, network.dtype).tokens_within(for_cache)
    return TokenBudget(cache, int(spare / stored), int(spare / recomputed), spare)


def _count_layers(network: Network) -> int:
    return max(1, len(hf_layers.decoder_layers(network.module)))


def _activation_bytes(network: Network, recompute: bool) -> float:
    """Return the bytes that each extra token saves for the backward pass.

    Autograd saves weights too. Taking the difference between two lengths cancels those out.
    """
    tokens = max(_PROBE_TOKENS, mixers.chunk_tokens(network.module))
    short, long = (_saved_bytes(network, n * tokens, recompute) for n in (1, 2))
    return max(1, long - short) / tokens


def _saved_bytes(network: Network, tokens: int, recompute: bool) -> int:
    """Return the size of everything that autograd saves in a forward pass over `tokens`."""
    storages: dict[int, torch.UntypedStorage] = {}

    def record(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    hooks = torch.autograd.graph.saved_tensors_hooks(record, lambda _: torch.empty(0))
    with torch.enable_grad(), network.autocast_context(), hooks:
        network.features(build_tree([(1,) * tokens]), recompute)
    return sum(storage.nbytes() for storage in storages.values())


@torch.no_grad()
def _kv_cache_bytes(network: Network) -> int:
    """Return a token's bytes in the KV cache."""
    if not network.has_paged_cache:
        # This is an estimate: a key and a value of the full hidden size in every layer.
        config = network.module.config.get_text_config()
        return 2 * config.hidden_size * config.num_hidden_layers * network.dtype.itemsize
    cache, metadata = KVCache(pages=1), build_metadata([TokenSpan(0, [1], [1], 0, 1)], ())
    layout = PagedLayout(cache, metadata.to(network.device))
    with network.autocast_context():
        network.run_packed(network.ids([1]), layout.positions, layout)
    return max(1, sum(tensor[:, 0].nbytes for layer in cache.layers for tensor in layer))
