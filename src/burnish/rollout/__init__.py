"""Rollout collection: sampling single-turn or multi-turn episodes, and grading them."""
