"""Parses and validates verl's Hydra command line.

The tables at the top say how each of verl's keys is handled. A key in none of them is refused.
"""

import json
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from burnish.config.syntax import ConfigBudget, parse_yaml
from burnish.errors import UserError

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
OVERLONG = "reward_model.overlong_buffer"


def _under(prefix: str, **values: Any) -> dict[str, Any]:
    """Prefix each keyword argument's name with `prefix` and a dot."""
    return {f"{prefix}.{name}": value for name, value in values.items()}


_OPTIMIZER = {
    "weight_decay": 0.01,
    "betas": [0.9, 0.999],
    "clip_grad": 1.0,
    "lr_warmup_steps": -1,
    "lr_warmup_steps_ratio": 0.0,
    "lr_scheduler_type": "constant",
    "min_lr_ratio": 0.0,
    "min_lr": 0.0,
}
_ROLES = (ACTOR, "critic")
_LORA = {"lora_rank": 0, "lora_alpha": 16, "target_modules": None}

_DEFAULTS: dict[str, Any] = {
    **_under("data", train_files=None, val_files=None, prompt_key="prompt", shuffle=True),
    **_under("data", max_prompt_length=512, max_response_length=512, truncation="error"),
    **_under("data", train_batch_size=1024, gen_batch_size=None, filter_overlong_prompts=False),
    **_under("data", reward_fn_key="data_source", apply_chat_template_kwargs={}, seed=None),
    **_under(MODEL, path=None, trust_remote_code=False, **_LORA),
    **_under(ACTOR, ppo_mini_batch_size=256, ppo_epochs=1, entropy_coeff=0.0),
    **_under(ACTOR, clip_ratio=0.2, clip_ratio_low=0.2, clip_ratio_high=0.2, clip_ratio_c=3.0),
    **_under(ACTOR, use_kl_loss=False, kl_loss_coef=0.001, kl_loss_type="low_var_kl"),
    **_under(ACTOR, loss_agg_mode="token-mean", loss_scale_factor=None),
    **_under(ACTOR, ulysses_sequence_parallel_size=1),
    **_under(f"{ACTOR}.policy_loss", loss_mode="vanilla"),
    **_under(f"{ACTOR}.optim", lr=1e-6, **_OPTIMIZER),
    **_under(f"{ACTOR}.fsdp_config", ulysses_sequence_parallel_size=1),
    **_under(f"{ACTOR}.fsdp_config", fsdp_size=-1, optimizer_offload=False, offload_policy=False),
    **_under(f"{ACTOR}.megatron", tensor_model_parallel_size=1, pipeline_model_parallel_size=1),
    **_under(f"{ACTOR}.megatron", virtual_pipeline_model_parallel_size=None),
    **_under(f"{ACTOR}.megatron", sequence_parallel=True),
    **_under(f"{ACTOR}.megatron", context_parallel_size=1, expert_model_parallel_size=1),
    **_under(ROLLOUT, name=None, n=1, temperature=1.0, top_p=1.0, top_k=-1),
    **_under(ROLLOUT, tensor_model_parallel_size=2, gpu_memory_utilization=0.5),
    **_under(f"{ROLLOUT}.val_kwargs", temperature=0.0, top_p=1.0, top_k=-1, n=1, do_sample=False),
    **_under("algorithm", adv_estimator="gae", gamma=1.0, lam=1.0, norm_adv_by_std_in_grpo=True),
    **_under("algorithm", use_kl_in_reward=False, kl_penalty="kl"),
    **_under("algorithm.kl_ctrl", type="fixed", kl_coef=0.001, horizon=10_000, target_kl=0.1),
    **_under("algorithm.filter_groups", enable=False, metric=None, max_num_gen_batches=0),
    **_under("algorithm.rollout_correction", rollout_is=None, rollout_is_threshold=2.0),
    **_under("critic", cliprange_value=0.5, enable=None),
    "critic.loss_agg_mode": f"${{{ACTOR}.loss_agg_mode}}",
    **_under("critic.optim", lr=1e-5, **_OPTIMIZER),
    **_under("critic.model", path=None, **_LORA),
    **_under("custom_reward_function", path=None, name="compute_score", reward_kwargs={}),
    **_under("reward_model", reward_manager=None),
    **_under(OVERLONG, enable=False, len=0, penalty_factor=0.0),
    **_under("trainer", nnodes=1, n_gpus_per_node=8, total_epochs=30, total_training_steps=None),
    **_under("trainer", project_name="verl_examples", experiment_name="gsm8k", logger=["console"]),
    **_under("trainer", save_freq=-1, test_freq=-1, max_actor_ckpt_to_keep=None, critic_warmup=0),
    "trainer.resume_mode": "auto",
    "trainer.default_local_dir": "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
}
"""The translated keys, with verl 0.9's defaults, except that verl's `logger` also lists W&B."""

