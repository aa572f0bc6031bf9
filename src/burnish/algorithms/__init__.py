"""The mathematics of learning, as pure functions. Nothing here knows of a model."""
