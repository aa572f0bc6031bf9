"""Benchmarks of speed, memory and learning. `docs/performance.md` has the method and results."""