_ALIASES = {
    "reward.custom_reward_function": "custom_reward_function",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward.reward_kwargs.overlong_buffer_cfg": OVERLONG,
    "reward.reward_kwargs.max_resp_len": "reward_model.reward_kwargs.max_resp_len",
    "reward.reward_model.enable": "reward_model.enable",
    "reward_model.reward_kwargs.overlong_buffer_cfg": OVERLONG,
    "data.trust_remote_code": f"{MODEL}.trust_remote_code",
    **{f"{role}.grad_clip": f"{role}.optim.clip_grad" for role in _ROLES},
    **{f"{role}.optim.warmup_style": f"{role}.optim.lr_scheduler_type" for role in _ROLES},
    **{f"{role}.optim.lr_decay_style": f"{role}.optim.lr_scheduler_type" for role in _ROLES},
    f"{ACTOR}.megatron.optimizer_offload": f"{ACTOR}.fsdp_config.optimizer_offload",
}
"""Other verl versions' names, mapped to the names here. Keys nested under one are renamed too."""

_FIXED: dict[str, Any] = {
    "reward_model.enable": False,
    "reward_model.reward_kwargs.max_resp_len": "${data.max_response_length}",
    "algorithm.use_pf_ppo": False,
    "trainer.val_only": False,
    "trainer.resume_from_path": None,
    "trainer.default_hdfs_dir": None,
    "critic.ppo_mini_batch_size": f"${{{ACTOR}.ppo_mini_batch_size}}",
    **_under("data", train_max_samples=-1, val_max_samples=-1),
    **_under(ACTOR, shuffle=False),
    **_under(ROLLOUT, do_sample=True, ignore_eos=False),
    **_under(ROLLOUT, prompt_length="${data.max_prompt_length}"),
    **_under(ROLLOUT, response_length="${data.max_response_length}"),
    **_under(f"{ROLLOUT}.multi_turn", enable=False),
}
"""Keys that are accepted only with the one value that is listed for each."""

_RESTRICTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "*.qat.enable": ((False,), "Burnish has no quantization-aware training"),
    "*.dist_checkpointing_path": (("",), f"Burnish loads weights only from `{MODEL}.path`"),
    **dict.fromkeys(
        [f"{ACTOR}.fsdp_config.model_dtype", "critic.*.model_dtype"],
        (("fp32", "float32"), "Burnish keeps the trained weights in float32"),
    ),
    **dict.fromkeys(
        ["*.fsdp_config.dtype", "critic.fsdp.dtype", "*.megatron.dtype", f"{ROLLOUT}.dtype"],
        (("bfloat16", "bf16"), "Burnish samples and trains in one precision, its `model.dtype`"),
    ),
}
"""Patterns of keys that may be null or have one of these values, and the reason for that."""

_FSDP_TUNING = """
    param_offload optimizer_offload offload_policy reshard_after_forward fsdp_size forward_prefetch
    use_orig_params forward_only wrap_policy.* seed full_determinism
""".split()

