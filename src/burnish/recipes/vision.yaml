# A small vision-language model learns to name the color of a shape, in minutes on a laptop's CPU.
# Each image is one tile of 256 pixels, half the size that the model was trained on, and it starts
# out calling many colors red. Guessing is right 17% of the time.
# Status: run on a CPU.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

data:
  train: builtin:shapes-train
  val: builtin:shapes-test

reward:
  name: regex
  pattern: (?P<answer>[a-z]+) # The last word must be the color.
  ignore_case: true

rollout:
  prompts_per_step: 8
  samples_per_prompt: 8
  max_new_tokens: 4

train:
  steps: 5
  lr: 2e-5
  schedule: linear
  min_lr_ratio: 0.2
