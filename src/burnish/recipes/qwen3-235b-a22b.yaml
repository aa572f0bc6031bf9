# GSPO on Qwen3-235B-A22B, on Ray: 16 nodes of 8 GPUs with 80 GB each to train, and 4 to sample.
# It needs the extras `ray` and `datasets`, vLLM, and a `run.dir` that all the nodes share.
# Status: not run. It passes `burnish plan qwen3-235b-a22b --devices 160 --memory 80`.
model: Qwen/Qwen3-235B-A22B

data:
  # The dataset holds 100 copies of its 17,917 problems, one after another.
  train: BytedTsinghua-SIA/DAPO-Math-17k?split=train[:17917]
  val_fraction: 0
  max_prompt_tokens: 1024

reward: dapo_math
grading:
  timeout_reward: -1

# A sequence-level ratio is more stable than a token-level one when expert routing changes.
algorithm: gspo

rollout:
  prompts_per_step: 256
  samples_per_prompt: 16
  max_new_tokens: 8192
  engine: vllm

train:
  steps: 200
  lr: 1e-6
  warmup_steps: 10
  weight_decay: 0.1
  minibatches: 4

parallel:
  data: 4
  tensor: 4
  sequence: true
  pipeline: 8
  expert: 4

engine:
  gpus: 8

placement:
  ray: auto
  samplers: 4
  timeout: 7200
