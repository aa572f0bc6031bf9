"""Checks across config keys: conflicting values, and keys that would have no effect.

A key that would be ignored is an error, so that a user never relies on an option that is not
applied.
"""

from collections.abc import Iterator
from itertools import chain

from burnish.config.algorithm import LOSS_KEYS, AlgorithmConfig
from burnish.config.codec import OPTIONS
from burnish.config.keys import KEYS, flatten
from burnish.config.schema import DEFAULT_BACKEND, Config
from burnish.errors import UserError

_ESTIMATORS_BY_KEY = {
    "algorithm.leave_one_out": ("group", "gdpo"),
    "algorithm.scale": ("group", "gdpo"),
    "algorithm.gamma": ("returns", "greedy", "gae"),
    "algorithm.lam": ("gae",),
    "algorithm.teacher": ("teacher",),
    "algorithm.teacher_clamp": ("teacher",),
    "critic": ("gae",),
}
"""For each key or section, the built-in estimators that read it."""
_SAMPLING_SECTIONS = "agent algorithm critic env eval grading rollout placement.samplers"
_ALSO_OFFLINE = ("algorithm.beta", "rollout.prompts_per_step")

_Unused = tuple[bool, str, str]
"""A rule about keys that have no effect: (condition, keys, reason).

If the condition is true, setting any of the space-separated keys or sections is an error. The
reason completes the error's sentence "`key` would do nothing ...".
"""


def check_config(config: Config) -> None:
    """Raise `UserError` for the first key that has no effect or conflicts with another."""
    for key, reason in find_unused_keys(config):
        raise UserError(f"`{key}` would do nothing {reason}.")
    checks = (
        find_quantization_conflicts,
        _conflicts,
        _optimizer_conflicts,
        _scale_conflicts,
        _codec_conflicts,
        _vision_conflicts,
        _curriculum_conflicts,
    )
    if problem := next(chain.from_iterable(check(config) for check in checks), None):
        raise UserError(f"{problem}.")


def find_unused_keys(config: Config) -> Iterator[tuple[str, str]]:
    """Yield each key that differs from its default but has no effect, with the reason."""
    defaults = flatten(Config(algorithm=AlgorithmConfig(name=config.algorithm.name)).model_dump())
    changed = [key for key, value in flatten(config.model_dump()).items() if value != defaults[key]]
    own_rules = _unused_offline_keys if config.algorithm.offline else _unused_rl_keys
    for holds, names, reason in _unused_keys(config) + own_rules(config):
        yield from ((key, reason) for key in changed if holds and is_under(key, names))


def is_under(key: str, names: str) -> bool:
    """Return whether `key` is, or is inside, one of the space-separated keys or sections."""
    return any(f"{key}.".startswith(f"{name}.") for name in names.split())


def find_quantization_conflicts(config: Config) -> Iterator[str]:
    """Yield an error for each setting that `model.quantize` cannot be used with."""
    if not config.model.quantize:
        return
    if not config.model.lora.rank:
        yield "`model.quantize` needs a `model.lora.rank`: quantized weights cannot be trained"
    if config.rollout.engine != "builtin":
        yield (
            "`model.quantize` needs rollout.engine=builtin: an engine would sample from other "
            "weights than the quantized ones that the learner has"
        )
    if config.converts_weights or config.parallel.sampler_tensor > 1:
        yield (
            "`model.quantize` needs a learner and samplers of one rank each, with "
            f"train.backend={DEFAULT_BACKEND} and without parallel.offload=parameters: quantized "
            "weights cannot be sharded"
        )


def with_images(config: Config) -> Config:
    """Resolve `model.vision` for a run with images. Raises `UserError` if it cannot use them."""
    if config.model.vision == "auto":
        model = config.model.model_copy(update={"vision": "frozen"})
        config = config.model_copy(update={"model": model})
    for problem in _vision_conflicts(config):
        raise UserError(f"{problem}.")
    return config


def find_image_conflicts(config: Config) -> Iterator[str]:
    """Yield an error for each setting that images cannot be used with."""
    parallel = config.parallel
    for axis in ("tensor", "pipeline", "context", "expert", "sampler_tensor"):
        if getattr(parallel, axis) > 1:
            yield f"`parallel.{axis}` cannot be used with images. Use `parallel.data`"
    if config.train.backend != DEFAULT_BACKEND:
        yield f"train.backend={config.train.backend} cannot be used with images"
    if config.codec.on:
        yield "A `codec` cannot be used with images"
    if config.model.tier == "plain":
        yield "model.tier=plain cannot be used with images"
    if config.algorithm.name == "reward_model":
        yield "algorithm=reward_model cannot be used with images"
    if config.rollout.engine == "sglang" and config.model.vision == "trained":
        yield (
            "model.vision=trained cannot be used with SGLang, which keeps the features of the "
            "images that it has seen when its weights change"
        )


