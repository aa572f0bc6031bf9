"""What a worker holds as a sampler with a device of its own, or as one rank of such a sampler."""

from collections.abc import Iterator

import torch
from torch import Tensor

from burnish.distributed.rendezvous import WeightChannel, join_ranks
from burnish.distributed.sampler_parallel import PieceOf
from burnish.distributed.weights import ModelWeights
from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.inference.sampler_server import SamplerServer
from burnish.launch.build_models import build_sampler
from burnish.launch.learner_worker import RankSpec
from burnish.launch.prepare_tasks import make_chat
from burnish.learner.sharded_model import ModelPlacement, SamplerPlacement
from burnish.memory.allocator import keep_freed_memory
from burnish.model import loading
from burnish.model.device import choose_device
from burnish.weight_sync import buckets


class SamplerWorker:
    def __init__(self, briefing: RankSpec, name: str, rank: int) -> None:
        """Its ranks find each other by `name`."""
        self._briefing = briefing
        config, self._device = briefing.config, choose_device(briefing.device)
        holding, peers = ModelPlacement(self._device, briefing.neighbours), None
        if (ranks := config.parallel.sampler_tensor) > 1:
            peers = join_ranks(briefing.meeting, name, rank, ranks, self._device)
            holding = SamplerPlacement(self._device, briefing.neighbours, peers)
        module = holding.load(config.model)
        chat = make_chat(config, loading.load_tokenizer(config.model), module.generation_config)
        network, cache = build_sampler(config, holding, module, briefing.longest)
        self._shapes = ModelWeights(module).shapes(trained=True)
        self._piece_of: PieceOf | None = None
        if isinstance(holding, SamplerPlacement):
            network, self._piece_of = holding.cut(network)
        self._own = ModelWeights(module).own(trained=True)
        self.serving = SamplerServer(
            BuiltinSampler(network, chat, cache, None, config.moe.replay, peers)
        )
        self._link: WeightChannel
        keep_freed_memory()

    def connect(self, name: str) -> None:
        self._link = WeightChannel(self._briefing.meeting, name, False, self._device)

    def receive(self) -> buckets.TransferReceipt:
        """A rank takes each weight whole, and keeps its piece."""
        self.serving.end_session()
        sums, piece_of = {}, self._piece_of

        def places() -> Iterator[Tensor]:
            for name, shape in self._shapes.items():
                whole = torch.empty(shape, device=self._device) if piece_of else self._own[name]
                yield whole
                sums[name] = int(buckets.checksum(whole))
                if piece_of:
                    self._own[name].copy_(piece_of(name, whole))

        count = sum(shape.numel() for shape in self._shapes.values())
        bucket = buckets.make_bucket(count, self._briefing.config.parallel.bucket_mb, self._device)
        buckets.collect(places(), count, bucket, self._link.carry)
        return buckets.TransferReceipt(4 * count, sums)
