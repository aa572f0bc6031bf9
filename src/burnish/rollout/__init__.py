"""Rollouts: sampling and grading a set of questions."""
