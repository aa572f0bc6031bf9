"""Typed settings: the schema, and how files, recipes and overrides fill it."""
