# A small pretrained model learns a game of three turns, on a laptop's CPU: finding a number from 1
# to 7, from hints of higher and lower. A player who ignores the hints wins 43% of games.
# Status: run on a CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  name: guess
  max_tokens: 256

rollout:
  prompts_per_step: 16
  samples_per_prompt: 8
  max_new_tokens: 12

train:
  steps: 15
  lr: 3e-5
  eval_every: 5
