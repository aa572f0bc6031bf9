"""Loads and builds a run's models: the policy and, if needed, a reference, critic and teacher."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from burnish.algorithms.algorithm import Algorithm
from burnish.chat.chat_format import ChatFormat
from burnish.checks.images import with_image_encoder
from burnish.checks.kernels import choose_kernels
from burnish.checks.parity import check_float16_range, choose_tier
from burnish.codecs.boundary_hook import CodecState
from burnish.config.rules import find_image_conflicts
from burnish.config.schema import Config, ModelConfig
from burnish.distributed import sampler_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.pipeline_parallel import micro_batches_in_flight
from burnish.distributed.weights import ModelWeights
from burnish.errors import UserError
from burnish.inference.engine import Engine
from burnish.kernels.activation_cache_setup import with_activation_cache
from burnish.launch.episodes import EpisodeSpec
from burnish.launch.prepare_tasks import make_chat
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.learner.initial_adapter import load_initial_adapter, remember_adapter
from burnish.learner.scorer import LearnerHook, TorchScorer
from burnish.learner.sharded_model import ModelPlacement, SamplerPlacement, copy_without_weights
from burnish.learner.torch_learner import TorchLearner
from burnish.memory import accounting
from burnish.memory.accounting import ParameterCounts
from burnish.memory.token_budget import MicroBatchBudget, TokenBudget, measure_token_budget
from burnish.model import frozen, hf_config, hf_layers, loading, lora, matmul, moe, value_head
from burnish.model.device import choose_dtype, describe
from burnish.model.frozen_layers import HalfLinear
from burnish.model.network import Network
from burnish.model.processors import load_image_processor
from burnish.plugins.hook import Hook
from burnish.types import Metrics
from burnish.weight_sync.colocated import InferenceCopy

log = logging.getLogger(__name__)


class LoadedModels(NamedTuple):
    """The policy and the teacher as read from their files, before adapters and sharding."""

    module: PreTrainedModel
    teacher: PreTrainedModel | None
    chat: ChatFormat
    fingerprints: dict[str, str]
    """Each model's fingerprint, by the config key that names the model."""


class Models(NamedTuple):
    """All the models in one learner process, ready to run. It implements `StepMetrics`."""

    policy: TorchLearner
    reference: TorchScorer | None
    critic: TorchLearner | None
    teacher: TorchScorer | None
    engine: Engine | None
    """The built-in inference engine, which runs on the policy's weights or on `inference_copy`. It
    is None if the samplers are in other processes."""
    inference_copy: InferenceCopy | None
    """The weights that the sampler runs on, if the policy is sharded."""
    exporter: ModelCheckpointer | None
    """Exports a sharded policy, using a copy of the model that has no weights. It is None if the
    policy is unsharded."""

    @property
    def learners(self) -> list[TorchLearner]:
        """The models that are trained."""
        return [self.policy, *filter(None, [self.critic])]

    def begin(self, step: int) -> None:
        for learner in self.learners:
            learner.hook.begin_step(step)

    def report(self) -> Metrics:
        return self.policy.hook.metrics()


def load_models(
    config: Config, placement: ModelPlacement, tokenizer: Any, env_spec: EpisodeSpec | None = None
) -> LoadedModels:
    """Read the policy and any teacher from their files, and build the chat format."""
    module = placement.load_policy(config.model)
    chat = make_chat(config, tokenizer, module.generation_config, env_spec)
    teacher = _load_teacher(config, placement, module, chat) if config.algorithm.teacher else None
    named = {"model.name": module, "algorithm.teacher": teacher}
    fingerprints = {
        key: placement.fingerprint(model, chat) for key, model in named.items() if model
    }
    return LoadedModels(module, teacher, chat, fingerprints)


def _load_teacher(
    config: Config, placement: ModelPlacement, student: PreTrainedModel, chat: ChatFormat
) -> PreTrainedModel:
    settings, dtype = config.teacher, choose_dtype(config.model.dtype, placement.device)
    try:
        same_vocabulary = loading.load_tokenizer(settings).get_vocab() == chat.tokenizer.get_vocab()
        teacher = placement.load_frozen(settings, dtype) if same_vocabulary else None
    except UserError as error:
        raise UserError(str(error).replace("`model.name`", "`algorithm.teacher`")) from error
    sizes = [m.config.get_text_config().vocab_size for m in (student, teacher or student)]
    if teacher is None or sizes[1] < sizes[0]:
        raise UserError(
            f"`algorithm.teacher`: {settings.name} has another vocabulary, so it cannot score "
            "the policy's tokens. Use a teacher of the same family."
        )
    return teacher


