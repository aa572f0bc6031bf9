"""The memory of one rank, in bytes, from a run's settings and the sizes of its model."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from burnish.config.scale import ParallelConfig
from burnish.config.schema import Config
from burnish.distributed.pipeline_schedule import cut_layers, head_start
from burnish.distributed.sharded_checkpoint import FILE_BYTES
from burnish.memory import accounting
from burnish.memory.accounting import STATES_PER_PARAMETER
from burnish.memory.micro_batch_budget import MicroBatchBudget
from burnish.memory.model_shape import ModelShape
from burnish.memory.parameter_counts import ParameterClass, by_layer, gathered_bytes, pieces_on
from burnish.memory.token_budget import TokenBudget
from burnish.model.head import LOGITS_PER_CHUNK

USUAL_PROMPT = 512
"""In tokens, where the config sets no limit."""
_BASE = {"cpu": 0.6e9, "cuda": 2e9}
"""Python and its libraries; or a GPU's context, and the buffers of its collectives."""


class DeviceSpec(NamedTuple):
    kind: str
    """`cpu` or `cuda`."""
    memory: float
    """On a CPU, a process's share."""


class MemoryEstimate(NamedTuple):
    weights: float
    """Of all the run's models."""
    optimizer: float
    gradients: float
    buffers: float
    """Weights that are gathered or cast for a pass, their gradients, and logits."""
    activations: float
    sampling: float
    """The sampler's copy of the weights, and its cache. These take turns with the last three."""
    peak: float


