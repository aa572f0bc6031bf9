"""How the sampler's memory is divided between the KV cache and a hybrid model's mixer states.

The only budget is the KV cache's size in tokens. The mixer states get about as many bytes as the KV
cache, in addition to it.
"""

from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedModel

from burnish.model import hf_layers, mixers
from burnish.model.kv_cache import MAX_RUNNING

_MIN_SLOTS, _MAX_SLOTS = 4, 2 * MAX_RUNNING


@dataclass(frozen=True)
class CacheSize:
    """The bytes of one token in the KV cache, and of one sequence's mixer states, if any."""

    token_bytes: float
    state_bytes: int = 0

    @classmethod
    def of(cls, module: PreTrainedModel, dtype: torch.dtype, ranks: int = 1) -> Self:
        """Compute the sizes from the model's shape, for one of `ranks` tensor-parallel ranks.

        The ranks split the KV cache, but each rank holds every mixer state in full.
        """
        config = module.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        key, value = (getattr(config, f"{x}_head_dim", head_dim) for x in ("qk", "v"))
        per_layer = (getattr(config, "num_key_value_heads", None) or heads) * (key + value)
        layers = len(hf_layers.layer_stack(module))
        if state_bytes := mixers.state_bytes(module, dtype):
            kinds = getattr(config, "layer_types", None) or ()
            without_kv = ("linear_attention", "conv", "mamba", "mlp", "moe")
            layers -= sum(kind in without_kv for kind in kinds)
        return cls(dtype.itemsize * max(1, layers) * per_layer / ranks, state_bytes)

    def state_slots(self, tokens: int) -> int:
        """Return how many mixer states the sampler keeps beside a KV cache of `tokens`."""
        if not self.state_bytes:
            return 0
        return min(max(int(tokens * self.token_bytes / self.state_bytes), _MIN_SLOTS), _MAX_SLOTS)

    def total_bytes(self, tokens: int) -> float:
        """Return the size of a full KV cache of `tokens`, with its mixer states."""
        return tokens * self.token_bytes + self.state_slots(tokens) * self.state_bytes

    def tokens_within(self, size: float) -> int:
        """Return the most tokens for which `total_bytes` is at most `size`."""
        states = min(max(size / 2, _MIN_SLOTS * self.state_bytes), _MAX_SLOTS * self.state_bytes)
        return int(max(size - states, 0) / self.token_bytes)


def max_running_states(slots: int) -> int:
    """Return how many sequences of a hybrid model may run at once, given its state `slots`.

    The remaining slots hold the prefix cache's snapshots of mixer states.
    """
    return slots * 3 // 4
