"""A run's models: the policy, and whichever of reference, critic and teacher it needs."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from burnish.algorithms.parts import Algorithm
from burnish.config.schema import Config, ModelConfig
from burnish.envs.world import Setting
from burnish.errors import UserError
from burnish.launch.fit import make_chat
from burnish.launch.room import count_parameters, measure_learner
from burnish.learner.batches import Budget
from burnish.learner.stores import Store
from burnish.learner.torch_learner import TorchLearner, TorchScorer
from burnish.learner.twin import Twin
from burnish.model import adapter, files, lora, values
from burnish.model.chat import ChatFormat
from burnish.model.device import choose_dtype, describe
from burnish.model.memory import measure_room
from burnish.model.network import Network
from burnish.model.parity import choose_tier
from burnish.model.selfcheck import choose_kernels
from burnish.model.tape import Tape
from burnish.parallel.holding import Holding, hollow
from burnish.samplers.builtin import BuiltinSampler

log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    module: PreTrainedModel
    teacher: PreTrainedModel | None
    chat: ChatFormat
    fingerprints: dict[str, str]
    """By the key that names each model."""


class Models(NamedTuple):
    policy: TorchLearner
    reference: TorchScorer | None
    critic: TorchLearner | None
    teacher: TorchScorer | None
    sampler: BuiltinSampler | None
    """On the policy's own weights, or on its twin's. None if the samplers are elsewhere."""
    twin: Twin | None
    """Only of a sharded policy."""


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
    trust = config.model.trust_remote_code
    settings = ModelConfig(name=config.algorithm.teacher, trust_remote_code=trust)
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
    config: Config, holding: Holding, loaded: Loaded, algorithm: Algorithm | None, longest: int
) -> Models:
    """Call this before a checkpoint is restored: the others start as copies of the policy."""
    train, distribution = config.train, config.rollout.distribution
    module, teacher, chat, _ = loaded
    _refuse_misfits(config, loaded, longest)
    network, wrapper = _network(config, holding, module, longest, trained=True)
    taught = _network(config, holding, teacher, longest, trained=False)[0] if teacher else None
    anchored = config.algorithm.kl_coef > 0 or config.algorithm.name == "dpo"
    criticised = bool(algorithm and algorithm.needs_critic)
    room = measure_learner(config, holding, network, teacher, anchored, criticised, longest)
    budget = Budget(
        train.micro_batch_tokens, train.activation_checkpointing, room, network.device.type
    )
    tape, offload = Tape(room.tape), config.parallel.offload == "optimizer"

    reference = critic = twin = None
    if anchored and not wrapper:
        reference = TorchScorer(holding.settle(holding.copy(network)), distribution, budget)
    if criticised:
        valued = holding.critic_of(network)
        store = Store(valued.module, chat, None, True)
        critic = TorchLearner(
            holding.settle(valued), distribution, budget, store, train, None, offload
        )
    store = Store(module, chat, wrapper, config.algorithm.name == "reward_model", holding.reload)
    if store.valued:
        network = values.with_value_head(network, bias=False)
        values.as_classifier(module)  # it refuses a family that could not be exported
    if config.sharded:
        other, its_wrapper = hollow((network, wrapper), module)
        twin = Twin(other, Store(other.module, chat, its_wrapper, store.valued))
    passes = holding.settle(network)
    if anchored and wrapper:
        reference = TorchScorer(passes, distribution, budget, within=wrapper.disable_adapter)
    cache = config.rollout.cache_tokens or room.cache
    return Models(
        TorchLearner(passes, distribution, budget, store, train, tape, offload),
        reference,
        critic,
        TorchScorer(holding.settle(taught), distribution, budget) if taught else None,
        BuiltinSampler(twin.network if twin else network, chat, cache, tape)
        if config.samples_on_ranks
        else None,
        twin,
    )


def build_sampler(
    config: Config, holding: Holding, module: PreTrainedModel, chat: ChatFormat, longest: int
) -> BuiltinSampler:
    """One with a device of its own."""
    network, _ = _network(config, holding, module, longest, trained=True)
    cache = (
        config.rollout.cache_tokens or measure_room(network, 1, neighbours=holding.neighbours).cache
    )
    return BuiltinSampler(network, chat, cache)


def _refuse_misfits(config: Config, loaded: Loaded, longest: int) -> None:
    cache, teacher = config.rollout.cache_tokens, loaded.teacher
    if cache is not None and cache < longest:
        raise UserError(
            f"`rollout.cache_tokens` is {cache}, but the longest prompt with its response takes "
            f"{longest}. Raise it."
        )
    if config.train.activation_checkpointing is True and not adapter.decoder_layers(loaded.module):
        raise UserError("`train.activation_checkpointing`: this model marks no layers for it.")
    if teacher and (context := adapter.context_length(teacher.config) or longest) < longest:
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
    if trained:
        log.info(
            "Training on %s, in %s.", describe(module.device), str(dtype).removeprefix("torch.")
        )
    if trained and settings.lora.rank:
        wrapper = lora.add_adapter(module, settings.lora, config.run.seed)
        share = count_parameters(module, trained_only=True) / count_parameters(module)
        log.info("LoRA trains %.2f%% of the parameters.", 100 * share)
    if settings.kernels == "auto":
        with holding.probing(module):
            network = choose_kernels(network, longest, settings.compile and trained)
    return network, wrapper
