"""The math of each algorithm: advantages, losses, KL and loss aggregation. No model code."""
