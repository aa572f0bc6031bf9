# The quick start, from the model that `burnish train sft` left in this folder.
# Status: run on a CPU.
defaults: [quickstart]

model: runs/sft/model

train:
  lr: 1e-5
