"""Codecs: lossy compression of the hidden states and gradients sent between pipeline stages.

They attach through two hooks: `boundary_hook` compresses tensors inside the learner, and
`step_hook` prepares each step. docs/concepts/codecs.md has each codec's formula.
"""
