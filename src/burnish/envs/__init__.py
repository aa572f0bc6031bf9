"""Environments and tools, which respond to the model between its turns in an episode."""