def _vision_conflicts(config: Config) -> Iterator[str]:
    if config.model.vision != "auto":
        yield from find_image_conflicts(config)
    if config.model.vision == "trained" and config.model.lora.rank:
        yield (
            "model.vision=trained cannot be used with LoRA, which trains only an adapter on the "
            "text model"
        )


def _unused_keys(config: Config) -> list[_Unused]:
    train, parallel, engine, codec = config.train, config.parallel, config.engine, config.codec
    other_backend, builtin = train.backend != DEFAULT_BACKEND, config.rollout.engine == "builtin"
    constant_lr, attached = train.schedule == "constant", bool(engine.urls)
    not_direct = attached and engine.transfer != "direct"
    own = [f"codec.{key}" for key in OPTIONS.get(codec.name, ())]
    others = " ".join({f"codec.{key}" for keys in OPTIONS.values() for key in keys} - {*own})
    return [
        (not config.model.lora.rank, "model.lora", "without a `model.lora.rank`"),
        (config.data.overlong != "cut", "data.cut_from", "without data.overlong=cut"),
        (constant_lr, "train.min_lr_ratio", "without a `train.schedule` of linear or cosine"),
        (
            train.has_custom_schedule,
            "train.warmup_steps train.min_lr_ratio",
            "with your own `train.schedule`, which gives the rate of every step",
        ),
        (not train.has_custom_schedule, "train.schedule_options", "with a built-in schedule"),
        (
            train.has_custom_optimizer,
            "train.betas train.eps train.weight_decay",
            "with your own `train.optimizer`. Set it in `train.optimizer_options`",
        ),
        (
            train.optimizer in ("adamw", "sgd"),
            "train.optimizer_options",
            f"with train.optimizer={train.optimizer}. For all options, name the class, as in "
            "train.optimizer=torch.optim:SGD",
        ),
        (not config.task_sampler.name, "task_sampler.options", "without a `task_sampler.name`"),
        (bool(config.task_sampler.name), "data.shuffle", "with a `task_sampler`"),
        (not other_backend, "train.backend_options", "without another `train.backend`"),
        (bool(train.passes), "train.steps train.max_passes", "with a `train.passes`"),
        (not train.warmup_steps, "train.warmup_from_zero", "without `train.warmup_steps`"),
        (not train.weight_decay, "train.weight_decay_on", "without a `train.weight_decay`"),
        (other_backend, "train.weight_decay_on", f"with train.backend={train.backend}"),
        (
            not config.eval.temperature,
            "eval.top_p eval.top_k",
            "without an `eval.temperature` above 0",
        ),
        (not config.monitor.port, "monitor.host", "without a `monitor.port`"),
        (
            config.algorithm.name != "dpo",
            "algorithm.beta",
            "outside `dpo`. In RL, the KL's weight is `algorithm.kl_coef`",
        ),
        (builtin, "engine", "without a `rollout.engine` of vllm or sglang"),
        (not builtin, "rollout.cache_tokens", "with an engine. Set its flags in `engine.options`"),
        (not builtin, "parallel.sampler_tensor", "with an engine. Use `engine.gpus`"),
        (parallel.tensor == 1, "parallel.sequence", "without a `parallel.tensor` above 1"),
        (
            parallel.pipeline == 1,
            "parallel.virtual_stages",
            "without a `parallel.pipeline` above 1",
        ),
        (
            attached,
            "engine.command engine.options placement.samplers",
            "with `engine.urls`, whose servers are already running",
        ),
        (not_direct, "engine.gpus", "with `engine.urls`, unless engine.transfer=direct"),
        (not attached, "engine.api_key_env", "without `engine.urls`"),
        (not config.placement.ray, "placement.wait", "without a `placement.ray`"),
        (not config.has_workers, "placement", "in a run of one process"),
        (
            config.samples_on_ranks,
            "parallel.bucket_mb",
            "unless the samplers have devices of their own",
        ),
        (not codec.on, "codec", "without a `codec.name`"),
        (codec.on, others, f"with codec={codec.name}, which reads {', '.join(own)}"),
        (bool(codec.p_by_boundary), "codec.p", "with `codec.p_by_boundary`"),
    ]


