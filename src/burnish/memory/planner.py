"""For `burnish plan`: estimates the memory of each rank and sampler in a parallel layout."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from burnish.config.scale import ParallelConfig, normalize_flags
from burnish.config.schema import DEFAULT_BACKEND, Config
from burnish.distributed.pipeline_parallel import micro_batches_in_flight, partition_layers
from burnish.distributed.sharded_checkpoint import FILE_BYTES
from burnish.errors import UserError
from burnish.kernels.activation_cache_setup import count_cached_tokens, is_reuse_on
from burnish.memory import accounting
from burnish.memory.accounting import ParameterClass, count_by_layer
from burnish.memory.cache_size import CacheSize, max_running_states
from burnish.memory.model_shape import ModelShape
from burnish.memory.token_budget import MicroBatchBudget, TokenBudget
from burnish.model.device import available_memory, choose_device
from burnish.model.frozen import WeightCounts
from burnish.model.head import LOGITS_PER_CHUNK
from burnish.model.kv_cache import MAX_RUNNING, PAGE, pages_for
from burnish.model.loading import load_architecture
from burnish.model.merged_weights import SHARD_BYTES
from burnish.model.quantized_files import check_engine_support

_NORM_STATES = 6
"""The number of hidden states that a layer's two norms save for the backward pass."""
_DEFAULT_PROMPT_TOKENS = 512
"""The prompt length to assume if the config sets no limit."""
_BASE_BYTES = {"cpu": 0.6e9, "cuda": 2e9}
"""Fixed overhead: Python and its libraries on a CPU, or the CUDA context and NCCL buffers."""
_MIN_PRACTICAL_RUNNING = 8
"""With fewer sequences at once, sampling spends nearly all of its time on reading the weights."""


class DeviceSpec(NamedTuple):
    """The device that each rank runs on."""

    kind: str
    """`cpu` or `cuda`."""
    memory: float
    """In bytes. On a CPU, this is one process's share of the host's memory."""


class MemoryEstimate(NamedTuple):
    """One rank's memory, in bytes. The field names are the columns of `burnish plan`."""

    weights: float
    """The weights of the policy, and of any reference, critic and teacher."""
    optimizer: float
    gradients: float
    buffers: float
    """Working memory: the logits, temporary gradients, and copies of weights that are gathered or
    cast for a pass, or kept for the sampler."""
    activations: float
    sampling: float
    """The sampler's weights and KV cache. They reuse the memory of `gradients`, `buffers` and
    `activations`, since sampling and training take turns."""
    peak: float


