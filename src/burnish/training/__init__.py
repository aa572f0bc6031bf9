"""The training loop, and the RL and offline steps that it runs. Start with `rl.py`."""
