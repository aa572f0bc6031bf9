"""Decides whether a run has an activation cache, and how large it is, for runs and for plans."""

from dataclasses import replace

import torch

from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.kernels.activation_cache import ActivationCache
from burnish.kernels.cpu.llama import is_batch_invariant
from burnish.model import hf_layers
from burnish.model.network import Network

_MAX_DEFAULT_BYTES = 2**32


def with_activation_cache(
    config: Config, network: Network, max_length: int, has_reference: bool
) -> Network:
    """Return the policy's network with an activation cache, if the run can use one.

    The cache gets its size when the network's token budget is measured.
    """
    rollout, dynamic = config.rollout, config.algorithm.dynamic_sampling
    if not (
        config.can_reuse_activations and network.has_paged_cache and network.uses_prepacked_weights
    ):
        if rollout.reuse_tokens:
            raise UserError(
                "`rollout.reuse_tokens` needs model.tier=shared, on a CPU, with model.kernels=auto "
                "and no LoRA. `model.dtype` must be float32, or bfloat16 if the `decoding` kernel "
                "is in use. Set `rollout.reuse_tokens` to null."
            )
        return network
    if not is_reuse_on(config, network.dtype, has_reference, is_batch_invariant(network)):
        return network
    each = max_length if config.is_multi_turn else rollout.max_new_tokens
    groups = rollout.prompts_per_step * (config.algorithm.max_rounds if dynamic else 1)
    step_tokens = groups * (max_length + (rollout.samples_per_prompt - 1) * each)
    cache = BudgetedActivationCache(network, step_tokens, rollout.reuse_tokens)
    return replace(network, hook=cache)


def is_reuse_on(
    config: Config, dtype: torch.dtype, has_reference: bool, batch_invariant: bool
) -> bool:
    """Return whether a run that is able to reuse its rollouts' activations does so.

    `batch_invariant` says whether its sampler's results are the same in any batch.
    """
    rollout, train = config.rollout, config.train
    if rollout.reuse_tokens is not None:
        return rollout.reuse_tokens > 0
    # In bfloat16, the sampler's rounding differs from the learner's by 1% to 2%. That is noise in
    # a log-prob ratio with the reference model's pass, or with a later update's.
    if dtype != torch.float32 and (has_reference or train.minibatches * train.epochs > 1):
        return False
    # If timing decides which requests are sampled together, rounding differs between runs, and
    # reused activations would make the gradient differ too.
    is_filtered = config.algorithm.dynamic_sampling or rollout.screening_samples
    return batch_invariant or not (config.is_multi_turn or is_filtered)


def count_cached_tokens(
    requested: int | None, step_tokens: int, token_bytes: int, unused: float
) -> int:
    """Return how many tokens the cache holds, which is at most those of one training step.

    Unless a size is `requested`, the cache takes up to a third of the `unused` bytes.
    """
    default = int(min(unused / 3, _MAX_DEFAULT_BYTES) / token_bytes)
    return min(step_tokens, default if requested is None else requested)


class BudgetedActivationCache(ActivationCache):
    """An activation cache that takes its size from the memory that the models leave unused."""

    def __init__(self, network: Network, step_tokens: int, requested: int | None) -> None:
        super().__init__(0)
        layers = hf_layers.linear_layers(network.module, network.head)
        self._token_bytes = max(1, network.dtype.itemsize * sum(x.out_features for x in layers))
        self._step_tokens, self._requested = step_tokens, requested

    def reserve_memory(self, unused: float) -> float:
        each = self._token_bytes
        self._tokens = count_cached_tokens(self._requested, self._step_tokens, each, unused)
        if (size := self._tokens * each) > unused:
            raise UserError(
                f"`rollout.reuse_tokens` would take {size / 1e9:.1f} GB, "
                f"but only {unused / 1e9:.1f} GB is free. Lower it, or set it to null."
            )
        return size
