"""Training backends other than the default, one folder each. See `learner/backend.py`."""

import importlib

from burnish.config.schema import DEFAULT_BACKEND, Config
from burnish.learner.backend import Backend


def find_backend(config: Config) -> Backend:
    """Create the backend that `train.backend` names, importing it only when it is chosen."""
    if (name := config.train.backend) == DEFAULT_BACKEND:
        return Backend(config)
    return importlib.import_module(f"{__name__}.{name}").BACKEND(config)
