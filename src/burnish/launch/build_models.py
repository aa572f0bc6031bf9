"""A run's models: the policy, and whichever of reference, critic and teacher it needs."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from burnish.algorithms.algorithm import Algorithm
from burnish.backends import find_backend
from burnish.chat.chat_format import ChatFormat
from burnish.checks.kernels import choose_kernels
from burnish.checks.parity import choose_tier
from burnish.codecs.coder import CodecStats
from burnish.config.schema import Config
from burnish.distributed import sampler_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.weights import ModelWeights
from burnish.envs.adapter import EnvSpec
from burnish.errors import UserError
from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.launch.codec_setup import make_coder
from burnish.launch.memory_budget import count_parameters, measure_learner
from burnish.launch.prepare_tasks import make_chat
from burnish.learner.batching import MicroBatchBudget
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.learner.scorer import TorchScorer
from burnish.learner.sharded_model import ModelPlacement, hollow
from burnish.learner.torch_learner import TorchLearner
from burnish.memory.token_budget import measure_token_budget
from burnish.model import hf_internals, loading, lora, moe_experts, value_head
from burnish.model.activation_cache import ActivationCache
from burnish.model.device import choose_dtype, describe
from burnish.model.moe_routing import find_routers
from burnish.model.network import Network
from burnish.model.positions import context_length
from burnish.weight_sync.inference_copy import InferenceCopy

log = logging.getLogger(__name__)


class LoadedModels(NamedTuple):
    module: PreTrainedModel
    teacher: PreTrainedModel | None
    chat: ChatFormat
    fingerprints: dict[str, str]
    """By the key that names each model."""


class InferenceCopies(NamedTuple):
    whole: InferenceCopy
    store: ModelCheckpointer
    """Of `whole`, to export it."""
    sampled: InferenceCopy
    """`whole` too, unless the sampler is tensor-parallel."""


class Models(NamedTuple):
    policy: TorchLearner
    reference: TorchScorer | None
    critic: TorchLearner | None
    teacher: TorchScorer | None
    sampler: BuiltinSampler | None
    """On the policy's own weights, or on its twin's. None if the samplers are elsewhere."""
    twins: InferenceCopies | None
    """Only of a sharded policy."""

    @property
    def learners(self) -> list[TorchLearner]:
        return [self.policy, *filter(None, [self.critic])]

    def begin(self, step: int) -> None:
        for learner in self.learners:
            if learner.coder:
                learner.coder.begin(step)

    def tally(self) -> CodecStats:
        """Of the policy's codec."""
        return self.policy.coder.tally() if self.policy.coder else {}


def load_models(
    config: Config, holding: ModelPlacement, tokenizer: Any, setting: EnvSpec | None = None
) -> LoadedModels:
    module = holding.load(config.model)
    chat = make_chat(config, tokenizer, module.generation_config, setting)
    teacher = _load_teacher(config, holding, module, chat) if config.algorithm.teacher else None
    named = {"model.name": module, "algorithm.teacher": teacher}
    fingerprints = {key: holding.fingerprint(model, chat) for key, model in named.items() if model}
    return LoadedModels(module, teacher, chat, fingerprints)


def _load_teacher(
    config: Config, holding: ModelPlacement, student: PreTrainedModel, chat: ChatFormat
) -> PreTrainedModel:
    settings = config.teacher
    try:
        same = loading.load_tokenizer(settings).get_vocab() == chat.tokenizer.get_vocab()
        teacher = holding.load(settings) if same else None
    except UserError as error:
        raise UserError(str(error).replace("`model.name`", "`algorithm.teacher`")) from error
    sizes = [m.config.get_text_config().vocab_size for m in (student, teacher or student)]
    if teacher is None or sizes[1] < sizes[0]:
        raise UserError(
            f"`algorithm.teacher`: {settings.name} has another vocabulary than the model, so it "
            "cannot score the model's tokens. Use a teacher of the same family."
        )
    return teacher


