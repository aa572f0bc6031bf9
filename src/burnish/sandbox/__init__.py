"""Running Python that a model wrote."""
