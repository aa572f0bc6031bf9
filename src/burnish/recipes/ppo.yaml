# PPO, with a critic, on the quick start's problems.
# Status: run on a CPU.
defaults: [quickstart]

algorithm: ppo

critic:
  lr: 3e-5