@dataclass(frozen=True)
class MemoryModel:
    """Predicts a run's memory in the worst case, when every response has the maximum length.

    Sizes are in bytes per rank. A factor of 4 is the size of a float32 value.
    """

    config: Config
    model: ModelShape
    teacher: ModelShape | None
    device: DeviceSpec

    def stages(self) -> list[MemoryEstimate]:
        """Estimate the memory of a rank in each pipeline stage."""
        return [self._estimate_stage(stage) for stage in range(self.config.parallel.pipeline)]

    def dedicated_sampler_bytes(self) -> float:
        """Return the minimum memory per device of a sampler that has devices of its own."""
        base = _BASE_BYTES[self.device.kind]
        return base + self._sampler_weight_bytes() + self._kv_cache_bytes(self.max_seq_len)

    @property
    def peak(self) -> float:
        """The most memory that any device of the run needs."""
        sampler = self.dedicated_sampler_bytes() if self.config.started_samplers else 0
        return max(sampler, *(stage.peak for stage in self.stages()))

    @property
    def fit_error(self) -> str | None:
        """The reason why the run does not fit in memory, or None if it fits."""
        config = self.config
        if self.peak > self.device.memory:
            return f"it needs {self.peak / 1e9:.1f} GB"
        shared = config.rollout.engine != "builtin" and not config.separate_samplers
        if shared and self.device.kind != "cpu":
            is_vllm = config.rollout.engine == "vllm"
            flag = "gpu-memory-utilization" if is_vllm else "mem-fraction-static"
            share = normalize_flags(config.engine.options).get(flag, 0.5)
            needed = self._sampler_weight_bytes() + self._kv_cache_bytes(self.max_seq_len)
            if isinstance(share, float) and needed > share * self.device.memory:
                has = f"{share:.0%} of each GPU (see `engine.gpus`)"
                return f"the engine needs {needed / 1e9:.1f} GB, and has {has}"
        return None

    @property
    def export_bytes(self) -> float:
        """The host memory that a sharded run's first rank needs to export the final model.

        That rank holds one file's weights, and a copy of them in the file's layout.
        """
        return 2 * (SHARD_BYTES + max(self._unsharded_bytes()))

    @property
    def has_builtin_sampler(self) -> bool:
        """Whether the run samples with the built-in sampler."""
        return self.config.rollout.engine == "builtin" and not self.config.algorithm.offline

    @cached_property
    def cache_tokens(self) -> int:
        """The size of each built-in sampler's KV cache, as the run would choose it."""
        config = self.config
        if config.rollout.cache_tokens:
            return config.rollout.cache_tokens
        if config.separate_samplers:
            usable = accounting.usable_bytes(self.device.memory, self.device.kind)
            spare = accounting.spare_bytes(usable - self._sampler_weight_bytes())
        elif config.converts_weights:
            weights = self._sampler_weight_bytes()
            spare = min(self._spare_bytes(n, weights) for n in range(config.parallel.pipeline))
        else:
            extra = self._prepacked_bytes(gradients=self._resident_bytes(0)[2])
            spare = self._spare_bytes(0, self._activation_cache_bytes() + extra)
        return self._cache_size.tokens_within(spare)

    @property
    def running_sequences(self) -> int:
        """How many sequences of the maximum length a built-in sampler can run at once.

        The responses of a group share the full pages of their prompt.
        """
        group_size = self.config.rollout.samples_per_prompt
        if self.model.is_plain_tier:  # That tier samples one group at a time, with no sharing.
            return min(group_size, MAX_RUNNING, self.cache_tokens // self.max_seq_len)
        shared_pages = min(self._max_prompt, self.max_seq_len - 1) // PAGE
        own_pages = pages_for(self.max_seq_len) - shared_pages
        groups, rest = divmod(self.cache_tokens // PAGE, shared_pages + group_size * own_pages)
        slots = self._cache_size.state_slots(self.cache_tokens)
        limit = min(MAX_RUNNING, max_running_states(slots)) if slots else MAX_RUNNING
        return min(limit, groups * group_size + max(0, rest - shared_pages) // own_pages)

    @property
    def small_cache_problem(self) -> str | None:
        """Why the built-in sampler runs too few sequences to be practical, and what to change."""
        if not self.has_builtin_sampler:
            return None
        config, rollout = self.config, self.config.rollout
        per_step = -(-rollout.prompts_per_step // self._samplers) * rollout.samples_per_prompt
        possible = rollout.samples_per_prompt if self.model.is_plain_tier else per_step
        wanted, running = min(_MIN_PRACTICAL_RUNNING, possible), self.running_sequences
        if running >= wanted:
            return None
        limit = "env.max_tokens" if config.is_multi_turn else "rollout.max_new_tokens"
        if rollout.cache_tokens:
            remedy = "raise `rollout.cache_tokens`"
        elif config.separate_samplers:
            remedy = "split each sampler over more devices with `parallel.sampler_tensor`"
        elif not config.model.lora.rank:
            remedy = "free memory with `model.lora.rank`, `placement.samplers` or more devices"
        elif not config.model.quantize and not config.converts_weights:
            remedy = "free memory with model.quantize=nf4 or more devices"
        else:
            remedy = "use devices with more memory"
        return (
            f"Sampling would be too slow: the KV cache holds {running} "
            f"sequence{'s' * (running != 1)} of {self.max_seq_len} tokens at once, and it "
            f"should hold at least {wanted}. Lower `{limit}`, or {remedy}."
        )

    @cached_property
    def _max_prompt(self) -> int:
        """The length of the longest prompt."""
        data = self.config.data
        return data.max_prompt_tokens or data.max_tokens or _DEFAULT_PROMPT_TOKENS

    @cached_property
    def max_seq_len(self) -> int:
        """The length of the longest prompt plus response."""
        config = self.config
        new = 0 if config.algorithm.offline else config.rollout.max_new_tokens
        wanted = config.env.max_tokens if config.is_multi_turn else self._max_prompt + new
        return min(wanted, self.model.max_positions or wanted)

    @cached_property
    def micro_batch(self) -> tuple[int, bool]:
        """A micro-batch's size in tokens, and whether it uses activation checkpointing."""
        train, layout = self.config.train, self.config.parallel
        settings = (train.micro_batch_tokens, train.activation_checkpointing, self._token_budget)
        budget = MicroBatchBudget(*settings, self.device.kind, layout.context, layout.pipeline)
        update = self._step_tokens(layout.data * train.minibatches)
        tokens = max(self.max_seq_len, min(update, budget.max_tokens(self._max_prompt, update)))
        return tokens, budget.should_recompute(tokens)

    @cached_property
    def _token_budget(self) -> TokenBudget:
        """The learner's budget, as the run would choose it."""
        config, stages = self.config, range(self.config.parallel.pipeline)
        fits = [min(self._tokens_that_fit(s, x) for s in stages) for x in (False, True)]
        spare = min(self._spare_bytes(s, self._gathered_bytes(s)) for s in stages)
        budget = TokenBudget(0, fits[0], fits[1], spare_bytes=spare)
        has_graphs = self.device.kind == "cuda" and not self.model.is_plain_tier
        if not (has_graphs and accounting.may_keep_sampler_weights(config)):
            return budget
        size, checkpointing = self._sampler_copy_bytes, config.train.activation_checkpointing
        return budget.keep_sampler_weights_if_room(size, self.max_seq_len, checkpointing)

    @property
    def _sampler_copy_bytes(self) -> float:
        """The size of the weights that a colocated sampler does not share with the learner."""
        return self._sampler_weight_bytes() if self.config.converts_weights else self._cast_bytes

    def _tokens_that_fit(self, stage: int, recomputed: bool) -> int:
        spare = self._spare_bytes(stage, self._gathered_bytes(stage))
        return int(spare / self._activation_bytes(stage, recomputed))

    def _estimate_stage(self, stage: int) -> MemoryEstimate:
        """Estimate a rank's memory in the pipeline stage `stage`.

        The peak is the memory that is always in use, plus that of the run's most demanding phase.
        """
        weights, optimizer, gradients = self._resident_bytes(stage)
        tokens, recomputed = self.micro_batch
        activations = tokens * self._activation_bytes(stage, recomputed)
        buffers, sampling = self._buffer_bytes(stage), self._sampling_bytes(stage)
        phases = [gradients + buffers + activations, sampling]
        if self.config.converts_weights:
            # While loading, a rank holds one layer and the weights outside the layers unsharded.
            phases.append(sum(self._unsharded_bytes()) - optimizer)
        if self._has_frozen_layers:  # Start-up checks and the export upcast the head or a layer.
            head = 4 * self.model.vocabulary * self.model.hidden_size
            phases.append(head + self._unsharded_bytes()[1])
        if self.config.rollout.engine != "builtin":  # Weight sync gathers and converts a layer.
            phases.append(2 * self._unsharded_bytes()[1])
        if self.config.converts_weights and self.device.kind == "cpu":
            # A checkpoint is written from a copy, and the first rank writes the final model.
            phases.append(gradients + optimizer + 3 * FILE_BYTES)
            phases.append(self.export_bytes * (stage == 0))
        elif self.config.parallel.offload == "optimizer":
            phases.append(gradients * (1 + self.config.train.optimizer_states))
        base = _BASE_BYTES[self.device.kind]
        peak = base + weights + optimizer + self._activation_cache_bytes() + max(phases)
        return MemoryEstimate(weights, optimizer, gradients, buffers, activations, sampling, peak)

    def _resident_bytes(self, stage: int) -> list[float]:
        """Return the bytes of weights, optimizer states and gradients that stay on the device."""
        algorithm, stored = self.config.algorithm, self._stored_counts(self.model, stage)
        teacher = 0.0
        if self.teacher:
            teacher = sum(self._stored_counts(self.teacher, stage).values())
            teacher -= self._saved_values(self.teacher, stage)
        counts = accounting.ParameterCounts(
            policy=sum(stored.values()),
            trained=sum(count for kind, count in stored.items() if kind.trained),
            teacher=teacher,
            has_critic=not algorithm.offline and algorithm.estimator == "gae",
            saved=self._saved_values(self.model, stage),
            hidden_matrices=self.model.hidden_matrices,  # Muon's weights are never sharded.
        )
        return [4 * values for values in counts.resident(self.config, self.device.kind)]

    def _saved_values(self, model: ModelShape, stage: int) -> float:
        """Return the memory that a rank saves by storing a frozen `model` in 16 bits or NF4.

        The unit is one float32 value (4 bytes).
        """
        if not self.config.converts_weights:
            return model.frozen_counts(self._dtype).saved
        cast = sum(count for kind, count in self._stored_counts(model, stage).items() if kind.cast)
        return cast * (1 - self._dtype_bytes / 4)

    @property
    def _has_frozen_layers(self) -> bool:
        """Whether an unsharded run has a model whose layers are stored in bfloat16 or NF4."""
        config = self.config
        has_frozen_copy = config.model.lora.rank or config.algorithm.needs_reference
        models = self.model if has_frozen_copy else None, self.teacher
        return not config.converts_weights and any(self._saved_values(x, 0) for x in models if x)

    @property
    def _policy_counts(self) -> WeightCounts:
        """The policy's `WeightCounts` in an unsharded learner, where a LoRA base is compact."""
        if self.config.model.lora.rank:
            return self.model.frozen_counts(self._dtype)
        return WeightCounts(self.model.parameters)

    def _local_counts(self, model: ModelShape, stage: int) -> dict[ParameterClass, float]:
        """Count a rank's parameters after model parallelism, but before FSDP2 sharding."""
        layout = self.config.parallel
        return accounting.count_on_stage(model.kinds(layout), layout, stage)

    def _stored_counts(self, model: ModelShape, stage: int) -> dict[ParameterClass, float]:
        """Count the parameters that a rank stores, after FSDP2 has sharded them."""
        layout = self.config.parallel
        dense = (layout.shards or layout.data) * layout.context
        return {
            kind: count / (dense * layout.tensor / layout.expert if kind.is_expert else dense)
            for kind, count in self._local_counts(model, stage).items()
        }

    def _buffer_bytes(self, stage: int) -> float:
        last = stage == self.config.parallel.pipeline - 1
        counts = self._local_counts(self.model, stage)
        logits = 4 * LOGITS_PER_CHUNK[self.device.kind] * last
        # Without sharding, the embedding and the head each get a full gradient, and they are added.
        unsharded = 4 * count_by_layer(counts, trained=True)[None] + self._cast_bytes
        kept = self._sampler_copy_bytes * self._token_budget.keeps_sampler_weights
        # LoRA on fused experts makes a merged copy of one layer's experts, and its gradient.
        merged = 2 * self.model.merged_expert_values / self.config.parallel.expert
        merged *= self._dtype_bytes if self.config.converts_weights else 4
        return logits + kept + merged + (self._gathered_bytes(stage) or unsharded)

    def _gathered_bytes(self, stage: int) -> int:
        counts = self._local_counts(self.model, stage)
        return accounting.gathered_bytes(counts, self._dtype_bytes) * self.config.converts_weights

    def _unsharded_bytes(self) -> tuple[int, int]:
        """Return the float32 bytes of all weights outside the layers, and of the largest layer."""
        sizes = count_by_layer(self.model.kinds(ParallelConfig()))
        return 4 * sizes.pop(None, 0), 4 * max(sizes.values(), default=0)

    def _activation_bytes(self, stage: int, recomputed: bool) -> float:
        """Return a rank's peak activation bytes per token of a micro-batch."""
        layout, inner = self.config.parallel, self.model.inner_activations
        residual = _NORM_STATES * self.model.residual_width
        sequence_ranks = layout.tensor if layout.sequence else 1
        layer = 4 * residual / sequence_ranks + self._dtype_bytes * inner / layout.tensor
        layer += self.model.attention_score_bytes(self._dtype, self.max_seq_len)
        parts = partition_layers(self.model.layers, layout.pipeline * layout.virtual_stages)
        in_flight = micro_batches_in_flight(layout, stage)
        depth = in_flight * max(map(len, parts[stage :: layout.pipeline]))
        each = 4 * self.model.residual_width / sequence_ranks if recomputed else layer
        return accounting.peak_activation_bytes(depth * each, layer, recomputed) / layout.context

    def _sampling_bytes(self, stage: int) -> float:
        """Return the bytes that a colocated sampler adds to a learner rank."""
        config = self.config
        if config.algorithm.offline or config.separate_samplers:
            return 0
        weights = self._sampler_weight_bytes()
        if config.samples_on_ranks and not config.converts_weights:
            # The sampler shares the learner's weights.
            weights -= 4 * (self._policy_counts.total - self._policy_counts.saved)
        size, rollout = self._cache_size, config.rollout
        sequences = -(-rollout.prompts_per_step // self._samplers) * rollout.samples_per_prompt
        states = 2 * min(sequences, MAX_RUNNING)  # As many snapshots as running sequences.
        wanted = size.token_bytes * self._step_tokens(self._samplers) + states * size.state_bytes
        if self.has_builtin_sampler:
            available = self._kv_cache_bytes(self.cache_tokens)
        else:
            available = self._spare_bytes(stage) + self._cast_bytes - weights
        return weights + min(wanted, max(available, self._kv_cache_bytes(self.max_seq_len)))

    def _sampler_weight_bytes(self) -> float:
        """Return the bytes of a sampler's weights on one device, with any copies for decoding."""
        config, ranks = self.config, self._sampler_ranks
        if config.rollout.engine != "builtin":
            return self.model.engine_bytes(self._dtype) / ranks
        if accounting.sampler_stores_casts(config, self._dtype):
            stored = self.model.sampler_bytes(self._dtype, config.converts_weights)
            return stored / ranks + self._prepacked_bytes()
        total, compact, saved = self._policy_counts
        cast = accounting.cast_bytes(total - compact, self._dtype)
        return (4 * (total - saved) + cast) / ranks + self._prepacked_bytes()

    def _prepacked_bytes(self, gradients: float = 0) -> float:
        if not self._uses_prepacked_weights:
            return 0
        copied = self.model.vocabulary * self.model.hidden_size
        if not self.config.model.quantize:
            copied += self.model.linear_weights
        return accounting.prepacked_bytes(self.config, copied, self._dtype, gradients)

    @property
    def _uses_prepacked_weights(self) -> bool:
        """Predict `Network.uses_prepacked_weights`. In bfloat16, that needs the C kernels."""
        settings, dtype = self.config.model, self._dtype
        has_kernels = settings.kernels == "auto" and not self.model.is_plain_tier
        in_bfloat16 = dtype == torch.bfloat16 and has_kernels and not settings.lora.rank
        return self.device.kind == "cpu" and (dtype == torch.float32 or in_bfloat16)

    def _kv_cache_bytes(self, tokens: int) -> float:
        return self._cache_size.total_bytes(tokens)

    @property
    def _cache_size(self) -> CacheSize:
        return self.model.cache_size(self._dtype, self._sampler_ranks)

    def _activation_cache_bytes(self) -> float:
        config, model = self.config, self.model
        is_possible = config.can_reuse_activations and self._uses_prepacked_weights
        is_on = is_reuse_on(config, self._dtype, config.algorithm.needs_reference, model.is_fusable)
        if model.is_plain_tier or not (is_possible and is_on):
            return 0
        token_bytes = self._dtype_bytes * model.linear_outputs
        return token_bytes * count_cached_tokens(
            config.rollout.reuse_tokens, self._step_tokens(1), token_bytes, self._spare_bytes(0)
        )

    def _spare_bytes(self, stage: int, taken: float = 0) -> float:
        """Return the usable bytes minus weights, gradients, optimizer states and `taken` bytes."""
        usable = accounting.usable_bytes(self.device.memory, self.device.kind)
        if self.device.kind == "cuda":  # A small GPU's headroom is less than the fixed overhead.
            overhead = _BASE_BYTES["cuda"] + 4 * LOGITS_PER_CHUNK["cuda"]
            usable = min(usable, self.device.memory - overhead)
        resident = sum(self._resident_bytes(stage))
        return accounting.spare_bytes(usable - resident - self._cast_bytes - taken)

    def _step_tokens(self, parts: int) -> int:
        """Return one part's tokens if a step's prompts are divided into `parts` equal parts.

        A prompt's tokens count once for its whole group.
        """
        rollout, response = self.config.rollout, max(0, self.max_seq_len - self._max_prompt)
        others = 0 if self.config.algorithm.offline else (rollout.samples_per_prompt - 1) * response
        return -(-rollout.prompts_per_step // parts) * (self.max_seq_len + others)

    @property
    def _cast_bytes(self) -> int:
        """The bytes of an unsharded policy's extra copy of its weights in the compute dtype."""
        total, compact, _ = self._policy_counts
        in_float32 = 0 if self.config.converts_weights else total - compact
        return accounting.cast_bytes(in_float32, self._dtype)

    @property
    def _samplers(self) -> int:
        """The number of samplers that share a step's prompts."""
        return self.config.separate_samplers or self.config.parallel.ranks // self._sampler_ranks

    @property
    def _sampler_ranks(self) -> int:
        return self.config.parallel.sampler_tensor * self.config.engine.gpus

    @property
    def _dtype_bytes(self) -> int:
        return self._dtype.itemsize

    @property
    def _dtype(self) -> torch.dtype:
        """The compute dtype."""
        default = "float32" if self.device.kind == "cpu" else "bfloat16"
        return getattr(torch, self.config.model.dtype.replace("auto", default))


def build_memory_model(config: Config, device: DeviceSpec) -> MemoryModel:
    """Build the memory model of a run on devices like `device`, without loading any weights."""
    if config.model.name is None:
        raise UserError("There is no model. Give one, as in model=Qwen/Qwen3-8B.")
    if config.train.backend != DEFAULT_BACKEND:
        raise UserError(f"`burnish plan` supports only train.backend={DEFAULT_BACKEND}.")
    if config.train.has_custom_optimizer:
        raise UserError(
            "`burnish plan` cannot know the size of your optimizer's state. Plan with "
            "train.optimizer=adamw, which keeps two values for each weight, or with sgd."
        )
    if config.rollout.engine != "builtin":
        check_engine_support(load_architecture(config.model), bool(config.model.lora.rank))
    teacher = ModelShape(config.teacher) if config.algorithm.teacher else None
    return MemoryModel(config, ModelShape(config.model), teacher, device)


def detect_device(config: Config, count: int) -> DeviceSpec:
    """Describe one of `count` devices on this machine. CPU processes divide the host's memory."""
    device = choose_device(config.run.device)
    sharing = count if device.type == "cpu" else 1
    return DeviceSpec(device.type, available_memory(device) / sharing)
