"""Faster stand-ins for plain PyTorch paths. `checks/kernels.py` decides which of them run."""
