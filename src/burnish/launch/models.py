"""A run's models: the policy, and whichever of reference, critic and teacher it needs."""

import copy
import logging
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from burnish.algorithms.parts import Algorithm
from burnish.config.schema import Config, ModelConfig
from burnish.errors import UserError
from burnish.learner.batches import Budget
from burnish.learner.optimizer import STATES_PER_PARAMETER
from burnish.learner.stores import Store
from burnish.learner.torch_learner import TorchLearner, TorchScorer
from burnish.model import adapter, files, lora, values
from burnish.model.chat import ChatFormat
from burnish.model.device import choose_dtype, describe
from burnish.model.memory import measure_room
from burnish.model.network import Network
from burnish.model.parity import choose_tier
from burnish.model.selfcheck import choose_kernels
from burnish.model.tape import Tape
from burnish.samplers.builtin import BuiltinSampler
from burnish.types import Distribution

log = logging.getLogger(__name__)


class Models(NamedTuple):
    policy: TorchLearner
    sampler: BuiltinSampler
    reference: TorchScorer | None
    critic: TorchLearner | None
    teacher: TorchScorer | None


def load_teacher(config: Config, student: PreTrainedModel, chat: ChatFormat) -> PreTrainedModel:
    trust = config.model.trust_remote_code
    settings = ModelConfig(name=config.algorithm.teacher, trust_remote_code=trust)
    try:
        same = files.load_tokenizer(settings).get_vocab() == chat.tokenizer.get_vocab()
        teacher = files.load_module(settings, student.device) if same else None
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
    module: PreTrainedModel,
    teacher: PreTrainedModel | None,
    chat: ChatFormat,
    algorithm: Algorithm | None,
    longest: int,
) -> Models:
    """Call this before a checkpoint is restored: the others start as copies of the policy."""
    train, rollout = config.train, config.rollout
    if rollout.cache_tokens is not None and rollout.cache_tokens < longest:
        raise UserError(
            f"`rollout.cache_tokens` is {rollout.cache_tokens}, but the longest prompt with its "
            f"response takes {longest}. Raise it."
        )
    if train.activation_checkpointing is True and not adapter.decoder_layers(module):
        raise UserError("`train.activation_checkpointing`: this model marks no layers for it.")
    network, wrapper = _network(config, module, longest, trained=True)
    if teacher and (context := adapter.context_length(teacher.config) or longest) < longest:
        raise UserError(
            f"`algorithm.teacher` reads {context} tokens, and a prompt with its response may have "
            f"{longest}. Lower `rollout.max_new_tokens` or `data.max_prompt_tokens`."
        )
    taught = _network(config, teacher, longest, trained=False)[0] if teacher else None
    anchored = config.algorithm.kl_coef > 0 or config.algorithm.name == "dpo"
    criticised = bool(algorithm and algorithm.needs_critic)

    copies = _copies(config, module, teacher, anchored, criticised)
    room = measure_room(network, copies, _reusable(config, network, longest), rollout.reuse_tokens)
    budget = Budget(
        train.micro_batch_tokens, train.activation_checkpointing, room, network.device.type
    )
    tape, distribution = (
        Tape(room.tape),
        Distribution(rollout.temperature, rollout.top_p, rollout.top_k),
    )

    reference = critic = None
    if anchored and wrapper:
        reference = TorchScorer(network, distribution, budget, within=wrapper.disable_adapter)
    elif anchored:
        reference = TorchScorer(copy.deepcopy(network), distribution, budget)
    if criticised:
        valued = values.critic_of(network)
        store = Store(valued.module, chat, valued=True)
        critic = TorchLearner(valued, distribution, budget, store, train)
    store = Store(module, chat, wrapper, valued=config.algorithm.name == "reward_model")
    if store.valued:
        network = values.with_value_head(network, bias=False)
        values.as_classifier(module)  # it refuses a family that could not be exported
    return Models(
        TorchLearner(network, distribution, budget, store, train, tape),
        BuiltinSampler(network, chat, rollout.cache_tokens or room.cache, tape),
        reference,
        critic,
        TorchScorer(taught, distribution, budget) if taught else None,
    )


def _network(
    config: Config, module: PreTrainedModel, longest: int, trained: bool
) -> tuple[Network, Any]:
    """On its tier, with its kernels. The second is PEFT's wrapper, if it gets an adapter."""
    settings, wrapper = config.model, None
    dtype = choose_dtype(settings.dtype, module.device)
    tier = settings.tier if trained else "auto"
    network = replace(choose_tier(module, tier, longest), dtype=dtype)
    if trained:
        log.info(
            "Training on %s, in %s.", describe(module.device), str(dtype).removeprefix("torch.")
        )
    if trained and settings.lora.rank:
        wrapper = lora.add_adapter(module, settings.lora, config.run.seed)
        log.info("LoRA trains %.2f%% of the parameters.", 100 * _size(module, True) / _size(module))
    if settings.kernels == "auto":
        network = choose_kernels(network, longest, settings.compile and trained)
    return network, wrapper


def _size(module: torch.nn.Module, trained_only: bool = False) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trained_only)


def _copies(
    config: Config,
    module: PreTrainedModel,
    teacher: PreTrainedModel | None,
    anchored: bool,
    criticised: bool,
) -> float:
    """How many float32 values stay resident, for each of the policy's parameters."""
    whole, trained = _size(module), _size(module, trained_only=True)
    learning = trained * (2 + STATES_PER_PARAMETER[config.train.optimizer]) * (1 + criticised)
    others = whole * (anchored and not config.model.lora.rank) + (_size(teacher) if teacher else 0)
    return (whole - trained + learning + others) / whole


def _reusable(config: Config, network: Network, longest: int) -> int:
    """The most tokens that a step's rollout could leave for its update."""
    rollout, model = config.rollout, config.model
    able = network.shared and network.float32_on_cpu and model.kernels == "auto"
    if able and not model.lora.rank and not config.algorithm.offline:
        each = longest if config.env.interactive else rollout.max_new_tokens
        return rollout.prompts_per_step * (longest + (rollout.samples_per_prompt - 1) * each)
    if rollout.reuse_tokens:
        raise UserError(
            "`rollout.reuse_tokens` needs the shared tier, in float32 on a CPU, with "
            "model.kernels=auto and no LoRA. Set it to null."
        )
    return 0
