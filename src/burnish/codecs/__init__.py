"""Codecs: lossy compression of the hidden states and gradients sent between pipeline stages.

They attach to training at two points. `coder` compresses tensors at layer boundaries inside the
learner, and `step_hook` prepares each step's trajectories. The codecs themselves are in `mask`,
`lowrank` and `quant`. docs/codecs.md has their formulas and measurements.
"""
