model:
  name: ../format-1/model
  revision: null
  dtype: auto
  tier: auto
  kernels: auto
  compile: true
  trust_remote_code: false
  lora:
    rank: null
    alpha: null
    targets: []
data:
  train: ../format-1/tasks.jsonl
  val: null
  val_fraction: 0.05
  prompt_key: null
  answer_key: null
  prompt_template: null
  encoding: null
  system_prompt: null
  template_kwargs: {}
  max_prompt_tokens: null
  max_tokens: null
  overlong: drop
  cut_from: middle
  shuffle: true
reward: ../format-1/reward.py:length
grading:
  max_error_rate: 0.5
  workers: 0
  timeout: 30.0
  timeout_reward: auto
  concurrency: 64
env:
  name: null
  options: {}
  tools: []
  max_turns: 8
  max_tokens: 4096
  max_observation_tokens: 1024
  timeout: 60.0
  concurrency: 256
algorithm:
  name: grpo
  estimator: group
  loss: clipped
  aggregation: token_mean
  options: {}
  leave_one_out: false
  scale: true
  gamma: 1.0
  lam: 1.0
  whiten: false
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: null
  kl_coef: 0.0
  kl_in: loss
  kl_estimator: auto
  kl_clamp: null
  kl_target: null
  kl_horizon: 10000
  entropy_coef: 0.0
  mask_truncated: false
  overlong_buffer: null
  overlong_penalty: 1.0
  dynamic_sampling: false
  dynamic_metric: reward
  max_rounds: 10
  correction: none
  correction_mode: truncate
  correction_cap: 2.0
  teacher: null
  beta: 0.1
critic:
  lr: 1.0e-05
  warmup_steps: 0
  value_clip: 0.2
rollout:
  prompts_per_step: 2
  samples_per_prompt: 4
  max_new_tokens: 12
  temperature: 1.0
  top_p: 1.0
  top_k: null
  stop: []
  cache_tokens: null
  reuse_tokens: null
  engine: builtin
  max_lag: 0
train:
  steps: 2
  passes: null
  max_passes: null
  lr: 0.01
  warmup_steps: 0
  warmup_from_zero: false
  schedule: constant
  min_lr_ratio: 0.0
  optimizer: adamw
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  weight_decay_on: matrices
  max_grad_norm: 1.0
  minibatches: 1
  epochs: 1
  micro_batch_tokens: auto
  activation_checkpointing: auto
  eval_every: 10
  save_every: 10
  keep_last: 2
  keep_best: 1
  backend: torch
  backend_options: {}
eval:
  temperature: 0.0
  top_p: null
  top_k: null
  samples_per_prompt: 1
moe:
  aux_coef: 0.0
  replay: false
parallel:
  data: 1
  shards: null
  offload: none
  bucket_mb: 256
  tensor: 1
  sequence: false
  pipeline: 1
  virtual_stages: 1
  context: 1
  expert: 1
  sampler_tensor: 1
placement:
  ray: null
  samplers: null
  cpus: null
  wait: 60.0
  timeout: 600.0
  max_restarts: 3
engine:
  urls: []
  command: []
  options: {}
  gpus: 1
  transfer: auto
  concurrency: 256
  retries: 3
  api_key_env: null
codec:
  name: none
  p: 0.95
  layers: []
  p_by_boundary: []
  exact_k: true
  antithetic: false
  rescale: constant
  rank: 32
  q_cadence: 1
  k: 44
  unbiased: false
  bits: 8
  block: 64
  dense_every: null
  probe: 0.01
monitor:
  loggers: []
  project: burnish
  name: null
  port: null
  host: 127.0.0.1
run:
  dir: run
  seed: 0
  device: cpu
  mirror: null
