"""Learners: they score responses and update the weights."""
