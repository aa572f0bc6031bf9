"""What runs inside a worker: one rank of the learner, or of a dedicated built-in sampler."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.algorithms.algorithm import Algorithm
from burnish.backends import find_backend
from burnish.config.schema import Config
from burnish.distributed import sharded_checkpoint
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.parallel_dims import build_axis, build_parallel_dims
from burnish.distributed.rendezvous import Rendezvous, join_process_group
from burnish.distributed.weights import ModelWeights
from burnish.inference.engine import Engine
from burnish.inference.sampler_server import SAMPLER_SERVER, SamplerServer
from burnish.launch.build_models import build_models, build_sampler, load_models
from burnish.launch.prepare_tasks import make_chat
from burnish.learner.custom_optimizer import load_optimizer
from burnish.learner.sharded_model import ModelPlacement, SamplerPlacement
from burnish.memory.accounting import sampler_stores_casts
from burnish.memory.cuda_allocator import enable_expandable_segments
from burnish.memory.malloc import disable_malloc_trim, return_freed_memory
from burnish.model import loading
from burnish.model.cast_weights import choose_storage_dtypes
from burnish.model.device import choose_device, choose_dtype, release_memory
from burnish.plugins import finding
from burnish.plugins.serialization import SerializedFunction
from burnish.protocols import Learner
from burnish.runs.atomic import writing
from burnish.runs.formats import SHARDS
from burnish.types import Metrics
from burnish.weight_sync.channel import WEIGHT_CHANNELS, WeightChannels
from burnish.weight_sync.colocated import COLOCATED_RECEIVER, ColocatedReceiver
from burnish.weight_sync.dedicated import (
    BUCKET_RECEIVER,
    BUCKET_SENDER,
    BucketReceiver,
    BucketSender,
)
from burnish.weight_sync.engine_format import EngineWeightFormat
from burnish.weight_sync.vllm_ipc import IPC_SENDER, IpcSender
from burnish.weight_sync.vllm_sglang import STORAGE_WRITER, StorageWriter
from burnish.weight_sync.vllm_sglang_broadcast import DIRECT_SENDER, DirectSender
from burnish.workers.rpc import WorkerObject

ModelRole = Literal["policy", "reference", "critic", "teacher"]
"""The role of one of the models that a learner rank holds."""

ALGORITHM: WorkerObject[Algorithm | None] = WorkerObject("algorithm")
LEARNER: "WorkerObject[LearnerWorker]" = WorkerObject("learner")
MODELS: dict[ModelRole, WorkerObject[Learner]] = {x: WorkerObject(x) for x in get_args(ModelRole)}
"""A rank's model in each role. The reference and the teacher can only `score`."""


class RankSpec(NamedTuple):
    """What a learner rank or a sampler worker needs in order to start."""

    config: Config
    max_length: int
    """The most tokens in a prompt and its response."""
    device: str
    rendezvous: Rendezvous
    workers_per_node: int
    """The most workers on any one node. In a CPU run, they share that node's memory."""


def make_algorithm(
    config: Config, user_code: finding.SourceBundle, serialized: Mapping[str, bytes]
) -> Algorithm | None:
    """Build a worker's own `Algorithm`. `serialized` has the functions passed from Python."""
    finding.receive(user_code)
    if config.algorithm.offline:
        return None
    algorithm = Algorithm(config.algorithm, config.critic, _deserialize(serialized))
    algorithm.loss_check.run_on_synthetic_episodes()  # After this passes, updates skip the check.
    return algorithm


def _deserialize(serialized: Mapping[str, bytes]) -> finding.PassedObjects:
    return {name: SerializedFunction(data).function for name, data in serialized.items()}


