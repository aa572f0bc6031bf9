"""What a worker holds as a sampler with a device of its own, or as one rank of such a sampler."""

from collections.abc import Iterator

import torch
from torch import Tensor

from burnish.launch.fit import make_chat
from burnish.launch.models import build_sampler
from burnish.launch.rank import Briefing
from burnish.model import files
from burnish.model.allocator import keep_freed_memory
from burnish.model.device import choose_device
from burnish.parallel import buckets
from burnish.parallel.holding import Holding, SamplerHolding
from burnish.parallel.meeting import Link, join_ranks
from burnish.parallel.sampling import PieceOf
from burnish.parallel.weights import Weights
from burnish.samplers.builtin import BuiltinSampler
from burnish.samplers.serving import Serving


class LoneSampler:
    def __init__(self, briefing: Briefing, name: str, rank: int) -> None:
        """Its ranks find each other by `name`."""
        self._briefing = briefing
        config, self._device = briefing.config, choose_device(briefing.device)
        holding, peers = Holding(self._device, briefing.neighbours), None
        if (ranks := config.parallel.sampler_tensor) > 1:
            peers = join_ranks(briefing.meeting, name, rank, ranks, self._device)
            holding = SamplerHolding(self._device, briefing.neighbours, peers)
        module = holding.load(config.model)
        chat = make_chat(config, files.load_tokenizer(config.model), module.generation_config)
        network, cache = build_sampler(config, holding, module, briefing.longest)
        self._shapes = Weights(module).shapes(trained=True)
        self._piece_of: PieceOf | None = None
        if isinstance(holding, SamplerHolding):
            network, self._piece_of = holding.cut(network)
        self._own = Weights(module).own(trained=True)
        self.serving = Serving(BuiltinSampler(network, chat, cache, None, config.moe.replay, peers))
        self._link: Link
        keep_freed_memory()

    def connect(self, name: str) -> None:
        self._link = Link(self._briefing.meeting, name, False, self._device)

    def receive(self) -> buckets.Receipt:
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
        return buckets.Receipt(4 * count, sums)