_NOT_NEEDED = f"""
    *.strategy model_engine *micro_batch_size* *use_dynamic_bsz *max_token_len_per_gpu
    *.use_remove_padding *.enable_gradient_checkpointing *.enable_activation_offload *.use_shm
    *.use_torch_compile *.use_fused_kernels *.fused_kernel_options.* *.use_liger
    *.entropy_from_logits_* *.entropy_checkpointing *.calculate_entropy *.pad_to_length*
    {" ".join(f"*.fsdp_config.{name} critic.fsdp.{name}" for name in _FSDP_TUNING)}
    actor_rollout_ref.ref.fsdp_config.model_dtype *.qat.* *profiler.* *.nccl_timeout
    *.checkpoint.save_contents *.checkpoint.async_save *.checkpoint.strict *.use_prefix_grouper
    *.ulysses_sequence_parallel_size actor_rollout_ref.hybrid_engine
    actor_rollout_ref.ref.megatron.*_parallel_size critic.megatron.*_parallel_size
    *.megatron.sequence_parallel *.megatron.optimizer_offload *.megatron.param_offload
    *.megatron.grad_offload *.megatron.use_mbridge *.megatron.vanilla_mbridge *.megatron.seed
    *.megatron.use_distributed_optimizer *.megatron.expert_tensor_parallel_size
    *.megatron.use_dist_checkpointing
    *.override_transformer_config.recompute_* *.override_transformer_config.*_fusion
    *.override_transformer_config.num_layers_in_*_stage *.override_transformer_config.account_for_*
    *.override_transformer_config.moe_grouped_gemm *.override_transformer_config.persist_layer_norm
    *.override_transformer_config.moe_token_dispatcher_type *.deallocate_pipeline_outputs
    *.override_transformer_config.moe_enable_deepep *.override_transformer_config.moe_router_dtype
    *.override_transformer_config.moe_shared_expert_overlap *.override_ddp_config.overlap_*
    *.override_optimizer_config.*offload* *.override_optimizer_config.overlap_*
    *.use_precision_aware_optimizer *.use_checkpoint_opt_param_scheduler
    *.override_transformer_config.attention_backend *.override_config.attn_implementation
    {ROLLOUT}.mode {ROLLOUT}.enforce_eager {ROLLOUT}.free_cache_engine
    {ROLLOUT}.max_num_* {ROLLOUT}.max_model_len {ROLLOUT}.enable_chunked_prefill
    {ROLLOUT}.enable_prefix_caching {ROLLOUT}.load_format {ROLLOUT}.layered_summon
    {ROLLOUT}.disable_log_stats {ROLLOUT}.calculate_log_probs {ROLLOUT}.cudagraph_capture_sizes
    {ROLLOUT}.multi_stage_wake_up {ROLLOUT}.agent.num_workers {ROLLOUT}.checkpoint_engine.*
    {ROLLOUT}.update_weights_bucket_megabytes {ROLLOUT}.trace.* {ROLLOUT}.data_parallel_size
    {ROLLOUT}.expert_parallel_size {ROLLOUT}.pipeline_model_parallel_size
    data.val_batch_size data.dataloader_num_workers data.filter_overlong_prompts_workers
    data.return_* data.validation_shuffle reward.num_workers reward_model.num_workers
    reward_model.launch_reward_fn_async reward_model.overlong_buffer.log
    trainer.val_before_train trainer.balance_batch trainer.log_val_generations trainer.device
    trainer.rollout_data_dir trainer.validation_data_dir trainer.max_critic_ckpt_to_keep
    trainer.del_local_ckpt_after_load trainer.use_legacy_worker_impl trainer.use_v1
    trainer.ray_wait_register_center_timeout trainer.esi_redundant_time ray_kwargs.* ray_init.*
    transfer_queue.* hydra.*
""".split()
"""Patterns of keys that are ignored, because they only tune verl's internals."""


T = TypeVar("T")
_REFERENCE = re.compile(r"\$\{([^{}]*)\}")
_ACCEPTED_TYPES: dict[type, tuple[str, tuple[type, ...]]] = {
    bool: ("True or False", (bool,)),
    int: ("a whole number", (int,)),
    float: ("a number", (int, float)),
    dict: ("a mapping", (dict,)),
}
_VERL_CONFIG_NAME = re.compile(r"(\./)?config|d?[ap]po(_megatron)?_trainer(\.yaml)?")
_QUOTED_OR_KEY = re.compile(r"""'(\\'|[^'])*'|"(\\"|[^"])*"|(?<=[{,])\s*\w+:(?!/)""")
_MAX_REFERENCE_DEPTH = 8


