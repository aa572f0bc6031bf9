"""Tables that say how each of verl's keys is handled. A key that is in none of them is refused."""

from typing import Any

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))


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
_LORA = {"lora_rank": 0, "lora_alpha": 16, "target_modules": None}

DEFAULTS: dict[str, Any] = {
    **_under(
        "data", train_files=None, val_files=None, prompt_key="prompt", shuffle=True, seed=None
    ),
    **_under("data", max_prompt_length=512, max_response_length=512, truncation="error"),
    **_under("data", train_batch_size=1024, gen_batch_size=None, filter_overlong_prompts=False),
    **_under("data", reward_fn_key="data_source", apply_chat_template_kwargs={}),
    **_under(MODEL, path=None, trust_remote_code=False, **_LORA),
    **_under(
        ACTOR, ppo_mini_batch_size=256, ppo_epochs=1, entropy_coeff=0.0, loss_scale_factor=None
    ),
    **_under(ACTOR, clip_ratio=0.2, clip_ratio_low=0.2, clip_ratio_high=0.2, clip_ratio_c=3.0),
    **_under(ACTOR, use_kl_loss=False, kl_loss_coef=0.001, kl_loss_type="low_var_kl"),
    **_under(ACTOR, loss_agg_mode="token-mean", ulysses_sequence_parallel_size=1),
    **_under(f"{ACTOR}.policy_loss", loss_mode="vanilla"),
    **_under(f"{ACTOR}.optim", lr=1e-6, **_OPTIMIZER),
    **_under(f"{ACTOR}.fsdp_config", ulysses_sequence_parallel_size=1),
    **_under(f"{ACTOR}.fsdp_config", fsdp_size=-1, optimizer_offload=False, offload_policy=False),
    **_under(f"{ACTOR}.megatron", tensor_model_parallel_size=1, pipeline_model_parallel_size=1),
    **_under(
        f"{ACTOR}.megatron", virtual_pipeline_model_parallel_size=None, sequence_parallel=True
    ),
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
    **_under("reward_model.overlong_buffer", enable=False, len=0, penalty_factor=0.0),
    **_under("trainer", nnodes=1, n_gpus_per_node=8, total_epochs=30, total_training_steps=None),
    **_under("trainer", project_name="verl_examples", experiment_name="gsm8k", logger=["console"]),
    **_under("trainer", save_freq=-1, test_freq=-1, max_actor_ckpt_to_keep=None, critic_warmup=0),
    **_under("trainer", resume_mode="auto"),
    "trainer.default_local_dir": "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
}
"""The translated keys, with verl 0.9's defaults, except that verl's `logger` also lists W&B."""

ALIASES = {
    "reward.custom_reward_function": "custom_reward_function",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward.reward_kwargs.overlong_buffer_cfg": "reward_model.overlong_buffer",
    "reward.reward_kwargs.max_resp_len": "reward_model.reward_kwargs.max_resp_len",
    "reward.reward_model.enable": "reward_model.enable",
    "reward_model.reward_kwargs.overlong_buffer_cfg": "reward_model.overlong_buffer",
    "data.trust_remote_code": f"{MODEL}.trust_remote_code",
    **{f"{role}.grad_clip": f"{role}.optim.clip_grad" for role in (ACTOR, "critic")},
    **{
        f"{role}.optim.{name}": f"{role}.optim.lr_scheduler_type"
        for role in (ACTOR, "critic")
        for name in ("warmup_style", "lr_decay_style")
    },
    f"{ACTOR}.megatron.optimizer_offload": f"{ACTOR}.fsdp_config.optimizer_offload",
}
"""Other verl versions' names, mapped to the names here. Keys nested under one are renamed too."""

FIXED: dict[str, Any] = {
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
"""Keys that are accepted only with this value."""

_BFLOAT16 = ("bfloat16", "bf16")
RESTRICTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "*.qat.enable": ((False,), "Burnish has no quantization-aware training"),
    "*.dist_checkpointing_path": (("",), f"Burnish loads weights only from `{MODEL}.path`"),
    **dict.fromkeys(
        [f"{ACTOR}.fsdp_config.model_dtype", "critic.*.model_dtype"],
        (("fp32", "float32"), "Burnish keeps the trained weights in float32"),
    ),
    **dict.fromkeys(
        ["*.fsdp_config.dtype", "critic.fsdp.dtype", "*.megatron.dtype", f"{ROLLOUT}.dtype"],
        (_BFLOAT16, "Burnish samples and trains in one precision, its `model.dtype`"),
    ),
}
"""Patterns of keys that may be null or have one of these values, and the reason for that."""

_FSDP_TUNING = """
    param_offload optimizer_offload offload_policy reshard_after_forward fsdp_size forward_prefetch
    use_orig_params forward_only wrap_policy.* seed full_determinism
""".split()

NOT_NEEDED = f"""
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
