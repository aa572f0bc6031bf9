"""Places models on devices: unsharded in one process, or as one rank's shards.

A sharded model is set up in two phases. `load` reads it, and sets this rank's shard of each weight
aside. The module itself gets placeholder weights (see `distributed/placement.py`), which are enough
for the start-up checks. `prepare_model` then splits the module across ranks, and fills in the real
shards.
"""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.chat.chat_format import ChatFormat
from burnish.checks.parallel_layout import check_layout
from burnish.config.scale import ParallelConfig
from burnish.config.schema import Config, ModelConfig
from burnish.distributed import sampler_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.micro_batch import MicroBatch
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_parallel import PipelineStage
from burnish.distributed.pipeline_transfer import Direction
from burnish.distributed.placement import (
    LoadedShard,
    ParameterPlacement,
    Placements,
    ShardSelector,
    find_placements,
    keep_local_shards,
)
from burnish.distributed.weights import ModelWeights, ShardedWeights, local
from burnish.errors import BurnishError
from burnish.learner.custom_optimizer import CustomOptimizer
from burnish.learner.forward_backward import ForwardBackward, FsdpForwardBackward
from burnish.learner.optimizer import Optimizer, TorchOptimizer
from burnish.memory import accounting
from burnish.memory.accounting import ParameterCounts
from burnish.memory.malloc import return_freed_memory
from burnish.memory.token_budget import TokenBudget
from burnish.model import frozen, hf_layers, loading, multimodal, value_head
from burnish.model.cast_weights import choose_storage_dtypes, find_cast_weights
from burnish.model.device import choose_dtype
from burnish.model.network import Network
from burnish.model.prefix_tree import build_tree
from burnish.model.rounded_weights import RoundedWeights
from burnish.plugins.hook import Hook

T = TypeVar("T")


class ResidentValues(NamedTuple):
    """The memory of a device's weights, gradients and optimizer state, in float32 values.

    It is counted separately for the sampling phase and the training phase.
    """

    sampling: float
    training: float


class ModelPlacement:
    """Keeps models unsharded on one device. Subclasses shard them across ranks."""

    shards = 1
    """The approximate number of ranks over which one copy of the weights is sharded."""
    recomputes = True
    """Whether activation checkpointing covers every layer. Micro-batch sizes depend on this."""
    dims: ParallelDims | None = None

    def __init__(self, device: torch.device, local_processes: int = 1) -> None:
        """`local_processes` is the total number of this machine's processes that hold models."""
        self.device = device
        self.local_processes = local_processes

    def load(self, settings: ModelConfig) -> PreTrainedModel:
        """Read a model from its files."""
        return loading.load_module(settings, self.device)

    def load_frozen(self, settings: ModelConfig, dtype: torch.dtype) -> PreTrainedModel:
        """Load a model whose base weights are frozen. `dtype` is the dtype that it computes in."""
        if dtype != torch.float32 or settings.quantize:
            # Without this, each temporary float32 weight would leave a gap in the heap.
            return_freed_memory()
        return frozen.load(settings, self.device, dtype)

    def load_policy(self, settings: ModelConfig) -> PreTrainedModel:
        """Load the policy. If it is trained with LoRA, its base weights are loaded as frozen."""
        if settings.lora.rank:
            return self.load_frozen(settings, choose_dtype(settings.dtype, self.device))
        return self.load(settings)

    def fingerprint(self, module: PreTrainedModel, chat: ChatFormat) -> str:
        """Return a hash that identifies a loaded model, however it is sharded or stored."""
        return loading.fingerprint(module, chat, frozen.fingerprint_weights(module))

    def probe_context(self, module: PreTrainedModel) -> AbstractContextManager[object]:
        """Return the context in which start-up checks run the model."""
        return nullcontext()

    def check(self, network: Network) -> None:
        """Reject a model that would give wrong results under the parallel layout."""

    def count_saved_memory(self, network: Network) -> float:
        """Return the memory saved by storing frozen weights in fewer bits, in units of 4 bytes."""
        return frozen.count_weights(network.module).saved

    def resident(self, config: Config, policy: Network, counts: ParameterCounts) -> ResidentValues:
        """Count the weight, gradient and optimizer values on this device, without the sampler's."""
        values = sum(counts.resident(config, self.device.type)) / self.shards
        return ResidentValues(values, values)

    def min_across_ranks(self, token_budget: TokenBudget) -> TokenBudget:
        """Return the smallest budget of any rank, so that all ranks split their work alike."""
        return token_budget

    def copy(self, network: Network) -> Network:
        """Copy a model that is not yet sharded, for use as the reference."""
        if network.dtype == torch.float32:
            return copy.deepcopy(network)
        return frozen.copy_network(network)

    def make_critic(self, policy: Network) -> Network:
        """Copy the policy, with a value head in place of its language-model head."""
        return value_head.build_critic(policy)

    def prepare_model(self, network: Network) -> ForwardBackward:
        """Make a model ready to run, sharding it if needed. It cannot be copied afterward."""
        return ForwardBackward(network)

    def prepare_trainable(
        self, config: Config, network: Network, optimizer_hook: Hook | None = None
    ) -> tuple[ForwardBackward, Optimizer]:
        """Like `prepare_model`, for a model that is trained. It also creates the optimizer."""
        prepared, offload = self.prepare_model(network), config.parallel.offload == "optimizer"
        if optimizer_hook:
            return prepared, CustomOptimizer(prepared, config.train, optimizer_hook)
        return prepared, TorchOptimizer(prepared, config.train, offload)

    def reload(self, module: PreTrainedModel, folder: Path) -> None:
        """Overwrite the weights of a model that is in use, from a Hugging Face model folder."""
        loading.reload_weights(module, folder)

    def pop_pipeline_bytes(self) -> dict[Direction, int]:
        """Return the bytes sent to other pipeline stages since the last call."""
        return {}


