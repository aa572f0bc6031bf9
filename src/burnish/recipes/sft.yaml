# Supervised training on the quick start's problems: the model learns to reply with the bare number.
# `sft-then-grpo` goes on from its result.
# Status: run on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: builtin:arithmetic-train
  val: builtin:arithmetic-test

algorithm: sft

rollout:
  prompts_per_step: 8

train:
  steps: 10
  lr: 5e-5
  schedule: linear
