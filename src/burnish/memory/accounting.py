"""The rules of memory accounting that a real run and `burnish plan` have in common.

A run measures what a token costs (`token_budget`), and `burnish plan` derives that from the model's
shape (`planner`). Both then apply these rules:

    usable = a fixed fraction of the device's memory
    spare  = usable - (weights + gradients + optimizer states)
    budget = spare / bytes per token
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.config.schema import Config
from burnish.distributed.placement import find_placements
from burnish.model.cast_weights import find_cast_weights
from burnish.model.hf_attention import can_use_sdpa, has_softcap

# The fraction of a device's memory that a run may fill. It is lower on a CPU, whose memory is
# shared with the user's other programs.
_USABLE_FRACTION = {"cpu": 0.6, "cuda": 0.85}
_MIN_SPARE_BYTES = 2**28


class ParameterCounts(NamedTuple):
    """The sizes of a run's models, in parameters."""

    policy: float
    trained: float
    """The number of trainable parameters in the policy. A critic has the same number."""
    teacher: float
    """The teacher's memory, in float32 values."""
    has_critic: bool
    saved: float = 0
    """The memory that 16-bit or NF4 storage saves per frozen copy of the policy, in float32
    values."""
    has_reference: bool = False
    """Whether a separate reference model is known to exist. A user's loss can need one even if the
    config has no KL term."""
    hidden_matrices: float = 0
    """The trainable parameters that Muon would update."""

    def optimizer_values(self, config: Config) -> float:
        """Count the optimizer state of the policy and any critic. Muon keeps only one moment."""
        train = config.train
        in_muon = self.hidden_matrices * (train.optimizer == "muon")
        return (self.trained * train.optimizer_states - in_muon) * (1 + self.has_critic)

    def weights(self, config: Config) -> float:
        """Return the total size of the policy, reference, critic and teacher, in float32 values.

        With LoRA, the reference is the policy with its adapter disabled. An unsharded critic shares
        the policy's frozen weights.
        """
        frozen = self.policy - self.saved
        policy = frozen if config.model.lora.rank else self.policy
        for_kl = config.algorithm.needs_reference and not config.model.lora.rank
        has_reference = self.has_reference or for_kl
        critic = self.has_critic * (policy if config.converts_weights else self.trained)
        return policy + has_reference * frozen + critic + self.teacher

    def resident(self, config: Config, device_type: str) -> tuple[float, float, float]:
        """Count the float32 values on the device: weights, optimizer states and gradients.

        There is one set of gradients, because the policy's are freed before the critic's update.
        Offloading frees nothing on a CPU.
        """
        offload = "none" if device_type == "cpu" else config.parallel.offload
        if offload == "parameters":
            return 0, 0, 0
        states = self.optimizer_values(config) if offload == "none" else 0
        return self.weights(config), states, self.trained


def cast_bytes(parameters: int, dtype: torch.dtype) -> int:
    """Return the size of float32 weights' copy in the compute dtype. Float32 needs no such copy."""
    return 0 if dtype == torch.float32 else parameters * dtype.itemsize


def prepacked_bytes(
    config: Config, parameters: int, dtype: torch.dtype, gradients: float = 0
) -> float:
    """Return the extra bytes that a sampler on a CPU needs to prepack this many `parameters`.

    A sampler that shares the learner's model reuses the memory of the gradients, so `gradients` (in
    bytes) is subtracted. Under LoRA the gradients are small, so most of the prepacked copy counts.
    """
    if config.parallel.sampler_tensor > 1 or config.algorithm.offline:
        return 0  # Nothing is prepacked.
    if dtype != torch.float32 and not sampler_stores_casts(config, dtype):
        return 0  # The prepacked copy takes the place of the one that `cast_bytes` counts.
    return max(0, dtype.itemsize * parameters - gradients)


def sampler_stores_casts(config: Config, dtype: torch.dtype) -> bool:
    """Return whether the built-in sampler has its own weights, already cast to the compute dtype.

    If not, it shares the learner's weights, or it loads and stores them as the learner does.
    """
    has_whole_lora_base = config.model.lora.rank and config.parallel.sampler_tensor == 1
    is_separate_copy = bool(config.separate_samplers) and not has_whole_lora_base
    return dtype != torch.float32 and (config.converts_weights or is_separate_copy)


def may_keep_sampler_weights(config: Config) -> bool:
    """Return whether a colocated sampler may keep its copy of the weights during training.

    The only gain is that its CUDA graphs need not be captured again, so this is false without CUDA
    graphs. It is also false with offloading, since such a run has no memory to spare.
    """
    has_graphs = config.model.kernels == "auto" and config.parallel.sampler_tensor == 1
    samples = config.samples_on_ranks and not config.algorithm.offline
    return samples and has_graphs and not config.moe.replay and config.parallel.offload == "none"


