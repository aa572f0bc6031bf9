"""A run's models: the policy, and whichever of reference, critic and teacher it needs."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from burnish.algorithms.parts import Algorithm
from burnish.backends import find_backend
from burnish.config.schema import Config
from burnish.envs.world import Setting
from burnish.errors import UserError
from burnish.launch.codec import make_coder
from burnish.launch.fit import make_chat
from burnish.launch.room import count_parameters, measure_learner
from burnish.learner.batches import Budget
from burnish.learner.scorer import TorchScorer
from burnish.learner.stores import Store
from burnish.learner.torch_learner import TorchLearner
from burnish.learner.twin import Twin
from burnish.model import adapter, experts, files, lora, values
from burnish.model.chat import ChatFormat
from burnish.model.device import choose_dtype, describe
from burnish.model.memory import measure_room
from burnish.model.network import Network
from burnish.model.parity import choose_tier
from burnish.model.positions import context_length
from burnish.model.routing import find_routers
from burnish.model.selfcheck import choose_kernels
from burnish.model.tape import Tape
from burnish.parallel import sampling
from burnish.parallel.axes import Axis
from burnish.parallel.codecs.coder import Tally
from burnish.parallel.holding import Holding, hollow
from burnish.parallel.weights import Weights
from burnish.samplers.builtin import BuiltinSampler

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    module: PreTrainedModel
    teacher: PreTrainedModel | None
    chat: ChatFormat
    fingerprints: dict[str, str]
    """By the key that names each model."""


class Twins(NamedTuple):
    whole: Twin
    store: Store
    """Of `whole`, to export it."""
    sampled: Twin
    """`whole` too, unless the sampler is tensor-parallel."""


class Models(NamedTuple):
    policy: TorchLearner
    reference: TorchScorer | None
    critic: TorchLearner | None
    teacher: TorchScorer | None
    sampler: BuiltinSampler | None
    """On the policy's own weights, or on its twin's. None if the samplers are elsewhere."""
    twins: Twins | None
    """Only of a sharded policy."""

    @property
    def learners(self) -> list[TorchLearner]:
        return [self.policy, *filter(None, [self.critic])]

    def begin(self, step: int) -> None:
        for learner in self.learners:
            if learner.coder:
                learner.coder.begin(step)

    def tally(self) -> Tally:
        """Of the policy's codec."""
        return self.policy.coder.tally() if self.policy.coder else {}


def load_models(
    config: Config, holding: Holding, tokenizer: Any, setting: Setting | None = None
) -> Loaded:
    module = holding.load(config.model)
    chat = make_chat(config, tokenizer, module.generation_config, setting)
    teacher = _load_teacher(config, holding, module, chat) if config.algorithm.teacher else None
    named = {"model.name": module, "algorithm.teacher": teacher}
    fingerprints = {key: holding.fingerprint(model, chat) for key, model in named.items() if model}
    return Loaded(module, teacher, chat, fingerprints)


def _load_teacher(
    config: Config, holding: Holding, student: PreTrainedModel, chat: ChatFormat
) -> PreTrainedModel:
    settings = config.teacher
    try:
        same = files.load_tokenizer(settings).get_vocab() == chat.tokenizer.get_vocab()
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
    holding: Holding,
    loaded: Loaded,
    algorithm: Algorithm | None,
    longest: int,
    peers: Axis | None = None,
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
    tape, backend = Tape(room.tape), find_backend(config)
    budget = Budget(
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
        store, own = Store(passes.weights, chat, None, True), make_coder(config, network, holding)
        critic = TorchLearner(passes, distribution, budget, store, optimizer, coder=own)
    if valued := config.algorithm.name == "reward_model":
        network = values.with_value_head(network, bias=False)
        values.as_classifier(module)  # it refuses a family that could not be exported
    twins = _twins(network, wrapper, chat, valued, peers) if config.sharded else None
    if config.samples_on_ranks:
        sampled = twins.sampled.network if twins else network
        cache = config.rollout.cache_tokens or room.cache
        sampler = BuiltinSampler(sampled, chat, cache, tape, config.moe.replay, peers)
    passes, optimizer = backend.settle(holding, network)
    if anchored and wrapper:
        bare = wrapper.disable_adapter
        reference = TorchScorer(passes, distribution, budget, within=bare, coder=coder)
    store = Store(passes.weights, chat, wrapper, valued, holding.reload)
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
    network: Network, wrapper: Any, chat: ChatFormat, valued: bool, peers: Axis | None
) -> Twins:
    other, its_wrapper = hollow((network, wrapper), network.module)
    whole, store = Twin(other), Store(Weights(other.module), chat, its_wrapper, valued)
    if not peers:
        return Twins(whole, store, whole)
    return Twins(
        whole, store, Twin(*sampling.cut(hollow(network, network.module), peers, network.module))
    )


def build_sampler(
    config: Config, holding: Holding, module: PreTrainedModel, longest: int
) -> tuple[Network, int]:
    """For a sampler with devices of its own: its network, and the tokens that its cache holds."""
    network, _ = _network(config, holding, module, longest, trained=True)
    share = 1 / holding.shards
    room = measure_room(
        network, share, casts=share, neighbours=holding.neighbours, probing=holding.probing
    )
    return network, config.rollout.cache_tokens or holding.agree(room).cache * holding.shards


def _refuse_misfits(config: Config, loaded: Loaded, longest: int) -> None:
    cache, teacher = config.rollout.cache_tokens, loaded.teacher
    if cache is not None and cache < longest:
        raise UserError(
            f"`rollout.cache_tokens` is {cache}, but the longest prompt with its response takes "
            f"{longest}. Raise it."
        )
    if config.train.activation_checkpointing is True and not adapter.decoder_layers(loaded.module):
        raise UserError("`train.activation_checkpointing`: this model marks no layers for it.")
    if teacher and (context := context_length(teacher.config) or longest) < longest:
        raise UserError(
            f"`algorithm.teacher` reads {context} tokens, and a prompt with its response may have "
            f"{longest}. Lower `rollout.max_new_tokens` or `data.max_prompt_tokens`."
        )


def _network(
    config: Config, holding: Holding, module: PreTrainedModel, longest: int, trained: bool
) -> tuple[Network, Any]:
    """On its tier, with its kernels. The second is PEFT's wrapper, if it gets an adapter."""
    settings, wrapper = config.model, None
    dtype = choose_dtype(settings.dtype, module.device)
    tier = settings.tier if trained else "auto"
    with holding.probing(module):
        network = replace(choose_tier(module, tier, longest), dtype=dtype)
    experts.add_switches(module)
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
