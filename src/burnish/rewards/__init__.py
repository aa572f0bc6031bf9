"""Rewards: finding the functions that a config names, and calling them safely."""