def build_models(
    config: Config,
    placement: ModelPlacement,
    loaded: LoadedModels,
    algorithm: Algorithm | None,
    max_length: int,
    optimizer_hook: Hook | None,
    peers: ParallelAxis | None = None,
) -> Models:
    """Turn the loaded modules into learners, scorers and a sampler.

    Call this before restoring a checkpoint, since the reference and the critic start as copies of
    the policy. `max_length` is the most tokens in a prompt and its response. `peers` are the
    ranks that share a tensor-parallel sampler with this one. `optimizer_hook` is the user's own
    optimizer, if there is one.
    """
    train, distribution = config.train, config.rollout.distribution
    module, teacher, chat, _ = loaded
    _check_settings_fit_models(config, loaded, max_length)
    network, peft_model = _prepare_network(config, placement, module, max_length, trained=True)
    teacher_network = None
    if teacher:
        teacher_network, _ = _prepare_network(config, placement, teacher, max_length, trained=False)
    needs_reference = config.algorithm.needs_reference or bool(
        algorithm and algorithm.needs_reference
    )
    needs_critic = bool(algorithm and algorithm.needs_critic)
    reference_network = placement.copy(network) if needs_reference and not peft_model else None
    without_hook = network
    network = with_activation_cache(config, network, max_length, needs_reference)
    token_budget = _measure_budget(
        config, placement, network, reference_network, teacher_network, needs_critic, max_length
    )
    layout, routers = config.parallel, moe.find_routers(module, config.moe)
    budget = MicroBatchBudget(
        train.micro_batch_tokens,
        placement.recomputes and train.activation_checkpointing,
        token_budget,
        network.device.type,
        layout.context,
        layout.pipeline,
    )

    def make_hook() -> LearnerHook:
        return CodecState(config, network, placement.dims) if config.codec.on else LearnerHook()

    hook = make_hook()  # The reference shares it with the policy.
    reference = critic = engine = inference_copy = exporter = teacher_scorer = None
    if reference_network:
        forward_backward = placement.prepare_model(reference_network)
        reference = TorchScorer(forward_backward, distribution, budget, hook=hook)
    if needs_critic:
        forward_backward, optimizer = placement.prepare_trainable(
            config, placement.make_critic(without_hook), optimizer_hook
        )
        checkpointer = ModelCheckpointer(forward_backward.weights, chat, has_value_head=True)
        critic = TorchLearner(
            forward_backward, distribution, budget, checkpointer, optimizer, hook=make_hook()
        )
    if has_value_head := config.algorithm.name == "reward_model":
        network = value_head.with_value_head(network, bias=False)
        value_head.as_classifier(module)  # Fail early if this family cannot be exported.
    if config.converts_weights:
        empty, empty_peft_model = copy_without_weights((module, peft_model), module)
        exporter = ModelCheckpointer(ModelWeights(empty), chat, empty_peft_model, has_value_head)
    if config.samples_on_ranks:
        keep = token_budget.keeps_sampler_weights
        if config.converts_weights:
            inference_copy = _make_inference_copy(network, peers, keep)
        sampled = inference_copy.network if inference_copy else network
        cache_tokens = config.rollout.cache_tokens or token_budget.cache
        engine = Engine(sampled, chat, cache_tokens, config.moe.replay, peers, keep)
    forward_backward, optimizer = placement.prepare_trainable(config, network, optimizer_hook)
    if needs_reference and peft_model:  # The reference is the policy with its initial adapter.
        initial = peft_model.disable_adapter
        if config.model.lora.adapter:
            initial = remember_adapter(forward_backward.weights)
        reference = TorchScorer(
            forward_backward, distribution, budget, score_context=initial, hook=hook
        )
    checkpointer = ModelCheckpointer(
        forward_backward.weights, chat, peft_model, has_value_head, placement.reload
    )
    policy = TorchLearner(
        forward_backward, distribution, budget, checkpointer, optimizer, routers=routers, hook=hook
    )
    if teacher_network:
        teacher_scorer = TorchScorer(placement.prepare_model(teacher_network), distribution, budget)
    return Models(policy, reference, critic, teacher_scorer, engine, inference_copy, exporter)


def _make_inference_copy(network: Network, peers: ParallelAxis | None, keep: bool) -> InferenceCopy:
    empty = copy_without_weights(network, network.module)
    if peers:
        return InferenceCopy(*sampler_parallel.parallelize(empty, peers, network.module))
    return InferenceCopy(empty, stays_allocated=keep)


