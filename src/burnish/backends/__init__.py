"""Other learners than the default, a folder for each. See `learner/backend.py`."""

import importlib

from burnish.config.schema import DEFAULT_BACKEND, Config
from burnish.learner.backend import Backend


def find_backend(config: Config) -> Backend:
    if (name := config.train.backend) == DEFAULT_BACKEND:
        return Backend(config)
    return importlib.import_module(f"{__name__}.{name}").BACKEND(config)
