"""Training backends (`train.backend`): how ranks shard a model, run it and optimize it.

All backends share the same micro-batches, losses and checkpoints. To add one, create a package here
whose `BACKEND` is a subclass of `Backend`.
"""

import importlib

from transformers import PreTrainedModel

from burnish.config.schema import DEFAULT_BACKEND, Config
from burnish.distributed.parallel_dims import ParallelDims
from burnish.learner.sharded_model import ShardedPlacement


class Backend:
    """The default backend, `transformers` models under FSDP2, and the base class of the others."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def check_supported(self, policy: PreTrainedModel, teacher: PreTrainedModel | None) -> None:
        """Check, before workers start, that this backend supports the run's settings and models.

        It raises `UserError` for what cannot work, and logs smaller limitations. `policy` and
        `teacher` have only their structure, and no weights.
        """

    def create_placement(self, local_processes: int, dims: ParallelDims) -> ShardedPlacement:
        """Create the object that loads and shards this rank's models. All ranks must call this."""
        return ShardedPlacement(local_processes, dims)


def find_backend(config: Config) -> Backend:
    """Create the backend that `train.backend` names, importing it only when it is chosen."""
    if (name := config.train.backend) == DEFAULT_BACKEND:
        return Backend(config)
    return importlib.import_module(f"{__name__}.{name}").BACKEND(config)