class LearnerWorker:
    """One learner rank: it loads and holds its shards of the policy and the run's other models."""

    def __init__(
        self,
        spec: RankSpec,
        rank: int,
        algorithm: Algorithm | None,
        serialized: Mapping[str, bytes],
    ) -> None:
        """Join the learner's process group, if it has one, and load this rank's models.

        `serialized` holds the pickled functions that were passed from Python, such as an optimizer.
        """
        config = spec.config
        self._is_rank_zero = rank == 0
        self._device = device = choose_device(spec.device)
        enable_expandable_segments(device)
        self._dtype = choose_dtype(config.model.dtype, device)
        placement, self._saving_group = ModelPlacement(device, spec.workers_per_node), None
        layout, timeout, peers = config.parallel, spec.rendezvous.timeout, None
        if config.converts_weights:
            return_freed_memory()
            join_process_group(spec.rendezvous, "ranks", rank, layout.ranks, device)
            dims = build_parallel_dims(layout, device, timeout)
            placement = find_backend(config).create_placement(spec.workers_per_node, dims)
            self._saving_group = dist.new_group(backend="gloo", timeout=timeout)
            if config.samples_on_ranks and layout.sampler_tensor > 1:
                samplers = torch.arange(layout.ranks).view(-1, layout.sampler_tensor)
                peers = build_axis(samplers, timeout)
        loaded = load_models(config, placement, loading.load_tokenizer(config.model))
        self._placement, self._fingerprints = placement, loaded.fingerprints
        optimizer = load_optimizer(config, _deserialize(serialized))
        self.models = build_models(
            config, placement, loaded, algorithm, spec.max_length, optimizer, peers
        )
        self._server = SamplerServer(self.models.engine) if self.models.engine else None
        self._snapshots: dict[ModelRole, dict[str, Tensor]] = {}
        self._roles = [role for role in MODELS if getattr(self.models, role)]
        for role in self._roles:
            MODELS[role].register(getattr(self.models, role))
        self._register_weight_sync(spec)
        release_memory(device)  # A colocated vLLM checks the free memory when it starts.
        if not config.converts_weights:
            disable_malloc_trim()

    def describe(self) -> tuple[Mapping[str, str], list[ModelRole], str]:
        """Return the models' fingerprints, the roles that this run has, and the compute dtype."""
        return self._fingerprints, self._roles, str(self._dtype).removeprefix("torch.")

    def begin(self, step: int) -> None:
        """Start a training step: reset the traffic counters, and tell the learners' hooks."""
        self._placement.pop_pipeline_bytes()  # This discards the traffic of an evaluation.
        self.models.begin(step)

    def report(self) -> Metrics:
        """Return the metrics of this rank's hook and pipeline traffic, for the driver to add up."""
        metrics = self.models.report()
        if sent := self._placement.pop_pipeline_bytes():
            weights = sum(x.checkpointer.weights.pop_bytes_received() for x in self.models.learners)
            metrics |= {"pipeline/bytes_sent": sum(sent.values()), "pipeline/weight_bytes": weights}
            metrics |= {f"pipeline/bytes_{direction}": size for direction, size in sent.items()}
        return metrics

    def snapshot(self, role: ModelRole) -> None:
        """Copy a model's training state, so that training can continue while the copy is saved."""
        if self._server:  # An interrupted sampling session leaves some of the layers replaced.
            self._server.end_session()
        self._snapshots[role] = sharded_checkpoint.snapshot(getattr(self.models, role).tensors())

    def write_snapshot(self, role: ModelRole, folder: Path) -> None:
        """Write this rank's checkpoint shards. This runs in the background, in its own queue."""
        with writing(folder):
            sharded_checkpoint.write(self._snapshots.pop(role), folder / SHARDS, self._saving_group)

    def export(self, folder: Path) -> None:
        """Write the policy for `from_pretrained`. Rank 0 gathers and writes a layer at a time."""
        policy, exporter = self.models.policy, self.models.exporter
        with writing(folder):
            if exporter:
                target = folder if self._is_rank_zero else None
                exporter.export_sharded(policy.checkpointer.weights, target)
            else:
                policy.export(folder)

    def _register_weight_sync(self, spec: RankSpec) -> None:
        """Set up this rank's side of the weight transfer that the run's samplers use."""
        config, device, is_rank_zero = spec.config, self._device, self._is_rank_zero
        policy, bucket_mb = self.models.policy, config.parallel.bucket_mb
        checkpointer = policy.checkpointer
        channels = WeightChannels(spec.rendezvous.timeout_seconds)
        WEIGHT_CHANNELS.register(channels)
        if config.rollout.engine != "builtin":
            quantization = loading.load_quantization(config.model)
            form = EngineWeightFormat(self._dtype, bucket_mb, quantization)
            STORAGE_WRITER.register(StorageWriter(checkpointer, form, device, is_rank_zero))
            DIRECT_SENDER.register(
                DirectSender(config, checkpointer, form, device, is_rank_zero, channels)
            )
            IPC_SENDER.register(IpcSender(checkpointer, form, device))
        elif self._server:
            copy = self.models.inference_copy
            SAMPLER_SERVER.register(self._server)
            receiver = ColocatedReceiver(self._server, policy.weights, copy, device)
            COLOCATED_RECEIVER.register(receiver)
        else:
            module = (self.models.exporter or checkpointer).module  # It has every stage's layers.
            dtypes = choose_storage_dtypes(module, self._dtype, config.converts_weights)
            weights, rendezvous = checkpointer.weights, spec.rendezvous
            BUCKET_SENDER.register(
                BucketSender(weights, dtypes, rendezvous, bucket_mb, device, channels)
            )


def start_sampler_worker(spec: RankSpec, name: str, rank: int) -> None:
    """Set up a worker process as a dedicated sampler, with its own model and inference engine.

    The worker then serves the trainer's remote calls, which request samples and send new weights.
    The ranks of one tensor-parallel sampler find each other by `name`.
    """
    config, device = spec.config, choose_device(spec.device)
    enable_expandable_segments(device)
    placement, peers = ModelPlacement(device, spec.workers_per_node), None
    if (ranks := config.parallel.sampler_tensor) > 1:
        peers = join_process_group(spec.rendezvous, name, rank, ranks, device)
    if peers or sampler_stores_casts(config, choose_dtype(config.model.dtype, device)):
        axis = peers or ParallelAxis()
        placement = SamplerPlacement(device, spec.workers_per_node, axis, config.converts_weights)
    module = placement.load_policy(config.model)
    chat = make_chat(config, loading.load_tokenizer(config.model), module.generation_config)
    network, cache_tokens = build_sampler(config, placement, module, spec.max_length)
    shapes, shard_of = ModelWeights(module).shapes(trained=True), None
    if isinstance(placement, SamplerPlacement):
        network, shard_of = placement.shard(network)
    parameters = ModelWeights(module).local_weights(trained=True)
    engine = Engine(network, chat, cache_tokens, config.moe.replay, peers)
    server, bucket_mb = SamplerServer(engine), config.parallel.bucket_mb
    SAMPLER_SERVER.register(server)
    BUCKET_RECEIVER.register(
        BucketReceiver(server, shapes, parameters, shard_of, spec.rendezvous, bucket_mb, device)
    )
    disable_malloc_trim()
