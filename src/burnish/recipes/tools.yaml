# GRPO on GSM8K (Cobbe et al. 2021), with a calculator that the model may call. It needs the extra
# `datasets`.
# Status: not run as written, only briefly with another model.
model: Qwen/Qwen3-0.6B

data:
  train: openai/gsm8k?subset=main
  prompt_template: "{prompt}\nUse the calculator for each sum, and put the result in \\boxed{}."
  template_kwargs: {enable_thinking: false}

reward: math

env:
  tools: [calculator]
  max_turns: 6
  max_tokens: 2048

rollout:
  prompts_per_step: 16
  max_new_tokens: 256

train:
  steps: 100
  lr: 2e-6
