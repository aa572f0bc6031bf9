"""Codecs: hidden states and their gradients cross a boundary between layers in fewer bytes."""