def _unused_offline_keys(config: Config) -> list[_Unused]:
    reason = f"in `{config.algorithm.name}`, which samples nothing"
    sampling = (k for k in KEYS if is_under(k, _SAMPLING_SECTIONS) and k not in _ALSO_OFFLINE)
    return [
        (True, "data.max_prompt_tokens", f"{reason}. Its limit is `data.max_tokens`"),
        (True, "train.epochs train.minibatches", f"{reason}. For more passes, raise `train.steps`"),
        (True, " ".join(sampling), reason),
        (True, "codec.probe moe.replay parallel.sampler_tensor", reason),
    ]


def _unused_rl_keys(config: Config) -> list[_Unused]:
    algorithm, estimator = config.algorithm, config.algorithm.estimator
    agent_reason = "with an agent, which runs its own tools and builds its own prompts"
    rules = [
        (True, "data.max_tokens", "in RL. Its limit is `data.max_prompt_tokens`"),
        (not config.env.name, "env.options", "without an `env.name`"),
        (not config.is_multi_turn, "env", "without an `env.name`, `env.tools` or an agent"),
        (config.has_agent, "env.tools env.max_observation_tokens", agent_reason),
        (bool(config.agent.name or config.agent.command), "env.name", agent_reason),
        (not config.agent.name, "agent.options", "without an `agent.name`"),
        (not config.agent.command, "agent.stdin", "without an `agent.command`"),
        (bool(config.agent.name), "agent.command", "with an `agent.name`. Give only one of them"),
    ]
    for key, readers in _ESTIMATORS_BY_KEY.items():
        reason = f"with the estimator `{estimator}`, only with {' or '.join(readers)}"
        rules.append((estimator not in readers and ":" not in estimator, key, reason))
    if algorithm.loss in LOSS_KEYS:
        unread = {*chain.from_iterable(LOSS_KEYS.values())} - {*LOSS_KEYS[algorithm.loss]}
        unread.discard("dual_clip")  # A preset may set it, so `_conflicts` checks its value.
        keys = " ".join(f"algorithm.{name}" for name in unread)
        rules.append((True, keys, f"with the loss `{algorithm.loss}`"))
    regularized = algorithm.has_regularizer
    custom = ":" in estimator + algorithm.loss + algorithm.aggregation
    corrected, dynamic = algorithm.correction != "none", algorithm.dynamic_sampling
    kl_keys = "kl_in kl_estimator kl_clamp kl_target"
    for is_set, names, required in (
        (algorithm.kl_coef, kl_keys, "an `algorithm.kl_coef` above 0"),
        (algorithm.kl_target, "kl_horizon", "an `algorithm.kl_target`"),
        (algorithm.overlong_buffer, "overlong_penalty", "an `algorithm.overlong_buffer`"),
        (dynamic, "max_rounds dynamic_metric", "algorithm.dynamic_sampling=true"),
        (
            corrected,
            "correction_mode correction_cap correction_normalize",
            "an `algorithm.correction`",
        ),
        (algorithm.whiten, "whiten_over", "algorithm.whiten=true"),
        (regularized, "regularizer_aggregation", "a KL term in the loss or an entropy bonus"),
        (config.env.name, "step_rewards", "an `env.name`"),
        (custom, "options", "a custom estimator, loss or aggregation"),
    ):
        keys = " ".join(f"algorithm.{name}" for name in names.split())
        rules.append((not is_set, keys, f"without {required}"))
    keys = (
        "algorithm.kl_in algorithm.overlong_buffer algorithm.dynamic_sampling algorithm.rescale_by"
    )
    reason = "with a teacher, because distillation does not learn from rewards"
    return [*rules, (estimator == "teacher", keys, reason)]


