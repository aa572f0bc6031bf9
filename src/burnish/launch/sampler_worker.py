"""A dedicated built-in sampler, or one tensor-parallel rank of it, inside a worker."""

from burnish.distributed.rendezvous import join_process_group
from burnish.distributed.weights import ModelWeights
from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.inference.sampler_server import SamplerServer
from burnish.launch.build_models import build_sampler
from burnish.launch.learner_worker import SAMPLER_SERVER, RankSpec
from burnish.launch.prepare_tasks import make_chat
from burnish.learner.sharded_model import ModelPlacement, SamplerPlacement
from burnish.memory.allocator import keep_freed_memory
from burnish.model import loading
from burnish.model.device import choose_device
from burnish.weight_sync.dedicated import BUCKET_RECEIVER, BucketReceiver


def start_sampler_worker(spec: RankSpec, name: str, rank: int) -> None:
    """Load the model, and register this worker's `SAMPLER_SERVER` and `BUCKET_RECEIVER`.

    The ranks of one tensor-parallel sampler find each other by `name`.
    """
    config, device = spec.config, choose_device(spec.device)
    placement, peers = ModelPlacement(device, spec.workers_per_node), None
    if (ranks := config.parallel.sampler_tensor) > 1:
        peers = join_process_group(spec.rendezvous, name, rank, ranks, device)
        placement = SamplerPlacement(device, spec.workers_per_node, peers)
    module = placement.load(config.model)
    chat = make_chat(config, loading.load_tokenizer(config.model), module.generation_config)
    network, cache_tokens = build_sampler(config, placement, module, spec.max_length)
    shapes, shard_of = ModelWeights(module).shapes(trained=True), None
    if isinstance(placement, SamplerPlacement):
        network, shard_of = placement.shard(network)
    parameters = ModelWeights(module).own(trained=True)
    sampler = BuiltinSampler(network, chat, cache_tokens, None, config.moe.replay, peers)
    server, bucket_mb = SamplerServer(sampler), config.parallel.bucket_mb
    SAMPLER_SERVER.register(server)
    BUCKET_RECEIVER.register(
        BucketReceiver(server, shapes, parameters, shard_of, spec.rendezvous, bucket_mb, device)
    )
    keep_freed_memory()
