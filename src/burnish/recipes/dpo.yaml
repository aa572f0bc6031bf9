# DPO (Rafailov et al. 2023) on UltraFeedback's preferences (Cui et al. 2023), with LoRA, so
# that the reference model needs no second copy. It needs the extra `datasets`.
# Status: not run as written, only briefly on other pairs, with a smaller model.
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  lora: {rank: 16}

data:
  train: trl-lib/ultrafeedback_binarized
  max_tokens: 1024

algorithm: dpo

rollout:
  prompts_per_step: 32

train:
  steps: 1000
  lr: 2e-5
  warmup_steps: 50
  schedule: cosine
  eval_every: 100
  save_every: 100