def _conflicts(config: Config) -> Iterator[str]:
    algorithm, rollout = config.algorithm, config.rollout
    sources = [s for x in (config.data.train, config.data.val) if isinstance(x, tuple) for s in x]
    if algorithm.offline:
        if config.reward or any(source.reward for source in sources):
            yield f"`reward` would do nothing in `{algorithm.name}`, which samples nothing"
        return
    if not (config.has_rewards_for_all or config.has_episode_reward) and algorithm.teacher is None:
        if algorithm.estimator != "teacher":
            yield "`reward` should name at least one reward, unless every source names its own"
        yield "The estimator `teacher` needs an `algorithm.teacher`: a model to learn from"
    compares_responses = algorithm.estimator in ("group", "gdpo") or algorithm.dynamic_sampling
    if rollout.samples_per_prompt < 2 and compares_responses:
        yield (
            "`rollout.samples_per_prompt` must be 2 or more: with these settings, "
            f"`{algorithm.name}` compares the responses to one prompt with each other"
        )
    if config.train.minibatches > rollout.prompts_per_step:
        yield (
            "`train.minibatches` must not exceed `rollout.prompts_per_step`: a minibatch holds "
            "whole groups"
        )
    if config.eval.samples_per_prompt > 1 and config.eval.temperature == 0:
        yield (
            "`eval.samples_per_prompt` above 1 needs an `eval.temperature` above 0: greedy "
            "responses are all the same"
        )
    if algorithm.dual_clip and "dual_clip" not in LOSS_KEYS.get(algorithm.loss, ["dual_clip"]):
        yield (
            f"`algorithm.dual_clip` would do nothing with the loss `{algorithm.loss}`. Set it to "
            "null"
        )
    if algorithm.rejection and config.ratio_uses_sampler_logprobs and not algorithm.bypass_mode:
        yield (
            "`algorithm.rejection` with a `rollout.max_lag` needs an `algorithm.correction` or "
            "algorithm.bypass_mode=true, so that it has the learner's log-probs to compare"
        )
    if rollout.max_lag and algorithm.loss == "reinforce" and algorithm.correction == "none":
        yield (
            "The loss `reinforce` has no probability ratio, so nothing would correct for "
            "`rollout.max_lag`. Set algorithm.correction=token"
        )
    if algorithm.dual_clip and algorithm.dual_clip <= 1 + algorithm.clip_high:
        yield "`algorithm.dual_clip` must be above 1 + `algorithm.clip_high`"
    limit, max_tokens = "rollout.max_new_tokens", rollout.max_new_tokens
    if config.is_multi_turn:
        limit, max_tokens = "env.max_tokens", config.env.max_tokens
    if isinstance(algorithm.overlong_buffer, int) and algorithm.overlong_buffer > max_tokens:
        yield f"`algorithm.overlong_buffer` must not exceed `{limit}`, which is {max_tokens}"
    if algorithm.teacher and (rollout.top_p < 1 or rollout.top_k):
        yield (
            "A teacher cannot be used with `rollout.top_p` or `rollout.top_k`: the two models "
            "would keep different tokens, and their log-probs could not be compared"
        )
    if rollout.temperature == 0 and algorithm.estimator == "greedy":
        yield (
            "The estimator `greedy` needs a `rollout.temperature` above 0, or nothing differs "
            "between the sampled responses and the greedy baseline"
        )


def _curriculum_conflicts(config: Config) -> Iterator[str]:
    rollout, algorithm = config.rollout, config.algorithm
    has_rewards = config.is_graded and not algorithm.offline
    if rollout.screening_samples and rollout.screening_samples >= rollout.samples_per_prompt:
        yield "`rollout.screening_samples` must be less than `rollout.samples_per_prompt`"
    if rollout.screening_samples and algorithm.estimator == "teacher":
        yield "`rollout.screening_samples` cannot be used in distillation, which ignores rewards"
    if config.task_sampler.name == "curriculum":
        if not has_rewards or rollout.samples_per_prompt < 2:
            yield (
                "task_sampler=curriculum compares the rewards in each group, so it needs an RL "
                "algorithm with a reward, and a `rollout.samples_per_prompt` of 2 or more"
            )
        explore = config.task_sampler.options.get("explore", 1)
        if not (isinstance(explore, int | float) and 0 < explore <= 1):
            yield "`task_sampler.options.explore` must be a number above 0, and at most 1"
        if not isinstance(config.task_sampler.options.get("group_by"), str | None):
            yield "`task_sampler.options.group_by` must be the name of one column"


def _optimizer_conflicts(config: Config) -> Iterator[str]:
    train = config.train
    if train.backend != DEFAULT_BACKEND and train.optimizer not in ("adamw", "sgd"):
        yield f"train.backend={train.backend} needs a `train.optimizer` of adamw or sgd"
    if train.optimizer == "muon" and config.converts_weights:
        yield (
            "train.optimizer=muon needs a learner of one rank, without parallel.offload=parameters:"
            " it orthogonalizes whole matrices, so it cannot update a shard"
        )
    if train.has_custom_optimizer and config.parallel.offload != "none":
        yield "`parallel.offload` needs a built-in `train.optimizer`, whose state it can move"