def build_sampler(
    config: Config, placement: ModelPlacement, module: PreTrainedModel, max_length: int
) -> tuple[Network, int]:
    """Prepare the model of a sampler that has its own devices, and size its KV cache in tokens."""
    network, _ = _prepare_network(config, placement, module, max_length, trained=True)
    measure = _bind_measurement(network, placement, max_length)
    prepacked = _prepacked_bytes(config, network)
    if isinstance(placement, SamplerPlacement):
        copies = _sampler_copies(config, network)
        token_budget = measure(copies, cast_copies=0, decoding_bytes=prepacked)
    else:
        counts = frozen.count_weights(module)
        token_budget = measure(1 - counts.saved / counts.total, decoding_bytes=prepacked)
    if cache_tokens := config.rollout.cache_tokens:
        return network, cache_tokens
    return network, placement.min_across_ranks(token_budget).cache * placement.shards


def _bind_measurement(
    network: Network, placement: ModelPlacement, max_length: int
) -> partial[TokenBudget]:
    """Return `measure_token_budget` with the network and its placement's arguments bound."""
    return partial(
        measure_token_budget,
        network,
        local_processes=placement.local_processes,
        probe_context=placement.probe_context,
        max_seq_len=max_length,
    )


def _prepacked_bytes(config: Config, network: Network, gradients: float = 0) -> float:
    """Return the extra bytes that decoding needs for its prepacked copy of the weights."""
    if not network.uses_prepacked_weights:
        return 0
    with matmul.unwrap_lora_layers(network.module):  # An adapter is merged into the copy.
        layers = network.prepackable_layers()
    # A frozen layer in 16 bits needs no cast for decoding, so all of its copy is extra.
    frozen_bytes = sum(x.stored.nbytes for x in layers if isinstance(x, HalfLinear))
    others = sum(x.weight.numel() for x in layers if not isinstance(x, HalfLinear))
    return frozen_bytes + accounting.prepacked_bytes(config, others, network.dtype, gradients)


def _sampler_copies(config: Config, network: Network) -> float:
    """Return the size of one rank's sampler weights, as a fraction of the float32 model's size."""
    size = accounting.sampler_bytes(network.module, network.dtype, config.converts_weights)
    return size / (4 * network.module.num_parameters()) / config.parallel.sampler_tensor


def _check_settings_fit_models(config: Config, loaded: LoadedModels, max_length: int) -> None:
    cache_tokens, teacher = config.rollout.cache_tokens, loaded.teacher
    if cache_tokens is not None and cache_tokens < max_length:
        raise UserError(
            f"`rollout.cache_tokens` is {cache_tokens}, but the longest prompt with its response "
            f"takes {max_length} tokens. Raise it to at least that."
        )
    recompute = config.train.activation_checkpointing is True
    if recompute and not hf_layers.decoder_layers(loaded.module):
        raise UserError(
            "`train.activation_checkpointing` is true, but this model declares no decoder layers "
            "that can be recomputed. Set it to false."
        )
    context = hf_config.context_length(teacher.config) if teacher else None
    if context and context < max_length:
        raise UserError(
            f"`algorithm.teacher` reads {context} tokens at most (its context length), but a "
            f"prompt with its response may have {max_length}. Lower `rollout.max_new_tokens` or "
            "`data.max_prompt_tokens`."
        )


def _prepare_network(
    config: Config,
    placement: ModelPlacement,
    module: PreTrainedModel,
    max_length: int,
    trained: bool,
) -> tuple[Network, Any]:
    """Choose a module's forward implementation (`model.tier`), dtype and kernels, and add any LoRA.

    Returns the network, and the `PeftModel` around it if it got an adapter.
    """
    settings, peft_model = config.model, None
    dtype = choose_dtype(settings.dtype, module.device)
    tier = settings.tier if trained else "auto"
    with placement.probe_context(module):
        network = replace(choose_tier(module, tier, max_length), dtype=dtype)
        if dtype == torch.float16:
            check_float16_range(network)
        network = _add_image_encoder(config, network, settings if trained else config.teacher)
    moe.wrap_routers(module)
    if trained:
        dtype_name = str(dtype).removeprefix("torch.")
        weights = ", with the base weights in 4 bits (NF4)" if settings.quantize else ""
        log.info("Running on %s, in %s%s.", describe(module.device), dtype_name, weights)
    if trained and settings.lora.rank:
        peft_model = lora.add_adapter(module, settings.lora, config.run.seed)
        share = module.num_parameters(only_trainable=True) / frozen.count_weights(module).total
        log.info("LoRA trains %.2f%% of the parameters.", 100 * share)
        if not (settings.lora.targets or lora.find_adapted_experts(module)) and moe.routers(module):
            log.info('To adapt the experts too, set "model.lora.targets=[all-linear, experts]".')
    placement.check(network)
    if settings.kernels == "auto":
        # The kernel check runs unsharded layers, so it cannot verify compiled collectives.
        unsplit = config.parallel.tensor == config.parallel.expert == 1
        # A compiled layer may keep its dequantized weights for the backward pass.
        compiling = settings.compile and trained and unsplit and not settings.quantize
        with placement.probe_context(module):
            network = choose_kernels(network, max_length, compiling, is_sampler=trained)
    if peft_model and settings.lora.adapter:
        load_initial_adapter(module, settings.lora.adapter, settings.vision != "auto")
    return network, peft_model


