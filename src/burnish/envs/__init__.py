"""Environments and tools: what answers the model between its turns."""