class _ShardLoadingPlacement(ModelPlacement):
    """The base class of placements that load only this rank's shard of each weight."""

    def __init__(
        self,
        device: torch.device,
        local_processes: int,
        layout: ParallelConfig,
        world: ParallelAxis,
    ) -> None:
        super().__init__(device, local_processes)
        self._layout, self._world = layout, world
        self._loaded_shards: dict[Tensor, LoadedShard] = {}

    def load(self, settings: ModelConfig) -> PreTrainedModel:
        return self._load_shards(settings, torch.float32, sharded=False)

    def probe_context(self, module: PreTrainedModel) -> AbstractContextManager[object]:
        """Return a context in which the model runs only its first layers.

        This saves memory in the start-up checks, which copy each layer that they run.
        """
        return hf_layers.first_layers_only(module)

    def min_across_ranks(self, token_budget: TokenBudget) -> TokenBudget:
        budgets = [vars(budget) for budget in self._world.gather_objects(token_budget)]
        return TokenBudget(**{name: min(x[name] for x in budgets) for name in budgets[0]})

    def _load_shards(
        self,
        settings: ModelConfig,
        dtype: torch.dtype,
        sharded: bool,
        before_cast: Callable[[str, Tensor], None] = lambda name, full_weight: None,
    ) -> PreTrainedModel:
        """Read a model, and keep this rank's shards of its weights in `_loaded_shards`.

        The shards have the dtypes that `choose_storage_dtypes` gives. The returned module has only
        placeholder weights, which are always float32.
        """
        skeleton = loading.load_skeleton(settings)
        select_shard, unread = self._plan_reading(skeleton)
        dtypes = choose_storage_dtypes(skeleton, dtype, sharded)

        def select_and_cast(name: str, full_weight: Tensor) -> Tensor | None:
            shard = select_shard(name, full_weight)
            if shard is None or shard.dtype == dtypes[name]:
                return shard
            before_cast(name, full_weight)
            return shard.to(dtypes[name])

        with keep_local_shards(select_and_cast, self.device) as loaded:
            module = loading.load_module(settings, self.device, unread)
        self._loaded_shards |= loaded
        return module

    def _copy_loaded(self, network: Network) -> Network:
        """Copy a model that is not yet sharded. The copy shares its entries in `_loaded_shards`."""
        other = _copy_sharing_weights(network)
        pairs = zip(network.module.parameters(), other.module.parameters(), strict=True)
        loaded = self._loaded_shards
        loaded |= {theirs: loaded[ours] for ours, theirs in pairs if ours in loaded}
        return other

    def _take_loaded_shards(self, module: PreTrainedModel) -> dict[str, Any]:
        """Remove and return the shards that were loaded for `module`, by weight name.

        The value is None for a weight that belongs to another pipeline stage.
        """
        loaded = self._loaded_shards
        return {n: loaded.pop(p).values for n, p in module.named_parameters() if p in loaded}

    def _local_shard(self, place: ParameterPlacement, full_weight: Tensor) -> Tensor | None:
        """Return this rank's shard of a weight, or None if the weight is on another stage."""
        raise NotImplementedError

    def _is_on_this_stage(self, place: ParameterPlacement) -> bool:
        return True

    def _find_placements(self, module: PreTrainedModel) -> Placements:
        return find_placements(module, self._layout)

    def _plan_reading(self, skeleton: PreTrainedModel) -> tuple[ShardSelector, set[int]]:
        """Return a function that selects each weight's shard, and the layers to skip reading."""
        places = self._find_placements(skeleton)
        named = {name: places[p] for name, p in skeleton.named_parameters(remove_duplicate=False)}
        others = {place.layer for place in places.values() if not self._is_on_this_stage(place)}
        unread = {n for n in others if n is not None} - hf_layers.find_distinct_layers(skeleton)
        if multimodal.find_towers(skeleton):  # A tower's layers reuse the decoder's indices.
            unread = set()
        return lambda name, full_weight: self._local_shard(named[name], full_weight), unread


