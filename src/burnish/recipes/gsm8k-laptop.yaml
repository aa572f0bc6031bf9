# GRPO on GSM8K (Cobbe et al. 2021), sized to run on a laptop's CPU in hours. A model this
# small solves few of the problems, so most groups have zero advantage. It needs the extra
# `datasets`.
# Status: run for 12 steps on a CPU, which was too short to show a gain.
model: HuggingFaceTB/SmolLM2-360M-Instruct

data:
  train: openai/gsm8k?subset=main
  val_fraction: 0.01
  prompt_template: "{prompt}\nWork it out briefly, and put the result in \\boxed{}."

reward: math

rollout:
  prompts_per_step: 4
  max_new_tokens: 256
  temperature: 0.8

train:
  steps: 100
  lr: 5e-6
  eval_every: 20