def _add_image_encoder(config: Config, network: Network, settings: ModelConfig) -> Network:
    """Add an image encoder to the network, if the model has an image processor.

    If the run is not known to have images, the encoder is added only if the model is unsharded and
    packs sequences, and no setting conflicts with images.
    """
    has_images, module = settings.vision != "auto", network.module
    if has_images and not network.packs_sequences:
        raise UserError(f"{type(module).__name__} cannot take images on the plain tier.")
    has_conflict = config.converts_weights or any(find_image_conflicts(config))
    is_free = network.packs_sequences and not has_conflict
    if (has_images or is_free) and (processor := load_image_processor(settings, module.config)):
        return with_image_encoder(network, processor, check=has_images)
    return network


def _measure_budget(
    config: Config,
    placement: ModelPlacement,
    policy: Network,
    reference: Network | None,
    teacher: Network | None,
    has_critic: bool,
    max_length: int,
) -> TokenBudget:
    """Measure the learner's token budgets. All ranks must call this, and get the same result."""
    total, trained = frozen.count_weights(policy.module).total, policy.module.num_parameters(True)
    saved = placement.count_saved_memory(reference or policy)
    in_teacher = (
        teacher.module.num_parameters() - placement.count_saved_memory(teacher) if teacher else 0
    )
    hidden = sum(x.numel() for x in hf_layers.find_hidden_matrices(policy.module))
    counts = ParameterCounts(total, trained, in_teacher, has_critic, saved, bool(reference), hidden)
    sampling, training = (values / total for values in placement.resident(config, policy, counts))

    measure = _bind_measurement(policy, placement, max_length)
    if config.samples_on_ranks and not config.converts_weights:
        budget = measure(sampling, decoding_bytes=_prepacked_bytes(config, policy, 4 * trained))
        return _keep_sampler_weights(config, placement, policy, budget, max_length)
    layout, budget = config.parallel, measure(training, cast_copies=not config.converts_weights)
    if config.samples_on_ranks and not config.algorithm.offline:
        copies = sampling + _sampler_copies(config, policy)
        prepacked = _prepacked_bytes(config, policy)
        cache = measure(copies, cast_copies=0, decoding_bytes=prepacked).cache
        budget = replace(budget, cache=cache * layout.sampler_tensor)
    # The measurement was of the whole model on one rank. Context and sequence parallelism split
    # the tokens. A pipeline splits the layers, but its first stage keeps as many micro-batches in
    # flight as there are stages, which cancels that saving.
    token_ranks = layout.context * (layout.tensor if layout.sequence else 1)
    in_flight = micro_batches_in_flight(layout, 0)
    gain = token_ranks * layout.pipeline * layout.virtual_stages / in_flight
    stored, recomputed = int(gain * budget.activations), int(gain * budget.recomputed_activations)
    budget = replace(budget, activations=stored, recomputed_activations=recomputed)
    budget = _keep_sampler_weights(config, placement, policy, budget, max_length)
    return placement.min_across_ranks(budget)


def _keep_sampler_weights(
    config: Config, placement: ModelPlacement, policy: Network, budget: TokenBudget, max_length: int
) -> TokenBudget:
    """Reserve part of `budget` to keep the sampler's weights allocated during training.

    This is done only if CUDA graphs read those weights, and there is room for them.
    """
    if not (policy.kernels.capture and accounting.may_keep_sampler_weights(config)):
        return budget
    if config.converts_weights:
        size: float = accounting.sampler_bytes(policy.module, policy.dtype, sharded=True)
    else:
        total, compact, _ = frozen.count_weights(policy.module)
        size = accounting.cast_bytes(total - compact, policy.dtype)
    checkpointing = placement.recomputes and config.train.activation_checkpointing
    return budget.keep_sampler_weights_if_room(size, max_length, checkpointing)