@dataclass(frozen=True)
class MemoryModel:
    """For responses that all run to their limit."""

    config: Config
    model: ModelShape
    teacher: ModelShape | None
    device: DeviceSpec

    def stages(self) -> list[MemoryEstimate]:
        return [self._stage(stage) for stage in range(self.config.parallel.pipeline)]

    def lone_sampler(self) -> float:
        """The least for each device of a sampler that is apart from the learner."""
        return _BASE[self.device.kind] + self._sampler_weights() + self._cache(self.longest)

    @property
    def peak(self) -> float:
        apart = self.config.started_samplers
        return max(self.lone_sampler() if apart else 0, *(stage.peak for stage in self.stages()))

    @property
    def obstacle(self) -> str | None:
        """Why it does not fit."""
        config = self.config
        if self.peak > self.device.memory:
            return f"it needs {self.peak / 1e9:.1f} GB"
        shared = config.rollout.engine != "builtin" and not config.separate_samplers
        if shared and self.device.kind != "cpu":
            flag = (
                "gpu-memory-utilization"
                if config.rollout.engine == "vllm"
                else "mem-fraction-static"
            )
            share = config.engine.options.get(flag, 0.5)
            needed = self._sampler_weights() + self._cache(self.longest)
            if isinstance(share, float) and needed > share * self.device.memory:
                has = f"{share:.0%} of each GPU (see `engine.gpus`)"
                return f"the engine needs {needed / 1e9:.1f} GB, and has {has}"
        return None

    @cached_property
    def prompt(self) -> int:
        data = self.config.data
        return data.max_prompt_tokens or data.max_tokens or USUAL_PROMPT

    @cached_property
    def longest(self) -> int:
        config = self.config
        new = 0 if config.algorithm.offline else config.rollout.max_new_tokens
        wanted = config.env.max_tokens if config.env.interactive else self.prompt + new
        return min(wanted, self.model.context or wanted)

    @cached_property
    def micro_batch(self) -> tuple[int, bool]:
        """Its tokens, and whether its activations are recomputed."""
        train, layout = self.config.train, self.config.parallel
        stages = range(layout.pipeline)
        fits = (
            min(
                accounting.tokens_that_fit(
                    self._spare(s, self._gathered(s)), self._per_token(s, again)
                )
                for s in stages
            )
            for again in (False, True)
        )
        given = (train.micro_batch_tokens, train.activation_checkpointing, TokenBudget(0, *fits))
        budget = MicroBatchBudget(*given, self.device.kind, layout.context, layout.pipeline)
        update = self._tokens(layout.data * train.minibatches)
        tokens = max(self.longest, min(update, budget.max_tokens(self.prompt, update)))
        return tokens, budget.should_recompute(tokens)

    def _stage(self, stage: int) -> MemoryEstimate:
        weights, optimizer, gradients = self._state(stage)
        tokens, recomputed = self.micro_batch
        activations = tokens * self._per_token(stage, recomputed)
        buffers, sampling = self._buffers(stage), self._sampling(stage)
        phases = [gradients + buffers + activations, sampling]
        if self.config.sharded:  # while it loads, a rank has one of each kind of weight whole
            phases.append(sum(self._whole()) - optimizer)
        if self.config.rollout.engine != "builtin":  # a layer is gathered, and converted
            phases.append(2 * self._whole()[1])
        if self.config.sharded and self.device.kind == "cpu":
            # A checkpoint is written from a copy, and the first rank gathers the final model.
            phases += [
                gradients + optimizer + 3 * FILE_BYTES,
                4 * self.model.parameters * (stage == 0),
            ]
        elif self.config.parallel.offload == "optimizer":
            phases.append(gradients * (1 + STATES_PER_PARAMETER[self.config.train.optimizer]))
        peak = _BASE[self.device.kind] + weights + optimizer + self._tape() + max(phases)
        return MemoryEstimate(weights, optimizer, gradients, buffers, activations, sampling, peak)

    def _state(self, stage: int) -> tuple[float, float, float]:
        config = self.config
        if accounting.effective_offload(config, self.device.kind) == "parameters":
            return 0, 0, 0
        held = self._shards(self.model, stage)
        whole, trained = sum(held.values()), sum(n for kind, n in held.items() if kind.trained)
        critic = not config.algorithm.offline and config.algorithm.estimator == "gae"
        teacher = sum(self._shards(self.teacher, stage).values()) if self.teacher else 0
        weights = accounting.count_weights(
            config, whole, trained, teacher, config.algorithm.anchored, critic
        )
        states = accounting.optimizer_states_on_device(config, self.device.kind)
        return 4 * weights, 4 * trained * states * (1 + critic), 4 * trained

    def _pieces(self, model: ModelShape, stage: int) -> dict[ParameterClass, float]:
        return pieces_on(model.kinds(self.config.parallel), self.config.parallel, stage)

    def _shards(self, model: ModelShape, stage: int) -> dict[ParameterClass, float]:
        layout = self.config.parallel
        dense = (layout.shards or layout.data) * layout.context
        return {
            kind: count / (dense * layout.tensor / layout.expert if kind.routed else dense)
            for kind, count in self._pieces(model, stage).items()
        }

    def _buffers(self, stage: int) -> float:
        last, pieces = stage == self.config.parallel.pipeline - 1, self._pieces(self.model, stage)
        logits = 4 * LOGITS_PER_CHUNK[self.device.kind] * last
        # Unsharded, the embedding's gradient and the head's are each made whole, and then added.
        whole = 4 * by_layer(pieces, trained=True)[None] + self._cast
        return logits + (self._gathered(stage) or whole)

    def _gathered(self, stage: int) -> int:
        return gathered_bytes(self._pieces(self.model, stage), self._size) * self.config.sharded

    def _whole(self) -> tuple[int, int]:
        """Uncut and in float32: all that lies outside the layers, and the largest layer."""
        sizes = by_layer(self.model.kinds(ParallelConfig()))
        return 4 * sizes.pop(None, 0), 4 * max(sizes.values(), default=0)

    def _per_token(self, stage: int, recomputed: bool) -> float:
        """Bytes of activations on a rank, for each token of a micro-batch."""
        layout, (narrow, wide) = self.config.parallel, self.model.per_token
        between = layout.tensor if layout.sequence else 1
        layer = 4 * narrow / between + self._size * wide / layout.tensor
        parts = cut_layers(self.model.layers, layout.pipeline * layout.virtual_stages)
        kept = 1 + head_start(layout.pipeline, layout.virtual_stages, stage)
        depth = kept * max(map(len, parts[stage :: layout.pipeline]))
        each = 4 * self.model.width / between if recomputed else layer
        return accounting.peak_activation_bytes(depth * each, layer, recomputed) / layout.context

    def _sampling(self, stage: int) -> float:
        config = self.config
        if config.algorithm.offline or config.separate_samplers:
            return 0
        own = 0 if config.sharded or not config.samples_on_ranks else 4 * self.model.parameters
        weights = self._sampler_weights() - own
        wanted = self._cache(self._tokens(config.parallel.ranks // self._peers))
        room = max(self._spare(stage) + self._cast - weights, self._cache(self.longest))
        return weights + min(wanted, room)

    def _sampler_weights(self) -> float:
        """The built-in one has them in float32, and again as it computes with them."""
        if self.config.rollout.engine != "builtin":
            return self._size * self.model.parameters / self._peers
        again = (
            0 if self._size == 4 and (self._peers > 1 or self.device.kind != "cpu") else self._size
        )
        return (4 + again) * self.model.parameters / self._peers

    def _cache(self, tokens: int) -> float:
        return self._size * self.model.cached * tokens / self._peers

    def _tape(self) -> float:
        config, each = self.config, 4 * self.model.products
        plain = config.model.lora.rank or config.model.kernels == "plain" or self._size < 4
        if plain or config.has_workers or config.algorithm.offline or self.device.kind != "cpu":
            return 0
        asked = config.rollout.reuse_tokens
        most = (
            accounting.default_activation_cache_bytes(self._spare(0))
            if asked is None
            else asked * each
        )
        return min(self._tokens(1) * each, most)

    def _spare(self, stage: int, taken: float = 0) -> float:
        usable = accounting.usable_bytes(self.device.memory, self.device.kind)
        return accounting.spare_bytes(usable - sum(self._state(stage)) - self._cast - taken)

    def _tokens(self, hands: int) -> int:
        """Of a step, for one of so many that share out its groups."""
        rollout, offline = self.config.rollout, self.config.algorithm.offline
        more = 0 if offline else (rollout.samples_per_prompt - 1) * (self.longest - self.prompt)
        return -(-rollout.prompts_per_step // hands) * (self.longest + max(0, more))

    @property
    def _cast(self) -> int:
        """A whole model keeps a copy in the type that it computes in."""
        return (
            accounting.cast_bytes_per_parameter(self._size)
            * self.model.parameters
            * (not self.config.sharded)
        )

    @property
    def _peers(self) -> int:
        return self.config.parallel.sampler_tensor * self.config.engine.gpus

    @property
    def _size(self) -> int:
        """Of a value that is computed with."""
        usual = "float32" if self.device.kind == "cpu" else "bfloat16"
        return 4 if self.config.model.dtype.replace("auto", usual) == "float32" else 2
