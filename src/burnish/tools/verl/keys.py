"""Tables of verl's config keys, by how each is handled. A key in none of them is refused."""

from typing import Any

ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("actor", "model", "rollout"))
OVERLONG = "reward_model.overlong_buffer"
CORRECTION = "algorithm.rollout_correction"
MEGATRON_LORA = f"{MODEL}.lora"
TRANSFORMER = f"{ACTOR}.megatron.override_transformer_config"
TEACHER = "distillation.teacher_models.teacher_model"
DISTILLATION_LOSS = "distillation.distillation_loss"
MEGATRON_LORA_TARGETS = {
    "linear_q": "q_proj",
    "linear_k": "k_proj",
    "linear_v": "v_proj",
    "linear_proj": "o_proj",
    "linear_fc1_gate": "gate_proj",
    "linear_fc1_up": "up_proj",
    "linear_fc2": "down_proj",
}
"""The layers of Megatron's canonical LoRA, each with its name in `transformers`."""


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

DEFAULTS: dict[str, Any] = {
    **_under("data", train_files=None, val_files=None, prompt_key="prompt", shuffle=True),
    **_under("data", max_prompt_length=512, max_response_length=512, truncation="error"),
    **_under("data", train_batch_size=1024, gen_batch_size=None, filter_overlong_prompts=False),
    **_under("data", reward_fn_key="data_source", apply_chat_template_kwargs={}, seed=None),
    **_under("data", image_key="images", mm_processor_kwargs={}),
    **_under(MODEL, path=None, trust_remote_code=False, exclude_modules=None, **_LORA),
    **_under(MEGATRON_LORA, rank=0, alpha=32, type="lora", lora_A_init_method="xavier"),
    f"{MEGATRON_LORA}.target_modules": ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"],
    **_under(ACTOR, ppo_mini_batch_size=256, ppo_epochs=1, entropy_coeff=0.0),
    **_under(ACTOR, clip_ratio=0.2, clip_ratio_low=0.2, clip_ratio_high=0.2, clip_ratio_c=3.0),
    **_under(ACTOR, use_kl_loss=False, kl_loss_coef=0.001, kl_loss_type="low_var_kl"),
    **_under(ACTOR, loss_agg_mode="token-mean", loss_scale_factor=None),
    **_under(ACTOR, tau_pos=1.0, tau_neg=1.05, freeze_vision_tower=False),
    **_under(ACTOR, ulysses_sequence_parallel_size=1),
    **_under(f"{ACTOR}.policy_loss", loss_mode="vanilla"),
    **_under(f"{ACTOR}.optim", lr=1e-6, **_OPTIMIZER),
    **_under(f"{ACTOR}.fsdp_config", ulysses_sequence_parallel_size=1),
    **_under(f"{ACTOR}.fsdp_config", fsdp_size=-1, optimizer_offload=False, offload_policy=False),
    **_under(f"{ACTOR}.megatron", tensor_model_parallel_size=1, pipeline_model_parallel_size=1),
    **_under(f"{ACTOR}.megatron", virtual_pipeline_model_parallel_size=None),
    **_under(f"{ACTOR}.megatron", sequence_parallel=True),
    **_under(f"{ACTOR}.megatron", context_parallel_size=1, expert_model_parallel_size=1),
    **_under(f"{ACTOR}.megatron.router_replay", mode="disabled"),
    **_under(TRANSFORMER, moe_aux_loss_coeff=0.0, moe_z_loss_coeff=0.0),
    **_under(ROLLOUT, enable_rollout_routing_replay=False),
    **_under(f"{ROLLOUT}.engine_kwargs", vllm={}, sglang={}),
    **_under(ROLLOUT, name=None, n=1, temperature=1.0, top_p=1.0, top_k=-1),
    **_under(ROLLOUT, tensor_model_parallel_size=2, gpu_memory_utilization=0.5),
    **_under(f"{ROLLOUT}.val_kwargs", temperature=0.0, top_p=1.0, top_k=-1, n=1, do_sample=False),
    **_under("algorithm", adv_estimator="gae", gamma=1.0, lam=1.0, norm_adv_by_std_in_grpo=True),
    **_under("algorithm", use_kl_in_reward=False, kl_penalty="kl"),
    **_under("algorithm.kl_ctrl", type="fixed", kl_coef=0.001, horizon=10_000, target_kl=0.1),
    **_under("algorithm.filter_groups", enable=False, metric=None, max_num_gen_batches=0),
    **_under("algorithm", gdpo_reward_keys=[], gdpo_reward_weights=[]),
    **_under(CORRECTION, rollout_is=None, rollout_is_threshold="2.0"),
    **_under(CORRECTION, rollout_is_batch_normalize=False, bypass_mode=False, loss_type="ppo_clip"),
    **_under(CORRECTION, rollout_rs=None, rollout_rs_threshold=None),
    "distillation.enabled": False,
    **_under(TEACHER, model_path=None),
    **_under(DISTILLATION_LOSS, loss_mode="k3", use_task_rewards=True, use_policy_gradient=False),
    **_under(DISTILLATION_LOSS, loss_max_clamp=None, policy_loss_mode="vanilla"),
    **_under("critic", cliprange_value=0.5, enable=None),
    "critic.loss_agg_mode": f"${{{ACTOR}.loss_agg_mode}}",
    **_under("critic.optim", lr=1e-5, **_OPTIMIZER),
    **_under("critic.model", path=None, **_LORA),
    **_under("custom_reward_function", path=None, name="compute_score", reward_kwargs={}),
    **_under("reward_model", reward_manager=None, enable=False, model_path=None),
    **_under(OVERLONG, enable=False, len=0, penalty_factor=0.0),
    **_under("trainer", nnodes=1, n_gpus_per_node=8, total_epochs=30, total_training_steps=None),
    **_under("trainer", project_name="verl_examples", experiment_name="gsm8k", logger=None),
    **_under("trainer", save_freq=-1, test_freq=-1, max_actor_ckpt_to_keep=None, critic_warmup=0),
    "trainer.resume_mode": "auto",
    "trainer.default_local_dir": "checkpoints/${trainer.project_name}/${trainer.experiment_name}",
}
"""The keys that are translated, each with its default in verl 0.9. The exception is
`trainer.logger`, whose default in verl includes W&B."""

