"""How a process holds its models: whole, or as one rank's parts."""

import copy
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.chat.chat_format import ChatFormat
from burnish.checks.parallel_layout import check_layout
from burnish.config.scale import ParallelConfig
from burnish.config.schema import ModelConfig
from burnish.distributed import pipeline_stage, sampler_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.dtensor import local
from burnish.distributed.loading import Kept, PartOf, keeping_parts
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_transfer import Direction
from burnish.distributed.placement import ParameterPlacement, find_places
from burnish.distributed.weights import ModelWeights, ShardedWeights, axes_of
from burnish.errors import BurnishError
from burnish.learner.forward_backward import ForwardBackward, FsdpForwardBackward
from burnish.memory.token_budget import TokenBudget
from burnish.model import hf_internals, loading, value_head
from burnish.model.network import Network

T = TypeVar("T")


class ModelPlacement:
    """Whole."""

    shards = 1
    """About how many ranks share one copy of the weights."""
    grid: ParallelDims | None = None

    def __init__(self, device: torch.device, neighbours: int = 1) -> None:
        """`neighbours` is how many processes with models are on this machine, this one too."""
        self.device = device
        self.neighbours = neighbours

    def load(self, settings: ModelConfig) -> PreTrainedModel:
        return loading.load_module(settings, self.device)

    def fingerprint(self, module: PreTrainedModel, chat: ChatFormat) -> str:
        return loading.fingerprint(module, chat)

    def probing(self, module: PreTrainedModel) -> AbstractContextManager[object]:
        """The context for the checks at start-up."""
        return nullcontext()

    def check(self, network: Network) -> None:
        """Refuse a model that the layout would not compute rightly."""

    def agree(self, room: TokenBudget) -> TokenBudget:
        """What fits on every rank. Those that share work must cut it alike."""
        return room

    def copy(self, network: Network) -> Network:
        return copy.deepcopy(network)

    def critic_of(self, policy: Network) -> Network:
        return value_head.critic_of(policy)

    def settle(self, network: Network) -> ForwardBackward:
        """Make it ready to run. It cannot be copied after this."""
        return ForwardBackward(network)

    def reload(self, module: PreTrainedModel, folder: Path) -> None:
        """Overwrite a settled module from the files of a whole one."""
        loading.reload_weights(module, folder)

    def take_traffic(self) -> dict[Direction, int]:
        """Bytes that have left for other stages since this was last called."""
        return {}


class _PartHolding(ModelPlacement):
    """Until a module is settled, its weights are stand-ins: see `loading.py`."""

    def __init__(
        self, device: torch.device, neighbours: int, layout: ParallelConfig, world: ParallelAxis
    ) -> None:
        super().__init__(device, neighbours)
        self._layout, self._world = layout, world
        self._kept: dict[Tensor, Kept] = {}

    def load(self, settings: ModelConfig) -> PreTrainedModel:
        part_of, unread = self._reading(loading.load_skeleton(settings))
        with keeping_parts(part_of, self.device) as kept:
            module = loading.load_module(settings, self.device, unread)
        self._kept |= kept
        return module

    def probing(self, module: PreTrainedModel) -> AbstractContextManager[object]:
        """A pass through all layers would make copies of them all, cast or rearranged."""
        return hf_internals.first_layers_only(module)

    def agree(self, room: TokenBudget) -> TokenBudget:
        rooms = self._world.everyone(room)
        return TokenBudget(**{name: min(vars(x)[name] for x in rooms) for name in vars(room)})

    def copy(self, network: Network) -> Network:
        other = _sharing_values(network)
        pairs = zip(network.module.parameters(), other.module.parameters(), strict=True)
        self._kept |= {theirs: self._kept[ours] for ours, theirs in pairs if ours in self._kept}
        return other

    def _part(self, place: ParameterPlacement, whole: Tensor) -> Tensor | None:
        raise NotImplementedError

    def _holds(self, place: ParameterPlacement) -> bool:
        return True

    def _places(self, module: PreTrainedModel) -> dict[Tensor, ParameterPlacement]:
        return find_places(module, self._layout)

    def _reading(self, skeleton: PreTrainedModel) -> tuple[PartOf, set[int]]:
        """What to keep of each weight, and the layers that need not be read."""
        places = self._places(skeleton)
        named = {name: places[p] for name, p in skeleton.named_parameters(remove_duplicate=False)}
        others = {place.layer for place in places.values() if not self._holds(place)}
        unread = {n for n in others if n is not None} - hf_internals.first_of_each_kind(skeleton)
        return lambda name, whole: self._part(named[name], whole), unread


