"""What a worker holds as a rank of the learner: the objects that a run in one process has."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.algorithms.algorithm import Algorithm
from burnish.backends import find_backend
from burnish.codecs.coder import CodecStats
from burnish.config.schema import Config
from burnish.distributed import sharded_checkpoint
from burnish.distributed.parallel_dims import axis_of, build_parallel_dims
from burnish.distributed.rendezvous import Rendezvous, WeightChannel, join_ranks
from burnish.inference.sampler_server import SamplerServer
from burnish.launch.build_models import build_models, load_models
from burnish.learner.sharded_model import ModelPlacement
from burnish.learner.torch_learner import TorchLearner
from burnish.memory.allocator import keep_freed_memory, return_freed_memory
from burnish.model import loading
from burnish.model.device import choose_device, choose_dtype, release_memory
from burnish.plugins import shipping
from burnish.plugins.serialization import SerializedFunction
from burnish.runs.atomic import writing
from burnish.runs.formats import SHARDS
from burnish.types import Metrics
from burnish.weight_sync import broadcast, buckets, engine_format
from burnish.weight_sync.direct_transfer import WeightSender


class RankSpec(NamedTuple):
    config: Config
    longest: int
    device: str
    meeting: Rendezvous
    neighbours: int


def make_algorithm(
    config: Config, shipment: shipping.SourceBundle, parcels: Mapping[str, bytes]
) -> Algorithm | None:
    """`parcels` are the parts that were passed from Python."""
    shipping.receive(shipment)
    given = {name: SerializedFunction(parcel).function for name, parcel in parcels.items()}
    if config.algorithm.offline:
        return None
    algorithm = Algorithm(config.algorithm, config.critic, given)
    algorithm.loss_check.run_on_made_up_episodes()  # once it passes, real updates skip the check
    return algorithm


class LearnerWorker:
    def __init__(self, briefing: RankSpec, number: int, algorithm: Algorithm | None) -> None:
        self._config = config = briefing.config
        self._first, self._meeting = number == 0, briefing.meeting
        self._device = device = choose_device(briefing.device)
        self._dtype = choose_dtype(config.model.dtype, device)
        holding, self._saving_group = ModelPlacement(device, briefing.neighbours), None
        layout, timeout, peers = config.parallel, briefing.meeting.timeout, None
        if config.sharded:
            return_freed_memory()
            join_ranks(briefing.meeting, "ranks", number, layout.ranks, device)
            grid = build_parallel_dims(layout, device, timeout)
            holding = find_backend(config).hold(briefing.neighbours, grid)
            self._saving_group = dist.new_group(backend="gloo", timeout=timeout)
            if config.samples_on_ranks and layout.sampler_tensor > 1:
                peers = axis_of(torch.arange(layout.ranks).view(-1, layout.sampler_tensor), timeout)
        loaded = load_models(config, holding, loading.load_tokenizer(config.model))
        self._holding, self._fingerprints = holding, loaded.fingerprints
        self.models = build_models(config, holding, loaded, algorithm, briefing.longest, peers)
        self.serving = SamplerServer(self.models.sampler) if self.models.sampler else None
        self._links: dict[str, WeightChannel] = {}
        self._snapshots: dict[str, dict[str, Tensor]] = {}
        if not config.sharded:
            keep_freed_memory()

    def describe(self) -> tuple[Mapping[str, str], list[str], str]:
        """The models' fingerprints, the names of those that there are, and what they compute in."""
        roles = [x for x in ("policy", "reference", "critic", "teacher") if getattr(self.models, x)]
        return self._fingerprints, roles, str(self._dtype).removeprefix("torch.")

    def begin(self, step: int) -> None:
        self._holding.take_traffic()  # an evaluation's traffic is left out
        self.models.begin(step)

    def report(self) -> tuple[Metrics, CodecStats]:
        """What has crossed between this rank and other stages in the step, and its codec's sums."""
        sent = {f"pipeline/bytes_{way}": n for way, n in self._holding.take_traffic().items()}
        each = (learner.store.weights.take_count() for learner in self.models.learners)
        totals = {"pipeline/bytes_sent": sum(sent.values()), "pipeline/weight_bytes": sum(each)}
        return {**totals, **sent} if sent else {}, self.models.tally()

    def snapshot(self, role: str) -> None:
        if self.serving:  # a session that was cut off has stand-ins for some of the layers
            self.serving.end_session()
        learner: TorchLearner = getattr(self.models, role)
        self._snapshots[role] = sharded_checkpoint.snapshot(learner.tensors())

    def write_snapshot(self, role: str, folder: Path) -> None:
        """Not on the main lane."""
        with writing(folder):
            sharded_checkpoint.write(self._snapshots.pop(role), folder / SHARDS, self._saving_group)

    def export(self, folder: Path) -> None:
        """The first rank gathers the whole model, in host memory."""
        policy, twins = self.models.policy, self.models.twins
        if twins:
            twins.whole.fill(policy.weights(), torch.device("cpu") if self._first else None)
        if self._first:
            with writing(folder):
                (twins or policy).store.export(folder)
        if twins:
            twins.whole.empty(self._device)

    def wake(self) -> None:
        """Let this rank's own sampler have the policy's weights."""
        self.sleep()
        if twins := self.models.twins:
            twins.sampled.fill(self.models.policy.weights(), self._device)

    def sleep(self) -> None:
        assert self.serving
        self.serving.end_session()
        if twins := self.models.twins:
            twins.sampled.empty(self._device)

    def connect(self, name: str) -> None:
        self._links[name] = WeightChannel(self._meeting, name, True, self._device)

    def send(self, names: Sequence[str]) -> tuple[buckets.TransferReceipt, dict[str, str]]:
        """Over those of these links that are this rank's."""
        links = {name: self._links[name] for name in names if name in self._links}
        megabytes = self._config.parallel.bucket_mb
        return broadcast.send_over(links, self.models.policy.store, megabytes, self._device)

    def publish(self, folder: Path) -> None:
        with writing(folder):
            engine_format.write_published(
                self.models.policy.store, self._form, folder if self._first else None
            )
        release_memory(self._device)  # an engine may be about to wake on this device

    @cached_property
    def sender(self) -> WeightSender:
        store = self.models.policy.store
        return WeightSender(self._config, store, self._form, self._device, self._first)

    @cached_property
    def _form(self) -> engine_format.EngineWeightFormat:
        """An engine that starts from an FP8 checkpoint takes only that form."""
        quantisation = loading.load_quantisation(self._config.model)
        return engine_format.EngineWeightFormat(
            self._dtype, self._config.parallel.bucket_mb, quantisation
        )
