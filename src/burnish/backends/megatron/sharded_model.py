"""A rank's models as Megatron's. Each is read in parts, as under the default backend."""

import logging
from collections import Counter
from dataclasses import replace
from importlib.metadata import version
from typing import get_args

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.backends.megatron import model, weight_mapping
from burnish.backends.megatron.forward_backward import MegatronForwardBackward
from burnish.backends.megatron.optimizer import MegatronOptimizer, TrainableModels
from burnish.backends.megatron.probe import check_scores
from burnish.backends.megatron.settings import MegatronConfigs
from burnish.backends.megatron.weights import MegatronWeights
from burnish.config.schema import Config
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_transfer import Direction
from burnish.distributed.placement import ParameterPlacement
from burnish.distributed.weights import axes_of
from burnish.learner.sharded_model import ShardedPlacement, hollow
from burnish.model.head import LogProbHead
from burnish.model.network import Network
from burnish.model.value_head import ValueHead
from burnish.model.weight_files import layer_of

log = logging.getLogger(__name__)


class MegatronPlacement(ShardedPlacement):
    def __init__(self, config: Config, neighbours: int, grid: ParallelDims) -> None:
        self._settings = settings = MegatronConfigs(config, grid.device)
        super().__init__(neighbours, model.join(config, grid))
        self.distributes, self._traffic = settings.distributes, Counter[Direction]()
        log.info(
            "The learner is Megatron-Core %s, with %s layers%s.",
            version("megatron-core"),
            "Transformer Engine's" if settings.engine else "its local",
            " and its distributed optimizer" * settings.distributes,
        )

    def check(self, network: Network) -> None:
        """That is done once it is settled, on its real weights."""

    def share_of(self, module: PreTrainedModel) -> float:
        """Of its parameters, what this rank computes with."""
        held = self._pieces(module).values()
        return sum(x.numel() for x in held) / sum(x.numel() for x in module.parameters())

    def settle(self, network: Network) -> MegatronForwardBackward:
        return self._settle(network, trained=False)[0]

    def settle_trained(self, network: Network) -> tuple[MegatronForwardBackward, MegatronOptimizer]:
        passes, training = self._settle(network, trained=True)
        assert training
        return passes, MegatronOptimizer(training, passes.weights, self._layout.offload)

    def take_traffic(self) -> dict[Direction, int]:
        taken = {way: self._traffic.pop(way, 0) for way in get_args(Direction)}
        return taken if self._layout.pipeline > 1 else {}

    def _settle(
        self, network: Network, trained: bool
    ) -> tuple[MegatronForwardBackward, TrainableModels | None]:
        module, grid, settings = network.module, self.grid, self._settings
        valued, config = isinstance(network.head, ValueHead), settings.transformer(module)
        chunks = list(model.build(config, module, grid, valued))
        slots = weight_mapping.find_slots(
            chunks, {n: len(x) for n, x in self._pieces(module).items()}
        )
        training = TrainableModels(chunks, settings) if trained else None

        skeleton, places = hollow(module, module, "meta"), self._places(module)
        named = {name: places[p] for name, p in module.named_parameters() if places[p].stages}
        masters = training.masters() if training else None
        weights = MegatronWeights(skeleton, named, grid, slots, masters)
        weights.assign(self._take_parts(module, places))
        self._settled[skeleton] = skeleton, weights
        shapes = Network(skeleton, LogProbHead(), False, network.dtype, runs_on=self.device)
        run = training.chunks if training else chunks
        passes = MegatronForwardBackward(shapes, weights, grid, run, self._traffic)
        if not valued:  # a value head starts at 0, and would show nothing
            # Transformer Engine multiplies float32 in TF32.
            check_scores(network, passes, settings.dtype == torch.float32 and not settings.engine)
            weights.take_count()
        if self._layout.offload == "parameters":
            weights.put_away()
        return passes, training

    def _take_parts(
        self, module: PreTrainedModel, places: dict[Tensor, ParameterPlacement]
    ) -> dict[str, Tensor]:
        """Those that were read, and those of a value head."""
        parts = {
            name: self._kept.pop(p).part if p in self._kept else self._part(places[p], p.data)
            for name, p in module.named_parameters()
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _pieces(self, module: PreTrainedModel) -> dict[str, Tensor]:
        """With only their shapes."""
        places = self._places(module)
        held = {n: places[p] for n, p in module.named_parameters() if self._holds(places[p])}
        return {
            name: place.piece(torch.empty(place.shape, device="meta"), axes_of(place, self.grid)[0])
            for name, place in held.items()
        }

    def _places(self, module: PreTrainedModel) -> dict[Tensor, ParameterPlacement]:
        """All ranks call this. An output layer that a value head has replaced is on no stage."""
        layers = self.grid.stages.everyone(model.own_layers(self._settings.transformer(module)))
        stage_of = {layer: stage for stage, some in enumerate(layers) for layer in some}
        last, places = len(layers) - 1, dict[Tensor, ParameterPlacement]()
        for name, weight in module.named_parameters(remove_duplicate=False):
            row, layer = weight_mapping.row_of(name), layer_of(name)
            place = places.get(weight) or ParameterPlacement(
                weight.shape, weight.requires_grad, layer, (), row.join == "experts", row.cut
            )
            end = 0 if name == weight_mapping.EMBEDDING else last
            stages = {end if layer is None else stage_of[layer]}
            if name == weight_mapping.HEAD and hasattr(module, "score"):
                stages = set()
            places[weight] = replace(place, stages=tuple(sorted({*place.stages, *stages})))
        return places