class ShardedPlacement(_PartHolding):
    """A rank of the learner."""

    grid: ParallelDims

    def __init__(self, neighbours: int, grid: ParallelDims) -> None:
        super().__init__(grid.device, neighbours, grid.layout, grid.world)
        self.shards, self.grid = grid.world.size // grid.copies.size, grid
        self._settled: dict[PreTrainedModel, tuple[PreTrainedModel, ModelWeights]] = {}
        """For each module, one with the shapes of the whole, and its weights."""

    def fingerprint(self, module: PreTrainedModel, chat: ChatFormat) -> str:
        read = {n: self._kept[p].spread for n, p in module.named_parameters() if p in self._kept}
        spreads = {n: x for some in self.grid.stages.everyone(read) for n, x in some.items()}
        return loading.fingerprint(module, chat, spreads.values())

    def check(self, network: Network) -> None:
        if len(set(self._world.everyone(network.shared))) > 1:
            raise BurnishError("The ranks differ on the parity check. Set model.tier=plain.")
        if self._layout.cuts_model:
            with self.probing(network.module):
                check_layout(network, _sharing_values(network), self.grid)

    def critic_of(self, policy: Network) -> Network:
        return value_head.with_value_head(self.copy(policy), bias=True)

    def settle(self, network: Network) -> ForwardBackward:
        module, grid = network.module, self.grid
        skeleton, places = hollow(module, module, "meta"), self._places(module)
        named = {name: places[weight] for name, weight in module.named_parameters()}
        kept = {n: self._kept.pop(p) for n, p in module.named_parameters() if p in self._kept}
        network = pipeline_stage.connect(replace(network, runs_on=self.device), grid)
        weights = ShardedWeights(module, named, grid)
        self._settled[module] = skeleton, weights
        _drop(module, {weight for weight, place in places.items() if not self._holds(place)})
        for name, weight in module.named_parameters():
            piece = named[name].piece(weight.data, axes_of(named[name], grid)[0])
            # Of a stand-in only the shape matters. The others are an adapter's or a value head's.
            blank = weight.data.flatten()[: piece.numel()].view(piece.shape)
            weight.data = blank if name in kept else piece.contiguous()
        passes = FsdpForwardBackward(network, weights, grid)
        for name, weight in module.named_parameters():
            if name in kept:
                local(weight).copy_(kept.pop(name).part)  # type: ignore[arg-type]
        passes.warm_up()
        return passes

    def reload(self, module: PreTrainedModel, folder: Path) -> None:
        skeleton, weights = self._settled[module]
        part_of, unread = self._reading(skeleton)
        with keeping_parts(part_of, torch.device("cpu")) as kept:
            saved = dict(loading.load_like(skeleton, folder, unread).named_parameters())
        with weights.overwriting() as own:
            for name, weight in own.items():
                local(weight).copy_(kept[saved[name]].part)  # type: ignore[arg-type]

    def take_traffic(self) -> dict[Direction, int]:
        return {way: edge.take_count() for way, edge in self.grid.edges.leaving.items()}

    def _holds(self, place: ParameterPlacement) -> bool:
        return self.grid.stages.index in place.stages

    def _part(self, place: ParameterPlacement, whole: Tensor) -> Tensor | None:
        cut, shards = axes_of(place, self.grid)
        piece = place.piece(whole, cut)
        return piece[shards.chunk(len(piece))] if self._holds(place) else None


class SamplerPlacement(_PartHolding):
    """A rank of a tensor-parallel sampler with devices of its own."""

    def __init__(self, device: torch.device, neighbours: int, axis: ParallelAxis) -> None:
        super().__init__(device, neighbours, sampler_parallel.layout_of(axis), axis)
        self.shards = axis.size

    def cut(self, network: Network) -> tuple[Network, sampler_parallel.PieceOf]:
        """Put this rank's pieces in place of the stand-ins."""
        made, piece_of = sampler_parallel.cut(network, self._world)
        for name, weight in network.module.named_parameters():
            part = self._kept.pop(weight).part if weight in self._kept else None
            weight.data = piece_of(name, weight.data) if part is None else part.to(self.device)
        return made, piece_of

    def _part(self, place: ParameterPlacement, whole: Tensor) -> Tensor:
        return place.piece(whole, self._world).contiguous()


def hollow(holder: T, module: nn.Module, device: str | None = None) -> T:
    """A copy of what holds `module`. Its parameters are empty, or on `device` have only shapes."""
    memo = {
        id(p): nn.Parameter(p.new_empty(p.shape if device else 0, device=device), p.requires_grad)
        for p in module.parameters()
    }
    return copy.deepcopy(holder, memo)


def _sharing_values(network: Network) -> Network:
    memo = {id(p): nn.Parameter(p.data, p.requires_grad) for p in network.module.parameters()}
    return copy.deepcopy(network, memo)


def _drop(module: PreTrainedModel, weights: set[Tensor]) -> None:
    """Those of other stages. Their layers stay, empty, so that the names of ours do too."""
    for layer in hf_internals.layer_stack(module):
        if weights.issuperset(layer.parameters()):
            for name, _ in list(layer.named_children()):
                delattr(layer, name)
    for owner in module.modules():
        for name, weight in list(owner.named_parameters(recurse=False)):
            if weight in weights:
                owner.register_parameter(name, None)