class ShardedPlacement(_ShardLoadingPlacement):
    """Loads one learner rank's shards of each model, under FSDP2 and any other parallelism."""

    dims: ParallelDims

    def __init__(self, local_processes: int, dims: ParallelDims) -> None:
        super().__init__(dims.device, local_processes, dims.layout, dims.world)
        self.shards, self.dims = dims.world.size // dims.replicas.size, dims
        self._prepared: dict[PreTrainedModel, tuple[PreTrainedModel, ModelWeights]] = {}
        """Maps each sharded module to a meta-device copy with full shapes, and to its weights."""

    def load_frozen(self, settings: ModelConfig, dtype: torch.dtype) -> PreTrainedModel:
        rounded = RoundedWeights(settings, dtype)
        module = self._load_shards(settings, dtype, sharded=True, before_cast=rounded.record)
        for checksums in self.dims.stages.gather_objects(rounded.checksums):
            rounded.checksums |= checksums
        rounded.attach(module)
        _freeze_cast_weights(module, dtype)
        return module

    def count_saved_memory(self, network: Network) -> float:
        values = sum(weight.numel() for weight in _find_frozen_casts(network.module))
        return values * (1 - network.dtype.itemsize / 4)

    def fingerprint(self, module: PreTrainedModel, chat: ChatFormat) -> str:
        loaded = self._loaded_shards
        own = {n: loaded[p].fingerprint_bytes for n, p in module.named_parameters() if p in loaded}
        samples = {n: x for some in self.dims.stages.gather_objects(own) for n, x in some.items()}
        return loading.fingerprint(module, chat, samples.values())

    def resident(self, config: Config, policy: Network, counts: ParameterCounts) -> ResidentValues:
        """Count the values on this device, including the weights that FSDP2 all-gathers."""
        stored, layout = super().resident(config, policy, counts).sampling, self._layout
        kinds = accounting.count_by_class(policy.module, layout)
        stages = (accounting.count_on_stage(kinds, layout, n) for n in range(layout.pipeline))
        gathered = max(accounting.gathered_bytes(x, policy.dtype.itemsize) for x in stages)
        return ResidentValues(stored, stored + gathered / 4)

    def check(self, network: Network) -> None:
        if len(set(self._world.gather_objects(network.tier))) > 1:
            raise BurnishError(
                "The start-up parity check passed on some ranks and failed on others. "
                "Set model.tier=plain."
            )
        if self._layout.is_model_parallel:
            with self.probe_context(network.module):
                check_layout(network, _copy_sharing_weights(network), self.dims)

    def copy(self, network: Network) -> Network:
        other = self._copy_loaded(network)
        _freeze_cast_weights(other.module, other.dtype)
        return other

    def make_critic(self, policy: Network) -> Network:
        return value_head.with_value_head(self._copy_loaded(policy), bias=True)

    def prepare_model(self, network: Network) -> ForwardBackward:
        module, dims = network.module, self.dims
        skeleton = copy_without_weights(module, module, "meta")
        places, loaded = self._find_placements(module), self._take_loaded_shards(module)
        places |= {x: replace(places[x], dtype=network.dtype) for x in _find_frozen_casts(module)}
        named = {name: places[weight] for name, weight in module.named_parameters()}
        network = PipelineStage(dims).connect(replace(network, runs_on=self.device))
        weights = ShardedWeights(module, named, dims)
        self._prepared[module] = skeleton, weights
        _remove_weights(module, {p for p, x in places.items() if not self._is_on_this_stage(x)})
        for name, weight in module.named_parameters():
            piece, dtype = named[name].local_piece(dims, weight.data), named[name].dtype
            # A placeholder needs only the right shape and dtype, as its values are filled in below.
            # Weights that were not read from files (an adapter, a value head) are already real.
            placeholder = weight.data.flatten().view(dtype)[: piece.numel()].view(piece.shape)
            weight.data = placeholder if name in loaded else piece.to(dtype).contiguous()
        forward_backward = FsdpForwardBackward(network, weights, dims)
        for name, weight in module.named_parameters():
            if name in loaded:
                local(weight).copy_(loaded.pop(name))
        # In its first pass, FSDP2 fixes its storage and which parameters are trained.
        forward_backward.run_probe(MicroBatch(build_tree([(1,)]), [0], [1]))
        return forward_backward

    def reload(self, module: PreTrainedModel, folder: Path) -> None:
        skeleton, weights = self._prepared[module]
        select_shard, unread = self._plan_reading(skeleton)
        with keep_local_shards(select_shard, torch.device("cpu")) as loaded:
            saved = dict(loading.load_like(skeleton, folder, unread).named_parameters())
        with weights.overwriting() as own:
            for name, weight in own.items():
                local(weight).copy_(loaded[saved[name]].values)  # type: ignore[arg-type]

    def pop_pipeline_bytes(self) -> dict[Direction, int]:
        channels = self.dims.channels.outgoing
        return {direction: channel.pop_bytes_sent() for direction, channel in channels.items()}

    def _is_on_this_stage(self, place: ParameterPlacement) -> bool:
        return self.dims.stages.index in place.stages

    def _local_shard(self, place: ParameterPlacement, full_weight: Tensor) -> Tensor | None:
        shard = place.local_shard(self.dims, place.local_piece(self.dims, full_weight))
        return shard if self._is_on_this_stage(place) else None


