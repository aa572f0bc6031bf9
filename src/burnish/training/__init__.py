"""The loops that drive samplers and learners, wherever those are."""
