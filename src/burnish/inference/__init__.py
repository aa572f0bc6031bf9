"""Samplers: they turn prompts into trajectories."""