class VerlOptions:
    """The options on a verl command line, with verl's defaults for the rest.

    `options[key]` returns the value of a key in `_DEFAULTS`. `given` holds those that the command
    line sets, and `not_needed` names the ignored options that only tune verl's internals. The
    constructor raises `UserError` for an unknown or unsupported option.
    """

    def __init__(self, arguments: Iterable[str]) -> None:
        self.given: dict[str, Any] = {}
        self.not_needed: list[str] = []
        self._unknown: list[str] = []
        self._all: dict[str, Any] = {}
        self._names: dict[str, dict[str, Any]] = {}
        """For each translated key, the values that it was given under each of its names."""
        overrides, config_names = _split_config_flags(arguments)
        for argument in overrides:
            self._add_override(*_parse_override(argument))
        engines = [*config_names, *map(self.written, ("model_engine", f"{ACTOR}.strategy"))]
        named = [str(engine) for engine in engines]
        implied = any(name.startswith(f"{ACTOR}.megatron.") for name in self._all)
        self.megatron = any("megatron" in name for name in named) or (
            implied and not any(name.startswith("fsdp") for name in named)
        )
        """Whether verl would train with Megatron, and not FSDP."""
        if self._unknown:
            lines = "".join(map(_format_unknown_option, self._unknown))
            raise UserError(
                "Burnish does not know these options, and they may change the result. "
                f"docs/getting-started/migrating.md lists those that it does.{lines}"
            )
        self._check_values()

    def __getitem__(self, key: str) -> Any:
        default = _DEFAULTS[key]
        value = self._interpolate(self.given.get(key, default))
        description, types = _ACCEPTED_TYPES.get(type(default), ("", ()))
        if types and type(value) not in types:
            raise UserError(f"`{key}` should be {description}, and is {value!r}.")
        return str(value) if isinstance(default, str) else value

    def written(self, key: str) -> Any:
        """Return the value that the command line sets for any verl key, or else None."""
        return self._interpolate(self._all.get(key))

    def is_null(self, key: str) -> bool:
        """Whether the command line sets this key to null."""
        return key in self._all and self._all[key] is None

    def changed_names(self) -> list[str]:
        """List the translated options that differ from verl's defaults, as the user typed them."""
        changed = (key for key in self._names if self[key] != _DEFAULTS[key])
        return [name for key in changed for name in self._names[key]]

    def count(self, key: str, default_value: int = 0) -> int:
        """Return a key's value, which must be a positive integer. Null gives `default_value`."""
        value = default_value if self[key] is None else self[key]
        if type(value) is not int or value < 1:
            raise UserError(f"`{key}` should be a whole number above 0, and is {value!r}.")
        return value

    def one_of(self, key: str, *allowed: str | None) -> Any:
        """Return a key's value, and refuse one that is not `allowed`."""
        if self[key] not in allowed:
            known = ", ".join(filter(None, allowed))
            raise UserError(f"`{key}` is {self[key]!r}, and Burnish has only: {known}.")
        return self[key]

    def choice(self, key: str, table: Mapping[str, T]) -> T:
        """Look a key's value up in `table`, and refuse a value that is not there."""
        return table[self.one_of(key, *table)]

    def _add_override(self, name: str, value: Any) -> None:
        """Resolve an option's alias, and classify the option as translated, ignored or unknown."""
        old = next((old for old in _ALIASES if f"{name}.".startswith(f"{old}.")), None)
        key = _ALIASES[old] + name.removeprefix(old) if old else name
        owner, _, entry = key.rpartition(".")
        self._all[key] = value
        if key in _DEFAULTS:
            # Null leaves a number or a name as it was, as in `lr_warmup_steps=null`.
            values = self._names.setdefault(key, {})
            values.pop(name, None)
            values |= {} if value is None else {name: value}
            self.given[key] = next(iter(values.values()), _DEFAULTS[key])
        elif isinstance(_DEFAULTS.get(owner), dict):
            self.given[owner] = {**self[owner], entry: value}
        elif isinstance(value, dict):
            for inner, inner_value in value.items():
                self._add_override(f"{name}.{inner}", inner_value)
        elif any(fnmatchcase(key, pattern) for pattern in (*_NOT_NEEDED, *_RESTRICTED)):
            self.not_needed += [name] * (name not in self.not_needed)
        elif key not in _FIXED:
            self._unknown.append(name)

    def _check_values(self) -> None:
        """Refuse a value that `_FIXED` or `_RESTRICTED` rules out, and aliases that disagree."""
        for key in self._all.keys() & _FIXED.keys():
            if (value := self.written(key)) != (only := self._interpolate(_FIXED[key])):
                raise UserError(f"`{key}` can only be {only}: Burnish does not support {value}.")
        for pattern, (allowed, reason) in _RESTRICTED.items():
            for key in (key for key in self._all if fnmatchcase(key, pattern)):
                if (value := self.written(key)) not in (None, *allowed):
                    raise UserError(f"`{key}={value}` is not supported: {reason}. Remove it.")
        # verl's releases disagree on which of a setting's names wins.
        for values in self._names.values():
            filled = list(map(self._interpolate, values.values()))
            if any(value != filled[0] for value in filled):
                names = " and ".join(f"`{name}`" for name in values)
                raise UserError(f"{names} are one setting, but have different values. Give one.")

    def _interpolate(self, value: Any, depth: int = 0, budget: ConfigBudget | None = None) -> Any:
        """Replace each `${other.key}` in a value, as Hydra does."""
        if not isinstance(value, str):
            return value
        budget = budget or ConfigBudget()

        def resolve(match: re.Match[str]) -> Any:
            known = ChainMap(self.given, self._all, _DEFAULTS)
            if match[1] not in known or depth > _MAX_REFERENCE_DEPTH:
                raise UserError(f"Cannot fill in {match[0]}. Write its value instead.")
            budget.charge(match[0], values=1, characters=len(str(known[match[1]])))
            return self._interpolate(known[match[1]], depth + 1, budget)

        whole = _REFERENCE.fullmatch(value)
        return resolve(whole) if whole else _REFERENCE.sub(lambda match: str(resolve(match)), value)