class SamplerPlacement(_ShardLoadingPlacement):
    """Loads the policy, in the compute dtype, for a sampler worker that has its own device.

    If `axis` has several ranks, the sampler is tensor-parallel, and each rank holds only its
    shards.
    """

    def __init__(
        self, device: torch.device, local_processes: int, axis: ParallelAxis, sharded_learner: bool
    ) -> None:
        super().__init__(device, local_processes, sampler_parallel.sampler_layout(axis), axis)
        self.shards, self._sharded_learner = axis.size, sharded_learner

    def load_policy(self, settings: ModelConfig) -> PreTrainedModel:
        # Without this, each temporary float32 weight would leave a gap in the heap.
        return_freed_memory()
        dtype = choose_dtype(settings.dtype, self.device)
        return self._load_shards(settings, dtype, self._sharded_learner)

    def shard(self, network: Network) -> tuple[Network, sampler_parallel.PieceSelector | None]:
        """Replace the placeholder weights with this rank's shards.

        Returns the network and, if it is tensor-parallel, a function that selects a shard from a
        full weight.
        """
        module, select_piece = network.module, None
        dtypes = choose_storage_dtypes(module, network.dtype, self._sharded_learner)
        if self.shards > 1:
            network, select_piece = sampler_parallel.parallelize(network, self._world)
        loaded = self._take_loaded_shards(module)
        for name, weight in module.named_parameters():
            if name in loaded:
                weight.data = loaded.pop(name).to(self.device, dtypes[name])
            elif select_piece:  # An adapter was not read from files, so it is sharded here.
                weight.data = select_piece(name, weight.data)
        return network, select_piece

    def _local_shard(self, place: ParameterPlacement, full_weight: Tensor) -> Tensor:
        return place.piece(full_weight, self._world).contiguous()


def copy_without_weights(holder: T, module: nn.Module, device: str | None = None) -> T:
    """Deep-copy `holder`, an object that contains `module`, without copying the weights.

    The copy's parameters are empty. With `device="meta"`, they keep their shapes.
    """
    memo = {
        id(p): nn.Parameter(p.new_empty(p.shape if device else 0, device=device), p.requires_grad)
        for p in module.parameters()
    }
    return copy.deepcopy(holder, memo)


def _freeze_cast_weights(module: PreTrainedModel, dtype: torch.dtype) -> None:
    """Freeze the weights that can be stored in `dtype` instead of float32.

    `prepare_model` later casts these weights to `dtype`, but only if they are frozen.
    """
    for weight in find_cast_weights(module, sharded=True) if dtype != torch.float32 else ():
        weight.requires_grad_(False)


def _find_frozen_casts(module: PreTrainedModel) -> list[Tensor]:
    """Return the weights that a sharded learner stores in the compute dtype."""
    return [x for x in find_cast_weights(module, sharded=True) if not x.requires_grad]


def _copy_sharing_weights(network: Network) -> Network:
    memo = {id(p): nn.Parameter(p.data, p.requires_grad) for p in network.module.parameters()}
    return copy.deepcopy(network, memo)


def _remove_weights(module: PreTrainedModel, weights: set[Tensor]) -> None:
    """Remove `weights`. Emptied layers stay in place, so that the others keep their names."""
    for layer in hf_layers.layer_stack(module):
        if weights.issuperset(layer.parameters()):
            for name, _ in list(layer.named_children()):
                delattr(layer, name)
    for owner in module.modules():
        for name, weight in list(owner.named_parameters(recurse=False)):
            if weight in weights:
                owner.register_parameter(name, None)