def build_models(
    config: Config,
    holding: ModelPlacement,
    loaded: LoadedModels,
    algorithm: Algorithm | None,
    longest: int,
    peers: ParallelAxis | None = None,
) -> Models:
    """Call this before a checkpoint is restored: the others start as copies of the policy.

    `peers` are the ranks that share a sampler with this one.
    """
    train, distribution = config.train, config.rollout.distribution
    module, teacher, chat, _ = loaded
    _refuse_misfits(config, loaded, longest)
    network, wrapper = _network(config, holding, module, longest, trained=True)
    taught = _network(config, holding, teacher, longest, trained=False)[0] if teacher else None
    anchored = config.algorithm.anchored
    criticised = bool(algorithm and algorithm.needs_critic)
    room = measure_learner(config, holding, network, teacher, anchored, criticised, longest)
    layout, routers = config.parallel, find_routers(module, config.moe)
    tape, backend = ActivationCache(room.tape), find_backend(config)
    budget = MicroBatchBudget(
        train.micro_batch_tokens,
        backend.recomputes and train.activation_checkpointing,
        room,
        network.device.type,
        layout.context,
        layout.pipeline,
    )

    coder = make_coder(config, network, holding)
    reference = critic = sampler = None
    if anchored and not wrapper:
        passes = holding.settle(holding.copy(network))
        reference = TorchScorer(passes, distribution, budget, coder=coder)
    if criticised:
        passes, optimizer = backend.settle(holding, holding.critic_of(network))
        store, own = (
            ModelCheckpointer(passes.weights, chat, None, True),
            make_coder(config, network, holding),
        )
        critic = TorchLearner(passes, distribution, budget, store, optimizer, coder=own)
    if valued := config.algorithm.name == "reward_model":
        network = value_head.with_value_head(network, bias=False)
        value_head.as_classifier(module)  # it refuses a family that could not be exported
    twins = _twins(network, wrapper, chat, valued, peers) if config.sharded else None
    if config.samples_on_ranks:
        sampled = twins.sampled.network if twins else network
        cache = config.rollout.cache_tokens or room.cache
        sampler = BuiltinSampler(sampled, chat, cache, tape, config.moe.replay, peers)
    passes, optimizer = backend.settle(holding, network)
    if anchored and wrapper:
        bare = wrapper.disable_adapter
        reference = TorchScorer(passes, distribution, budget, within=bare, coder=coder)
    store = ModelCheckpointer(passes.weights, chat, wrapper, valued, holding.reload)
    given = (passes, distribution, budget, store, optimizer, tape)
    return Models(
        TorchLearner(*given, routers=routers, coder=coder),
        reference,
        critic,
        TorchScorer(holding.settle(taught), distribution, budget) if taught else None,
        sampler,
        twins,
    )


def _twins(
    network: Network, wrapper: Any, chat: ChatFormat, valued: bool, peers: ParallelAxis | None
) -> InferenceCopies:
    other, its_wrapper = hollow((network, wrapper), network.module)
    whole, store = (
        InferenceCopy(other),
        ModelCheckpointer(ModelWeights(other.module), chat, its_wrapper, valued),
    )
    if not peers:
        return InferenceCopies(whole, store, whole)
    return InferenceCopies(
        whole,
        store,
        InferenceCopy(
            *sampler_parallel.cut(hollow(network, network.module), peers, network.module)
        ),
    )


def build_sampler(
    config: Config, holding: ModelPlacement, module: PreTrainedModel, longest: int
) -> tuple[Network, int]:
    """For a sampler with devices of its own: its network, and the tokens that its cache holds."""
    network, _ = _network(config, holding, module, longest, trained=True)
    share = 1 / holding.shards
    room = measure_token_budget(
        network, share, casts=share, neighbours=holding.neighbours, probing=holding.probing
    )
    return network, config.rollout.cache_tokens or holding.agree(room).cache * holding.shards


def _refuse_misfits(config: Config, loaded: LoadedModels, longest: int) -> None:
    cache, teacher = config.rollout.cache_tokens, loaded.teacher
    if cache is not None and cache < longest:
        raise UserError(
            f"`rollout.cache_tokens` is {cache}, but the longest prompt with its response takes "
            f"{longest}. Raise it."
        )
    if config.train.activation_checkpointing is True and not hf_internals.decoder_layers(
        loaded.module
    ):
        raise UserError("`train.activation_checkpointing`: this model marks no layers for it.")
    if teacher and (context := context_length(teacher.config) or longest) < longest:
        raise UserError(
            f"`algorithm.teacher` reads {context} tokens, and a prompt with its response may have "
            f"{longest}. Lower `rollout.max_new_tokens` or `data.max_prompt_tokens`."
        )


def _network(
    config: Config, holding: ModelPlacement, module: PreTrainedModel, longest: int, trained: bool
) -> tuple[Network, Any]:
    """On its tier, with its kernels. The second is PEFT's wrapper, if it gets an adapter."""
    settings, wrapper = config.model, None
    dtype = choose_dtype(settings.dtype, module.device)
    tier = settings.tier if trained else "auto"
    with holding.probing(module):
        network = replace(choose_tier(module, tier, longest), dtype=dtype)
    moe_experts.add_switches(module)
    if trained:
        log.info(
            "Running on %s, in %s.", describe(module.device), str(dtype).removeprefix("torch.")
        )
    if trained and settings.lora.rank:
        wrapper = lora.add_adapter(module, settings.lora, config.run.seed)
        share = count_parameters(module, trained_only=True) / count_parameters(module)
        log.info("LoRA trains %.2f%% of the parameters.", 100 * share)
    holding.check(network)
    if settings.kernels == "auto":
        # The check would be of whole layers, and say nothing of compiled collectives.
        compiling = (
            settings.compile and trained and config.parallel.tensor == config.parallel.expert == 1
        )
        with holding.probing(module):
            network = choose_kernels(network, longest, compiling)
    return network, wrapper