def _format_unknown_option(unknown: str) -> str:
    """Format an unknown option as a line of the error, suggesting a similar key if there is one."""
    section, _, name = unknown.rpartition(".")
    names = [key.rpartition(".")[2] for key in _DEFAULTS if key.rpartition(".")[0] == section]
    hints = (f": did you mean `{near}`?" for near in get_close_matches(name, names, 1, 0.85))
    return f"\n  {unknown}{next(hints, '')}"


def _split_config_flags(arguments: Iterable[str]) -> tuple[list[str], list[str]]:
    """Split arguments into `key=value` overrides and values of `--config-name`/`--config-path`."""
    overrides, configs = [], []
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag not in ("--config-name", "--config-path"):
            overrides.append(word)
        elif _VERL_CONFIG_NAME.fullmatch(value := value if equals else next(words, "")):
            configs.append(value)
        else:
            raise UserError(
                f"`{flag} {value}` is a config of yours, which Burnish cannot read. "
                "Pass its settings as key=value options."
            )
    return overrides, configs


def _parse_override(argument: str) -> tuple[str, Any]:
    """Parse one `key=value` argument in Hydra's syntax."""
    name, equals, text = argument.lstrip("+").partition("=")
    if not equals or not re.fullmatch(r"[\w.@/]+", name):
        raise UserError(
            f"`{argument}` is not an option of the form key=value. Give what follows "
            "`python -m verl.trainer.main_ppo`, and write out whatever a config file of yours sets."
        )
    if text == "None":
        return name, None
    if text.startswith(("[", "{", "'", '"')) or re.fullmatch(r"[\w.+-]+", text):
        return name, parse_yaml(_QUOTED_OR_KEY.sub(_as_yaml, text), f"`{argument}`")
    return name, text


def _as_yaml(match: re.Match[str]) -> str:
    """Rewrite a Hydra quoted string or mapping key as YAML.

    In Hydra a backslash escapes only a quote, and a mapping's colon needs no space after it.
    """
    quote = match[0][0]
    if quote not in "'\"":
        return f"{match[0]} "
    return json.dumps(match[0][1:-1].replace(f"\\{quote}", quote), ensure_ascii=False)