def _scale_conflicts(config: Config) -> Iterator[str]:
    parallel, rollout, engine = config.parallel, config.rollout, config.engine
    shards, shards_key = parallel.shards or parallel.data, "shards" if parallel.shards else "data"
    yield from _must_divide("parallel.shards", shards, "`parallel.data`", parallel.data)
    yield from _must_divide("parallel.expert", parallel.expert, f"`parallel.{shards_key}`", shards)
    if not config.separate_samplers:
        sizes = {"parallel.sampler_tensor": parallel.sampler_tensor, "engine.gpus": engine.gpus}
        for key, size in sizes.items():
            for x in _must_divide(key, size, "the number of the learner's ranks", parallel.ranks):
                yield f"{x}. Or give the samplers devices of their own, with `placement.samplers`"
    if config.model.tier == "plain" and parallel.needs_packed_path:
        yield "Tensor, pipeline and context parallelism cannot be used with model.tier=plain"
    if config.moe.replay and rollout.engine != "builtin":
        yield "`moe.replay` needs rollout.engine=builtin, the only one that records MoE routing"
    if config.has_workers and ":" in config.run.device:
        yield (
            f"`run.device` cannot be {config.run.device} in a run of several processes. Use cuda, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if rollout.reuse_tokens and (config.converts_weights or not config.samples_on_ranks):
        yield "`rollout.reuse_tokens` needs one process to both sample and train. Set it to null"
    if rollout.engine == "sglang" and (rollout.top_p < 1 or rollout.top_k):
        yield (
            "SGLang cannot be used with `rollout.top_p` or `rollout.top_k`: it returns log-probs "
            "from before that filtering, which differ from the distribution that it sampled from"
        )
    colocated_sglang = rollout.engine == "sglang" and not config.separate_samplers
    if engine.transfer == "direct" and (config.model.lora.rank or colocated_sglang):
        yield (
            "engine.transfer=direct does not work with LoRA, or with an SGLang that shares the "
            "learner's GPUs. Set engine.transfer=auto"
        )
    if len(set(engine.urls)) < len(engine.urls):
        yield "`engine.urls` names a server twice"


def _codec_conflicts(config: Config) -> Iterator[str]:
    codec, parallel = config.codec, config.parallel
    if not codec.on:
        return
    boundaries = len(codec.layers) or parallel.pipeline * parallel.virtual_stages - 1
    if not boundaries:
        yield (
            f"codec={codec.name} has no boundary to code. Set `parallel.pipeline` above 1, or to "
            "simulate one in this process, name a layer as in codec.layers=[8]"
        )
    if codec.p_by_boundary and len(codec.p_by_boundary) != boundaries:
        yield (
            f"`codec.p_by_boundary` should have a value for each boundary: {boundaries}, and not "
            f"{len(codec.p_by_boundary)}"
        )
    if (backend := config.train.backend) != DEFAULT_BACKEND:
        yield f"train.backend={backend} does not support codecs (`codec.name`)"
    if config.rollout.reuse_tokens:
        yield (
            "`rollout.reuse_tokens` cannot be used with a codec: no rollout is coded, so its "
            "activations differ from the learner's. Set it to null"
        )
    if config.moe.replay:
        yield "`moe.replay` cannot be used with a codec: the sampler routed by uncoded states"
    if codec.name != "quant" and (config.rollout.top_p < 1 or config.rollout.top_k):
        yield (
            f"codec={codec.name} cannot be used with `rollout.top_p` or `rollout.top_k`: with "
            "compression, the learner would keep other tokens than the sampler did"
        )
    if config.algorithm.bypass_mode:
        yield (
            "`algorithm.bypass_mode` cannot be used with a codec: the probability ratio would "
            "measure the codec's error. Set it to false"
        )
    if codec.name != "quant" and config.algorithm.rejection:
        yield (
            f"`algorithm.rejection` cannot be used with codec={codec.name}: it would reject tokens "
            "for the codec's error. Only `quant` allows it"
        )
    corrected = config.algorithm.correction != "none"
    if codec.name != "quant" and (corrected or config.rollout.max_lag):
        key = "rollout.max_lag" if config.rollout.max_lag else "algorithm.correction"
        yield (
            f"`{key}` cannot be used with codec={codec.name}. It needs importance weights, which "
            "would measure the codec's error and not the sampler's. Only `quant` allows it"
        )
    if config.rollout.max_lag and not corrected:
        yield (
            "`rollout.max_lag` with a codec needs an `algorithm.correction`: the PPO ratio uses "
            "log-probs from the compressed model, so it cannot also correct for stale rollouts"
        )


def _must_divide(key: str, value: int, total_name: str, total: int) -> Iterator[str]:
    """Yield an error that suggests the nearest valid sizes, unless `value` divides `total`."""
    if total % value:
        below = next(n for n in range(min(value, total), 0, -1) if total % n == 0)
        yield (
            f"`{key}` must divide {total_name}, which is {total}. Lower `{key}` to {below}, or "
            f"raise {total_name} to {total + -total % value}"
        )
