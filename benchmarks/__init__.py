"""Benchmarks of speed, memory and learning. `docs/reference/performance.md` has the method and
results."""