ALIASES = {
    "reward.custom_reward_function": "custom_reward_function",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward.reward_kwargs.overlong_buffer_cfg": OVERLONG,
    "reward.reward_kwargs.max_resp_len": "reward_model.reward_kwargs.max_resp_len",
    "reward.reward_model": "reward_model",
    "reward_model.model.path": "reward_model.model_path",
    f"{ACTOR}.router_replay": f"{ACTOR}.megatron.router_replay",
    "reward_model.reward_kwargs.overlong_buffer_cfg": OVERLONG,
    "data.trust_remote_code": f"{MODEL}.trust_remote_code",
    **{f"{role}.grad_clip": f"{role}.optim.clip_grad" for role in _ROLES},
    **{f"{role}.optim.warmup_style": f"{role}.optim.lr_scheduler_type" for role in _ROLES},
    **{f"{role}.optim.lr_decay_style": f"{role}.optim.lr_scheduler_type" for role in _ROLES},
    f"{ACTOR}.megatron.optimizer_offload": f"{ACTOR}.fsdp_config.optimizer_offload",
}
"""Other verl versions' names, mapped to the names here. Keys nested under one are renamed too."""

FIXED: dict[str, Any] = {
    # verl reads these two from the actor itself, although its SAPO script sets them here.
    **_under(f"{ACTOR}.policy_loss", **{x: f"${{{ACTOR}.{x}}}" for x in ("tau_pos", "tau_neg")}),
    "reward_model.reward_kwargs.max_resp_len": "${data.max_response_length}",
    "algorithm.use_pf_ppo": False,
    "trainer.val_only": False,
    "trainer.default_hdfs_dir": None,
    "critic.ppo_mini_batch_size": f"${{{ACTOR}.ppo_mini_batch_size}}",
    **_under("data", train_max_samples=-1, val_max_samples=-1),
    **_under("data", tokenizer=None, video_key="videos", audio_key="audios"),
    **_under("data.custom_cls", path=None, name=None),
    **_under("reward.reward_manager", source="register"),
    **_under("trainer.v1", trainer_mode="sync"),
    **_under(ACTOR, shuffle=False),
    **_under(ROLLOUT, logprobs_mode="processed_logprobs", over_sample_rate=0),
    **_under(f"{ROLLOUT}.agent", default_agent_loop="single_turn_agent"),
    **_under(ROLLOUT, do_sample=True, ignore_eos=False),
    **_under(ROLLOUT, prompt_length="${data.max_prompt_length}"),
    **_under(ROLLOUT, response_length="${data.max_response_length}"),
    **_under(f"{ROLLOUT}.multi_turn", enable=False),
}
"""Keys that are accepted only with the one value that is listed for each."""