def sampler_bytes(module: PreTrainedModel, dtype: torch.dtype, sharded: bool) -> int:
    """Return the bytes of a sampler's own weights, summed over all of its ranks.

    `sharded` says whether the learner is sharded.
    """
    cast = find_cast_weights(module, sharded)
    size = sum(x.numel() * (dtype.itemsize if x in cast else 4) for x in module.parameters())
    # An output layer that is tied to the embedding is float32, and is cast for decoding.
    tied = [x for x in module.get_output_embeddings().parameters() if x not in cast]
    return size + cast_bytes(sum(x.numel() for x in tied), dtype)


def usable_bytes(device_bytes: float, device_type: str) -> float:
    """Return how much of a device's memory a run may plan to fill."""
    return device_bytes * _USABLE_FRACTION[device_type]


def spare_bytes(unused: float) -> float:
    """Return the bytes for activations or the KV cache: `unused`, but at least a fixed minimum.

    The minimum lets a run start even if the estimate says that it does not fit.
    """
    return max(unused, _MIN_SPARE_BYTES)


def attention_score_bytes(module: PreTrainedModel, dtype: torch.dtype, max_seq_len: int) -> int:
    """Return the bytes per token of the attention probabilities that a plain-tier layer saves.

    Only eager attention saves them for the backward pass. They grow with the sequence length, so
    measuring a short sequence would miss them.
    """
    if can_use_sdpa(module):
        return 0
    config = module.config.get_text_config()
    rates = getattr(config, "compress_rates", None) or {}
    keys = max_seq_len + max((max_seq_len // rate for rate in rates.values()), default=0)
    # The softmax keeps its float32 output, and the product with the values keeps a copy.
    per_score = 4 + dtype.itemsize
    if has_softcap(module):
        # The softcap keeps its tanh, and these models copy the probabilities only to cast them.
        per_score = 4 + dtype.itemsize + cast_bytes(1, dtype)
    return per_score * getattr(config, "num_attention_heads", 0) * keys


def peak_activation_bytes(saved: float, one_layer: float, recompute: bool) -> float:
    """Return a token's activation bytes at the peak of the backward pass.

    `saved` is what the forward pass keeps for all layers, and `one_layer` is one layer's full
    activations. A layer's backward pass needs about that much again as working memory. With
    activation checkpointing, the layer's recomputed activations are in memory too.
    """
    return saved + (1 + recompute) * one_layer


class ParameterClass(NamedTuple):
    """A set of parameters that are placed on the ranks in the same way."""

    layer: int | None
    """The decoder layer, or None for the embeddings, the final norm and the head."""
    stages: tuple[int, ...]
    """The pipeline stages that hold them."""
    trained: bool
    is_expert: bool
    """Whether they belong to an MoE expert."""
    split: bool
    """Whether tensor or expert parallelism splits these parameters across ranks."""
    cast: bool
    """Whether a sharded learner stores these parameters in the compute dtype if they are frozen."""


def count_by_class(
    module: PreTrainedModel, layout: ParallelConfig, cast: Collection[torch.Tensor] = frozenset()
) -> Counter[ParameterClass]:
    """Count the model's parameters (elements, not tensors), grouped by how `layout` places them.

    `cast` is the result of `find_cast_weights`, if the caller needs to tell those apart.
    """
    totals = Counter[ParameterClass]()
    for weight, x in find_placements(module, layout).items():
        is_split = x.split_dim is not None
        kind = ParameterClass(x.layer, x.stages, x.trained, x.is_expert, is_split, weight in cast)
        totals[kind] += x.shape.numel()
    return totals


def count_on_stage(
    kinds: Mapping[ParameterClass, int], layout: ParallelConfig, stage: int
) -> dict[ParameterClass, float]:
    """Count a rank's parameters in `stage` by class, after model parallelism but before FSDP2."""
    return {
        kind: count / ((layout.expert if kind.is_expert else layout.tensor) if kind.split else 1)
        for kind, count in kinds.items()
        if stage in kind.stages
    }


def count_by_layer(
    counts: Mapping[ParameterClass, float], trained: bool = False
) -> Counter[int | None]:
    """Sum parameter counts by decoder layer. The key None is for parameters outside the layers.

    With `trained`, only trainable parameters count.
    """
    totals = Counter[int | None]()
    for kind, count in counts.items():
        totals[kind.layer] += int(count) * (kind.trained or not trained)
    return totals


def gathered_bytes(counts: Mapping[ParameterClass, float], size: int) -> int:
    """Return the peak bytes of the weights that FSDP2 all-gathers, and of their gradients.

    `size` is the bytes per value of the compute dtype.
    """
    total, trained = count_by_layer(counts), count_by_layer(counts, trained=True)
    layer = max((key for key in total if key is not None), key=total.__getitem__, default=-1)
    outside_layers = 4 * total[None] + 4 * trained[None]
    # Two layers are gathered at once, because FSDP2 prefetches the next one.
    return outside_layers + 2 * size * total[layer] + (size + 4) * trained[layer]
