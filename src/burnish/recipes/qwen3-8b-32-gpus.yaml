# DAPO on Qwen3-8B, for 4 nodes of 8 GPUs with 80 GB each, on Ray. It needs the extras `ray` and
# `datasets`, vLLM, and a `run.dir` that all the nodes share.
# Status: not run. It passes `burnish plan qwen3-8b-32-gpus --devices 32 --memory 80`.
model: Qwen/Qwen3-8B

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
  prompts_per_step: 256
  samples_per_prompt: 16
  max_new_tokens: 16384
  engine: vllm

train:
  steps: 200
  lr: 1e-6
  warmup_steps: 10
  weight_decay: 0.1
  minibatches: 8

# HSDP: each node holds one sharded copy of the weights, so only gradients cross between nodes.
parallel:
  data: 16
  shards: 4
  tensor: 2
  sequence: true

placement:
  ray: auto
  timeout: 3600