_PLAIN_LORA: dict[str, Any] = {
    "dropout": 0,
    "lora_B_init_method": "zero",
    "exclude_modules": [],
    "dtype": None,
    "adapter_path": None,
}
_PLAIN_SCHEDULE = {
    "num_cycles": 0.5,
    "zero_indexed_step": True,
    "lr_warmup_init": 0,
    "lr_decay_steps": None,
    "weight_decay_incr_style": "constant",
}
_MODEL_OVERRIDES = (
    "hf_config_path tokenizer_path custom_chat_template external_lib lora_adapter_path"
)

RESTRICTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "*.qat.enable": ((False,), "Burnish has no quantization-aware training"),
    "*.mtp.enable*": ((False,), "Burnish has no multi-token prediction"),
    "*.quantization": ((), "Burnish does not quantize a sampler, a teacher or a reward model"),
    "*.router_replay.re*_file": ((), "Burnish replays only the routing of the current rollouts"),
    "critic.*.moe_*_loss_coeff": ((0,), "Burnish's critic has no losses for its MoE routers"),
    "*.moe_router_load_balancing_type": (
        ("none",),
        "Burnish's load-balancing loss, `moe.aux_coef`, is not Megatron's",
    ),
    "*.optim.optimizer": (("AdamW", "adam"), "only AdamW is translated"),
    "*.optim.optimizer_impl": (("torch.optim",), "only AdamW is translated"),
    "*.optim.*_dtype": (("fp32",), "Burnish keeps the optimizer's state in float32"),
    "*sandbox_fusion.url": ((), "Burnish runs code in its own sandbox"),
    "skip.*.enable": ((False,), "Burnish samples in every step"),
    "critic.model.lora.rank": ((0,), "LoRA for a Megatron critic is not translated"),
    "critic.model.lora.type": (("lora",), "LoRA for a Megatron critic is not translated"),
    **{
        f"*model.lora.{name}": ((value,), "Burnish has only plain LoRA, with PEFT's defaults")
        for name, value in _PLAIN_LORA.items()
    },
    **{
        f"*.optim.{name}": ((value,), "Burnish's schedules do not have this setting")
        for name, value in _PLAIN_SCHEDULE.items()
    },
    **{
        f"*model.{name}": ((), "Burnish takes the model, tokenizer and template from its `path`")
        for name in _MODEL_OVERRIDES.split()
    },
    "*.dist_checkpointing_path": (("",), f"Burnish loads weights only from `{MODEL}.path`"),
    **dict.fromkeys(
        [f"{ACTOR}.fsdp_config.model_dtype", "critic.*.model_dtype"],
        (("fp32", "float32"), "Burnish keeps the trained weights in float32"),
    ),
    **dict.fromkeys(
        [f"*.{x}.dtype" for x in ("fsdp_config", "fsdp", "megatron", "rollout", "inference")],
        (("bfloat16", "bf16"), "Burnish samples and trains in one precision, its `model.dtype`"),
    ),
}
"""Maps a key pattern to the values that it accepts besides null, and the reason that an error gives
for refusing any other."""

