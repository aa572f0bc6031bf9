model:
  name: model
  revision: null
  dtype: auto
  tier: auto
  trust_remote_code: false
  lora:
    rank: null
data:
  train: tasks.jsonl
  val: null
  val_fraction: 0.05
  prompt_key: null
  answer_key: null
  system_prompt: null
  template_kwargs: {}
  max_prompt_tokens: null
  overlong: drop
  shuffle: true
reward: reward.py:length
grading:
  max_error_rate: 0.5
algorithm:
  name: grpo
  kl_coef: 0.0
  clip_low: 0.2
  clip_high: 0.2
rollout:
  prompts_per_step: 2
  samples_per_prompt: 4
  max_new_tokens: 12
  temperature: 1.0
  top_p: 1.0
  top_k: null
  stop: []
  cache_tokens: null
  engine: builtin
  max_lag: 0
train:
  steps: 2
  lr: 0.01
  warmup_steps: 0
  schedule: constant
  min_lr_ratio: 0.0
  optimizer: adamw
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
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
eval:
  temperature: 0.0
  samples_per_prompt: 1
parallel:
  data: 1
  tensor: 1
  pipeline: 1
  context: 1
  expert: 1
codec:
  name: none
  p: 0.95
run:
  dir: run
  seed: 0
  device: cpu
