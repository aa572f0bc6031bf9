# GRPO on MBPP's programming problems (Austin et al. 2021), graded by their tests in the sandbox. It
# needs bubblewrap, and the extra `datasets`. The prompt shows the tests, as MBPP's do, since nothing
# else names the function. So a model could learn to pass only those: use hidden tests in real runs.
# Status: not run as written, only briefly on HumanEval, with a smaller model.
model: Qwen/Qwen2.5-Coder-0.5B-Instruct

data:
  train: google-research-datasets/mbpp?subset=full
  val: google-research-datasets/mbpp?subset=full&split=validation
  prompt_template: "{text}\nReply with one block of Python that passes these tests:\n{test_list}"

reward: {name: code, seconds: 5}

rollout:
  prompts_per_step: 16
  max_new_tokens: 384

train:
  steps: 100
  lr: 2e-6
