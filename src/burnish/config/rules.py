"""Checks across config keys: conflicting values, and keys that would have no effect.

A key that would be ignored is an error, so that a user never relies on an option that is not
applied.
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from burnish.config.algorithm import AlgorithmConfig
from burnish.config.codec import OPTIONS, CodecConfig
from burnish.config.keys import flatten
from burnish.config.schema import DEFAULT_BACKEND, Config
from burnish.errors import UserError

_ESTIMATORS_BY_KEY = {
    "algorithm.leave_one_out": ("group",),
    "algorithm.scale": ("group",),
    "algorithm.gamma": ("returns", "greedy", "gae"),
    "algorithm.lam": ("gae",),
    "algorithm.teacher": ("teacher",),
    "critic": ("gae",),
}
"""For each key or section, the built-in estimators that read it."""


class _Unused(NamedTuple):
    """Keys that have no effect in this config, so setting one is an error."""

    keys: str
    """Keys or sections, separated by spaces."""
    reason: str
    """Completes the sentence "`key` would do nothing ..."."""
    exceptions: str = ""


def check_config(config: Config) -> None:
    """Raise `UserError` for the first key that has no effect or conflicts with another."""
    defaults = flatten(Config(algorithm=AlgorithmConfig(name=config.algorithm.name)).model_dump())
    changed = [key for key, value in flatten(config.model_dump()).items() if value != defaults[key]]
    for unused in _unused_keys(config):
        for key in changed:
            if is_under(key, unused.keys) and not is_under(key, unused.exceptions):
                raise UserError(f"`{key}` would do nothing {unused.reason}.")
    problems = chain(_conflicts(config), _scale_conflicts(config), _codec_conflicts(config))
    if problem := next(problems, None):
        raise UserError(f"{problem}.")


def is_under(key: str, names: str) -> bool:
    """Return whether `key` is, or is inside, one of the space-separated keys or sections."""
    return any(f"{key}.".startswith(f"{name}.") for name in names.split())


def _unused_keys(config: Config) -> Iterator[_Unused]:
    algorithm = config.algorithm
    if not config.model.lora.rank:
        yield _Unused("model.lora", "without a `model.lora.rank`")
    if config.data.overlong != "cut":
        yield _Unused("data.cut_from", "without data.overlong=cut")
    if config.train.schedule == "constant":
        yield _Unused("train.min_lr_ratio", "without a `train.schedule` of linear or cosine")
    if config.train.backend == DEFAULT_BACKEND:
        yield _Unused("train.backend_options", "without another `train.backend`")
    if config.train.passes:
        yield _Unused("train.steps train.max_passes", "with a `train.passes`")
    if not config.train.warmup_steps:
        yield _Unused("train.warmup_from_zero", "without `train.warmup_steps`")
    if not config.train.weight_decay:
        yield _Unused("train.weight_decay_on", "without a `train.weight_decay`")
    if config.train.backend != DEFAULT_BACKEND:
        yield _Unused("train.weight_decay_on", f"with train.backend={config.train.backend}")
    if not config.eval.temperature:
        yield _Unused("eval.top_p eval.top_k", "without an `eval.temperature` above 0")
    if not config.monitor.port:
        yield _Unused("monitor.host", "without a `monitor.port`")
    if algorithm.name != "dpo":
        yield _Unused(
            "algorithm.beta", "outside `dpo`. In RL, the KL's weight is `algorithm.kl_coef`"
        )
    yield from _unused_scale_keys(config)
    yield from _unused_codec_keys(config.codec)
    if algorithm.offline:
        reason = f"in `{algorithm.name}`, which samples nothing"
        yield _Unused("data.max_prompt_tokens", f"{reason}. Its limit is `data.max_tokens`")
        yield _Unused(
            "train.epochs train.minibatches", f"{reason}. For more passes, raise `train.steps`"
        )
        exceptions = "algorithm.beta rollout.prompts_per_step"
        yield _Unused(
            "algorithm critic env eval grading rollout placement.samplers", reason, exceptions
        )
        yield _Unused("codec.probe moe.replay parallel.sampler_tensor", reason)
        return
    yield _Unused("data.max_tokens", "in RL. Its limit is `data.max_prompt_tokens`")
    if not config.env.name:
        yield _Unused("env.options", "without an `env.name`")
    if not config.env.interactive:
        yield _Unused("env", "without an `env.name` or `env.tools`")
    yield from _unused_rl_keys(algorithm)


def _unused_scale_keys(config: Config) -> Iterator[_Unused]:
    if config.rollout.engine == "builtin":
        yield _Unused("engine", "without a `rollout.engine` of vllm or sglang")
    else:
        yield _Unused("rollout.cache_tokens", "with an engine. Set its flags in `engine.options`")
        yield _Unused("parallel.sampler_tensor", "with an engine. Use `engine.gpus`")
    if config.parallel.tensor == 1:
        yield _Unused("parallel.sequence", "without a `parallel.tensor` above 1")
    if config.parallel.pipeline == 1:
        yield _Unused("parallel.virtual_stages", "without a `parallel.pipeline` above 1")
    if config.engine.urls:
        keys = "engine.command engine.options placement.samplers"
        yield _Unused(keys, "with `engine.urls`, whose servers are already running")
        if config.engine.transfer != "direct":
            yield _Unused("engine.gpus", "with `engine.urls`, unless engine.transfer=direct")
    else:
        yield _Unused("engine.api_key_env", "without `engine.urls`")
    if not config.placement.ray:
        yield _Unused("placement.wait", "without a `placement.ray`")
    if not config.has_workers:
        yield _Unused("placement", "in a run of one process")
    if config.samples_on_ranks:
        yield _Unused("parallel.bucket_mb", "unless the samplers have devices of their own")


def _unused_codec_keys(codec: CodecConfig) -> Iterator[_Unused]:
    if not codec.on:
        yield _Unused("codec", "without a `codec.name`")
        return
    own = " ".join(f"codec.{key}" for key in OPTIONS[codec.name])
    every = " ".join(f"codec.{key}" for keys in OPTIONS.values() for key in keys)
    yield _Unused(every, f"with codec={codec.name}, which reads {own.replace(' ', ', ')}", own)
    if codec.p_by_boundary:
        yield _Unused("codec.p", "with `codec.p_by_boundary`")


def _unused_rl_keys(algorithm: AlgorithmConfig) -> Iterator[_Unused]:
    estimator = algorithm.estimator
    for key, readers in _ESTIMATORS_BY_KEY.items():
        if estimator not in readers and ":" not in estimator:
            yield _Unused(
                key, f"with the estimator `{estimator}`, only with {' or '.join(readers)}"
            )
    needs: dict[str, tuple[Any, str]] = {
        "kl_in kl_estimator kl_clamp kl_target": (
            algorithm.kl_coef,
            "an `algorithm.kl_coef` above 0",
        ),
        "kl_horizon": (algorithm.kl_target, "an `algorithm.kl_target`"),
        "overlong_penalty": (algorithm.overlong_buffer, "an `algorithm.overlong_buffer`"),
        "max_rounds dynamic_metric": (
            algorithm.dynamic_sampling,
            "algorithm.dynamic_sampling=true",
        ),
        "correction_mode correction_cap": (
            algorithm.correction != "none",
            "an `algorithm.correction`",
        ),
        "options": (
            ":" in estimator + algorithm.loss + algorithm.aggregation,
            "a custom estimator, loss or aggregation",
        ),
    }
    for names, (met, what) in needs.items():
        if not met:
            yield _Unused(
                " ".join(f"algorithm.{name}" for name in names.split()), f"without {what}"
            )
    if estimator == "teacher":
        keys = "algorithm.kl_in algorithm.overlong_buffer algorithm.dynamic_sampling"
        yield _Unused(keys, "with a teacher, because distillation does not learn from rewards")


def _conflicts(config: Config) -> Iterator[str]:
    algorithm, rollout = config.algorithm, config.rollout
    sources = [s for x in (config.data.train, config.data.val) if isinstance(x, tuple) for s in x]
    if algorithm.offline:
        if config.reward or any(source.reward for source in sources):
            yield f"`reward` would do nothing in `{algorithm.name}`, which samples nothing"
        return
    if not config.reward and not config.env.name and algorithm.teacher is None:
        if algorithm.estimator != "teacher":
            yield "`reward` should name at least one reward"
        yield "The estimator `teacher` needs an `algorithm.teacher`: a model to learn from"
    if rollout.samples_per_prompt < 2 and (
        algorithm.estimator == "group" or algorithm.dynamic_sampling
    ):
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
    if algorithm.dual_clip and algorithm.loss == "cispo":
        yield "`algorithm.dual_clip` would do nothing with the loss `cispo`. Set it to null"
    if algorithm.dual_clip and algorithm.dual_clip <= 1 + algorithm.clip_high:
        yield "`algorithm.dual_clip` must be above 1 + `algorithm.clip_high`"
    limit = "env.max_tokens" if config.env.interactive else "rollout.max_new_tokens"
    buffer, max_tokens = algorithm.overlong_buffer, flatten(config.model_dump())[limit]
    if isinstance(buffer, int) and buffer > max_tokens:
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


def _scale_conflicts(config: Config) -> Iterator[str]:
    parallel, rollout, engine = config.parallel, config.rollout, config.engine
    ranks = "the number of the learner's ranks"
    yield from _must_divide(
        "parallel.shards", parallel.shards or 1, "`parallel.data`", parallel.data
    )
    shard_key = "`parallel.shards`" if parallel.shards else "`parallel.data`"
    yield from _must_divide(
        "parallel.expert", parallel.expert, shard_key, parallel.shards or parallel.data
    )
    if not config.separate_samplers:
        alternative = ". Or give the samplers devices of their own, with `placement.samplers`"
        sizes = {"parallel.sampler_tensor": parallel.sampler_tensor, "engine.gpus": engine.gpus}
        for key, size in sizes.items():
            yield from (x + alternative for x in _must_divide(key, size, ranks, parallel.ranks))
    if config.model.tier == "plain" and parallel.needs_packed_path:
        yield "Tensor, pipeline and context parallelism cannot be used with model.tier=plain"
    if config.moe.replay and rollout.engine != "builtin":
        yield "`moe.replay` needs rollout.engine=builtin, the only one that records MoE routing"
    if config.has_workers and ":" in config.run.device:
        yield (
            f"`run.device` cannot be {config.run.device} in a run of several processes. Use cuda, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if rollout.reuse_tokens and (config.sharded or not config.samples_on_ranks):
        yield "`rollout.reuse_tokens` needs one process to both sample and train. Set it to null"
    if rollout.engine == "sglang" and (rollout.top_p < 1 or rollout.top_k):
        yield (
            "SGLang cannot be used with `rollout.top_p` or `rollout.top_k`: it returns log-probs "
            "from before that filtering, which differ from the distribution that it sampled from"
        )
    if engine.transfer == "direct" and (config.model.lora.rank or not config.separate_samplers):
        yield (
            "engine.transfer=direct needs servers with GPUs of their own, and no LoRA. Set "
            "engine.transfer=auto"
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
    if config.rollout.reuse_tokens:
        yield (
            "`rollout.reuse_tokens` cannot be used with a codec: no rollout is coded, so its "
            "activations differ from the learner's. Set it to null"
        )
    if config.moe.replay:
        yield "`moe.replay` cannot be used with a codec: the sampler routed by uncoded states"
    if codec.name != "quant" and (config.rollout.top_p < 1 or config.rollout.top_k):
        yield (
            f"codec={codec.name} cannot be used with `rollout.top_p` or `rollout.top_k`: the coded "
            "learner would keep other tokens than the sampler did"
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
