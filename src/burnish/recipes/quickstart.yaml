# A small pretrained model learns one-step arithmetic word problems, in minutes on a laptop's CPU.
# The reward is for stopping, within 32 tokens, with the right last number. Much of the gain is
# learning to answer within that limit: the untrained model starts on a long explanation.
# Status: run on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: builtin:arithmetic-train
  val: builtin:arithmetic-test

reward: math

rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 32
  temperature: 0.7

train:
  steps: 10
  lr: 3e-5
  schedule: linear
  min_lr_ratio: 0.2
