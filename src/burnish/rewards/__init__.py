"""Rewards: the built-in ones, and calling any of them safely."""
