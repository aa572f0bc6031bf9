"""Settings that are each valid, and make no sense together. An option is honoured or refused."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from burnish.config.algorithm import AlgorithmConfig
from burnish.config.codec import OPTIONS, CodecConfig
from burnish.config.keys import flatten
from burnish.config.schema import DEFAULT_BACKEND, Config
from burnish.errors import UserError

_READS = {
    "algorithm.leave_one_out": ("group",),
    "algorithm.scale": ("group",),
    "algorithm.gamma": ("returns", "greedy", "gae"),
    "algorithm.lam": ("gae",),
    "algorithm.teacher": ("teacher",),
    "critic": ("gae",),
}
"""Which of the built-in estimators read each key."""


class _Idle(NamedTuple):
    keys: str
    """Keys or sections, with spaces between them."""
    why: str
    but: str = ""


def check_config(config: Config) -> None:
    usual = flatten(Config(algorithm=AlgorithmConfig(name=config.algorithm.name)).model_dump())
    changed = [key for key, value in flatten(config.model_dump()).items() if value != usual[key]]
    for idle in _idle(config):
        for key in changed:
            if among(key, idle.keys) and not among(key, idle.but):
                raise UserError(f"`{key}` would do nothing {idle.why}.")
    problems = chain(_conflicts(config), _conflicts_of_scale(config), _conflicts_of_codec(config))
    if problem := next(problems, None):
        raise UserError(f"{problem}.")


def among(key: str, names: str) -> bool:
    """`names` are keys or sections, with spaces between them."""
    return any(f"{key}.".startswith(f"{name}.") for name in names.split())


def _idle(config: Config) -> Iterator[_Idle]:
    algorithm = config.algorithm
    if not config.model.lora.rank:
        yield _Idle("model.lora", "without a `model.lora.rank`")
    if config.data.overlong != "cut":
        yield _Idle("data.cut_from", "without data.overlong=cut")
    if config.train.schedule == "constant":
        yield _Idle("train.min_lr_ratio", "without a `train.schedule` of linear or cosine")
    if config.train.backend == DEFAULT_BACKEND:
        yield _Idle("train.backend_options", "without another `train.backend`")
    if config.train.passes:
        yield _Idle("train.steps train.max_passes", "with a `train.passes`")
    if not config.train.warmup_steps:
        yield _Idle("train.warmup_from_zero", "without `train.warmup_steps`")
    if not config.train.weight_decay:
        yield _Idle("train.weight_decay_on", "without a `train.weight_decay`")
    if config.train.backend != DEFAULT_BACKEND:
        yield _Idle("train.weight_decay_on", f"with train.backend={config.train.backend}")
    if not config.eval.temperature:
        yield _Idle("eval.top_p eval.top_k", "without an `eval.temperature` above 0")
    if not config.monitor.port:
        yield _Idle("monitor.host", "without a `monitor.port`")
    if algorithm.name != "dpo":
        yield _Idle(
            "algorithm.beta", "outside `dpo`. In RL, the KL's weight is `algorithm.kl_coef`"
        )
    yield from _idle_in_scale(config)
    yield from _idle_in_codec(config.codec)
    if algorithm.offline:
        why = f"in `{algorithm.name}`, which samples nothing"
        yield _Idle("data.max_prompt_tokens", f"{why}. Its limit is `data.max_tokens`")
        yield _Idle(
            "train.epochs train.minibatches", f"{why}. For more passes, raise `train.steps`"
        )
        but = "algorithm.beta rollout.prompts_per_step"
        yield _Idle("algorithm critic env eval grading rollout placement.samplers", why, but)
        yield _Idle("codec.probe moe.replay parallel.sampler_tensor", why)
        return
    yield _Idle("data.max_tokens", "in RL. Its limit is `data.max_prompt_tokens`")
    if not config.env.name:
        yield _Idle("env.options", "without an `env.name`")
    if not config.env.interactive:
        yield _Idle("env", "without an `env.name` or `env.tools`")
    yield from _idle_in_rl(algorithm)


def _idle_in_scale(config: Config) -> Iterator[_Idle]:
    if config.rollout.engine == "builtin":
        yield _Idle("engine", "without a `rollout.engine` of vllm or sglang")
    else:
        yield _Idle("rollout.cache_tokens", "with an engine. Use its own flags in `engine.options`")
        yield _Idle("parallel.sampler_tensor", "with an engine. Use `engine.gpus`")
    if config.parallel.tensor == 1:
        yield _Idle("parallel.sequence", "without a `parallel.tensor` above 1")
    if config.parallel.pipeline == 1:
        yield _Idle("parallel.virtual_stages", "without a `parallel.pipeline` above 1")
    if config.engine.urls:
        keys = "engine.command engine.options placement.samplers"
        yield _Idle(keys, "with `engine.urls`, whose servers are already running")
        if config.engine.transfer != "direct":
            yield _Idle("engine.gpus", "with `engine.urls`, unless engine.transfer=direct")
    else:
        yield _Idle("engine.api_key_env", "without `engine.urls`")
    if not config.placement.ray:
        yield _Idle("placement.wait", "without a `placement.ray`")
    if not config.has_workers:
        yield _Idle("placement", "in a run of one process")
    if config.samples_on_ranks:
        yield _Idle("parallel.bucket_mb", "unless the samplers have devices of their own")


def _idle_in_codec(codec: CodecConfig) -> Iterator[_Idle]:
    if not codec.on:
        yield _Idle("codec", "without a `codec.name`")
        return
    own = " ".join(f"codec.{key}" for key in OPTIONS[codec.name])
    every = " ".join(f"codec.{key}" for keys in OPTIONS.values() for key in keys)
    yield _Idle(every, f"with codec={codec.name}, which reads {own.replace(' ', ', ')}", own)
    if codec.p_by_boundary:
        yield _Idle("codec.p", "with `codec.p_by_boundary`")


def _idle_in_rl(algorithm: AlgorithmConfig) -> Iterator[_Idle]:
    estimator = algorithm.estimator
    for key, readers in _READS.items():
        if estimator not in readers and ":" not in estimator:
            yield _Idle(key, f"with the estimator `{estimator}`, only with {' or '.join(readers)}")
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
            "a part of your own",
        ),
    }
    for names, (met, what) in needs.items():
        if not met:
            yield _Idle(" ".join(f"algorithm.{name}" for name in names.split()), f"without {what}")
    if estimator == "teacher":
        keys = "algorithm.kl_in algorithm.overlong_buffer algorithm.dynamic_sampling"
        yield _Idle(keys, "with a teacher, since rewards are then not learnt from")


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
            f"`rollout.samples_per_prompt` must be 2 or more: `{algorithm.name}`, as it is set up, "
            "compares the responses to one prompt"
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
    buffer, most = algorithm.overlong_buffer, flatten(config.model_dump())[limit]
    if isinstance(buffer, int) and buffer > most:
        yield f"`algorithm.overlong_buffer` must not exceed `{limit}`, which is {most}"
    if algorithm.teacher and (rollout.top_p < 1 or rollout.top_k):
        yield (
            "A teacher cannot be used with `rollout.top_p` or `rollout.top_k`: the two models "
            "would keep different tokens, and their log-probs could not be compared"
        )
    if rollout.temperature == 0 and algorithm.estimator == "greedy":
        yield "The estimator `greedy` needs a `rollout.temperature` above 0, or nothing differs"


def _conflicts_of_scale(config: Config) -> Iterator[str]:
    parallel, rollout, engine = config.parallel, config.rollout, config.engine
    ranks = "the number of the learner's ranks"
    yield from _must_divide(
        "parallel.shards", parallel.shards or 1, "`parallel.data`", parallel.data
    )
    among = "`parallel.shards`" if parallel.shards else "`parallel.data`"
    yield from _must_divide(
        "parallel.expert", parallel.expert, among, parallel.shards or parallel.data
    )
    if not config.separate_samplers:
        while_shared = ". Or give the samplers devices of their own, with `placement.samplers`"
        sizes = {"parallel.sampler_tensor": parallel.sampler_tensor, "engine.gpus": engine.gpus}
        for key, size in sizes.items():
            yield from (x + while_shared for x in _must_divide(key, size, ranks, parallel.ranks))
    if config.model.tier == "plain" and parallel.needs_shared_tier:
        yield "`parallel.tensor`, `pipeline` and `context` cannot go with model.tier=plain"
    if config.moe.replay and rollout.engine != "builtin":
        yield "`moe.replay` needs rollout.engine=builtin, which tells its routes"
    if config.has_workers and ":" in config.run.device:
        yield (
            f"`run.device` cannot be {config.run.device} in a run of several processes. Use cuda, "
            "and choose the GPUs with CUDA_VISIBLE_DEVICES"
        )
    if rollout.reuse_tokens and (config.sharded or not config.samples_on_ranks):
        yield "`rollout.reuse_tokens` needs one process to both sample and train. Set it to null"
    if rollout.engine == "sglang" and (rollout.top_p < 1 or rollout.top_k):
        yield (
            "SGLang cannot be used with `rollout.top_p` or `rollout.top_k`: it gives log-probs "
            "from before that cut, which are not those that it sampled by"
        )
    if engine.transfer == "direct" and (config.model.lora.rank or not config.separate_samplers):
        yield (
            "engine.transfer=direct is for servers with GPUs of their own, without LoRA. Use auto"
        )
    if len(set(engine.urls)) < len(engine.urls):
        yield "`engine.urls` names a server twice"


def _conflicts_of_codec(config: Config) -> Iterator[str]:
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
        yield "`rollout.reuse_tokens` cannot be used with a codec: no rollout is coded"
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
            "`rollout.max_lag` with a codec needs an `algorithm.correction`: the ratio is to coded "
            "log-probs, so it cannot also make up for the lag"
        )


def _must_divide(key: str, value: int, what: str, whole: int) -> Iterator[str]:
    if whole % value:
        below = next(n for n in range(min(value, whole), 0, -1) if whole % n == 0)
        yield (
            f"`{key}` must divide {what}, which is {whole}. The nearest that work: lower it to "
            f"{below}, or raise that to {whole + -whole % value}"
        )
