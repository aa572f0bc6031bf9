"""Faster stand-ins for plain PyTorch paths. `model/selfcheck.py` decides which of them run."""
