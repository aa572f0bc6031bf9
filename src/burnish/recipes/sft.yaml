# Supervised training on the quick start's problems: the model learns to reply as in "4 + 2 = 6".
# `sft-then-grpo` continues from its result.
# Status: run on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data: builtin:arithmetic-worked

algorithm: sft

rollout:
  prompts_per_step: 8

train:
  steps: 10
  lr: 5e-5
  schedule: linear
