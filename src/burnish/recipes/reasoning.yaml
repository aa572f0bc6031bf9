# A small pretrained model learns to find the largest or the smallest of six numbers, in minutes on
# a laptop's CPU. Two solved examples in each prompt show it the format, so the gain is not format:
# the untrained model answers at once, but with the wrong number.
# Status: run on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: builtin:compare-train
  val: builtin:compare-test

reward: math

rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 8

train:
  steps: 24
  lr: 2e-5
  schedule: linear
  min_lr_ratio: 0.2
  eval_every: null
  save_every: null