_FSDP_TUNING = """
    param_offload optimizer_offload offload_policy reshard_after_forward fsdp_size forward_prefetch
    use_orig_params forward_only wrap_policy.* seed full_determinism
""".split()

_SERVERS = (ROLLOUT, "reward_model.rollout", f"{TEACHER}.inference")
_SERVER_TUNING = """
    name gpu_memory_utilization enforce_eager free_cache_engine max_num_* max_model_len load_format
    enable_chunked_prefill enable_prefix_caching layered_summon disable_log_stats *_parallel_size
    cudagraph_capture_sizes multi_stage_wake_up skip_tokenizer_init scheduling_policy seed
    full_determinism limit_images disaggregation.* prometheus.*
""".split()

NOT_NEEDED = f"""
    *.strategy *model_engine *micro_batch_size* *use_dynamic_bsz *max_token_len_per_gpu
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
    actor_rollout_ref.ref.*.moe_*_loss_coeff
    *.override_transformer_config.attention_backend *.override_config.attn_implementation
    {" ".join(f"{server}.{name}" for server in _SERVERS for name in _SERVER_TUNING)}
    {ROLLOUT}.mode {ROLLOUT}.calculate_log_probs {ROLLOUT}.agent.num_workers {ROLLOUT}.trace.*
    {ROLLOUT}.checkpoint_engine.* {ROLLOUT}.update_weights_bucket_megabytes
    {ROLLOUT}.moe_load_balance_metrics_interval actor_rollout_ref.ref.*router_replay.mode
    *.tiled_mlp.* *.lora.merge *.lora.a2a_experimental *.lora.dropout_position *.data_loader_seed
    *.megatron.use_megatron_fsdp *.megatron.dynamic_context_parallel *.megatron.*_reshardable*
    *.megatron.forward_only *.megatron.max_seqlen_per_dp_cp_rank *.megatron.pad_bshd_to_*
    reward_model.enable_resource_pool reward_model.n_gpus_per_node reward_model.nnodes
    reward_model.rollout.prompt_length reward_model.rollout.response_length
    distillation.n_gpus_per_node distillation.nnodes {TEACHER}.num_replicas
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

NOT_NEEDED += f"""
    trainer.resume_from_path {ACTOR}.policy_loss.*_cov_* {ACTOR}.policy_loss.ppo_kl_coef
    {ACTOR}.policy_loss.dro_beta algorithm.pf_ppo.* {ROLLOUT}.multi_turn.max_* *.optim.muon_*
    *.optim.lr_wsd_* *.mtp.* *.lora.freeze_* {DISTILLATION_LOSS}.topk
    {DISTILLATION_LOSS}.log_prob_min_clamp {DISTILLATION_LOSS}.distillation_loss_coef
    {DISTILLATION_LOSS}.clip_ratio* trainer.v1.*_async.* skip.*
""".split()  # verl reads these keys only in modes that Burnish refuses.

ENGINE_TUNING_FLAGS = {
    "vllm": """
        async_scheduling attention_backend block_size compilation_config cpu_offload_gb
        disable_cascade_attn disable_custom_all_reduce enable_chunked_prefill enable_expert_parallel
        enable_prefix_caching enforce_eager max_num_batched_tokens max_num_seqs
        mm_processor_cache_gb swap_space
    """.split(),
    "sglang": """
        attention_backend chunked_prefill_size cuda_graph_max_bs disable_cuda_graph
        disable_custom_all_reduce disable_radix_cache enable_torch_compile log_level
        max_running_requests mm_attention_backend page_size
    """.split(),
}
"""The supported engines, each with the `engine_kwargs` that change only its speed or memory."""
