"""A rank's models as Megatron's. Each is read in parts, as under the default backend."""

import logging
from collections import Counter
from dataclasses import replace
from importlib.metadata import version
from typing import get_args

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.backends.megatron import model, table
from burnish.backends.megatron.optimizer import MegatronOptimizer, Training
from burnish.backends.megatron.passes import MegatronPasses
from burnish.backends.megatron.probe import check_scores
from burnish.backends.megatron.settings import Settings
from burnish.backends.megatron.weights import MegatronWeights
from burnish.config.schema import Config
from burnish.model.head import Head
from burnish.model.network import Network
from burnish.model.stored import layer_of
from burnish.model.values import ValueHead
from burnish.parallel.boundary import Way
from burnish.parallel.grid import Grid
from burnish.parallel.holding import ShardHolding, hollow
from burnish.parallel.places import Place
from burnish.parallel.weights import axes_of

log = logging.getLogger(__name__)


class MegatronHolding(ShardHolding):
    def __init__(self, config: Config, neighbours: int, grid: Grid) -> None:
        self._settings = settings = Settings(config, grid.device)
        super().__init__(neighbours, model.join(config, grid))
        self.distributes, self._traffic = settings.distributes, Counter[Way]()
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

    def settle(self, network: Network) -> MegatronPasses:
        return self._settle(network, trained=False)[0]

    def settle_trained(self, network: Network) -> tuple[MegatronPasses, MegatronOptimizer]:
        passes, training = self._settle(network, trained=True)
        assert training
        return passes, MegatronOptimizer(training, passes.weights, self._layout.offload)

    def take_traffic(self) -> dict[Way, int]:
        taken = {way: self._traffic.pop(way, 0) for way in get_args(Way)}
        return taken if self._layout.pipeline > 1 else {}

    def _settle(self, network: Network, trained: bool) -> tuple[MegatronPasses, Training | None]:
        module, grid, settings = network.module, self.grid, self._settings
        valued, config = isinstance(network.head, ValueHead), settings.transformer(module)
        chunks = list(model.build(config, module, grid, valued))
        slots = table.find_slots(chunks, {n: len(x) for n, x in self._pieces(module).items()})
        training = Training(chunks, settings) if trained else None

        skeleton, places = hollow(module, module, "meta"), self._places(module)
        named = {name: places[p] for name, p in module.named_parameters() if places[p].stages}
        masters = training.masters() if training else None
        weights = MegatronWeights(skeleton, named, grid, slots, masters)
        weights.assign(self._take_parts(module, places))
        self._settled[skeleton] = skeleton, weights
        shapes = Network(skeleton, Head(), False, network.dtype, runs_on=self.device)
        run = training.chunks if training else chunks
        passes = MegatronPasses(shapes, weights, grid, run, self._traffic)
        if not valued:  # a value head starts at 0, and would show nothing
            # Transformer Engine multiplies float32 in TF32.
            check_scores(network, passes, settings.dtype == torch.float32 and not settings.engine)
            weights.take_count()
        if self._layout.offload == "parameters":
            weights.put_away()
        return passes, training

    def _take_parts(
        self, module: PreTrainedModel, places: dict[Tensor, Place]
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

    def _places(self, module: PreTrainedModel) -> dict[Tensor, Place]:
        """All ranks call this. An output layer that a value head has replaced is on no stage."""
        layers = self.grid.stages.everyone(model.own_layers(self._settings.transformer(module)))
        stage_of = {layer: stage for stage, some in enumerate(layers) for layer in some}
        last, places = len(layers) - 1, dict[Tensor, Place]()
        for name, weight in module.named_parameters(remove_duplicate=False):
            row, layer = table.row_of(name), layer_of(name)
            place = places.get(weight) or Place(
                weight.shape, weight.requires_grad, layer, (), row.join == "experts", row.cut
            )
            end = 0 if name == table.EMBEDDING else last
            stages = {end if layer is None else stage_of[layer]}
            if name == table.HEAD and hasattr(module, "score"):
                stages = set()
            places[weight] = replace(place, stages=tuple(sorted({*place.stages, *stages})))
        return places
