# DAPO (Yu et al. 2025) on its own math problems, with verl's scoring, scaled down to one 80 GB GPU.
# It needs the extra `datasets`, and vLLM unless you set rollout.engine=builtin.
# Status: not run as written, only on a tiny model with placeholder data.
model: Qwen/Qwen2.5-1.5B-Instruct

data:
  # The dataset holds 100 copies of its 17,917 problems, one after another.
  train: BytedTsinghua-SIA/DAPO-Math-17k?split=train[:17917]
  val_fraction: 0
  max_prompt_tokens: 1024

reward: dapo_math
grading:
  timeout_reward: -1

algorithm: dapo

rollout:
  prompts_per_step: 32
  samples_per_prompt: 16
  max_new_tokens: 4096
  engine: vllm

train:
  steps: 200
  lr: 1e-6
  warmup_steps: 10
  weight_decay: 0.1
  minibatches: 4
