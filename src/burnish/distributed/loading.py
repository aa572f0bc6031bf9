"""Loads a model so that each rank keeps only its own shard of each weight.

`from_pretrained` still does the reading, because it knows how files map to parameters. As it sets
each parameter, a hook copies out this rank's shard. The hook then points the parameter at a
placeholder, the first weight of the same kind: every layer's `q_proj` shares one tensor, and so on.
The resulting model takes the memory of one layer plus the embeddings, and it can still run, which
the start-up checks need.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from burnish.model.loading import sample_weight_values

_DISABLE_ASYNC_LOAD = "HF_DEACTIVATE_ASYNC_LOAD"
_LOADED = "_is_hf_initialized"

ShardSelector = Callable[[str, Tensor], Tensor | None]
"""Maps a weight's name and full value to this rank's shard, or to None if it holds none."""


class LoadedShard(NamedTuple):
    """What a rank keeps of one weight after loading it."""

    part: Tensor | None
    """This rank's shard, or None if it holds none."""
    spread: bytes
    """A sample of the full weight's values, for the model's fingerprint."""


@contextmanager
def keep_local_shards(
    select_shard: ShardSelector, device: torch.device
) -> Iterator[dict[Tensor, LoadedShard]]:
    """Shard every parameter that is loaded inside this context.

    Yields a dictionary, keyed by parameter, that is filled during loading. The placeholders are put
    on `device`.
    """
    kept: dict[Tensor, LoadedShard] = {}
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}
    placeholders: dict[object, Tensor] = {}

    def record_parent(parent: nn.Module, name: str, child: nn.Module) -> None:
        parents[child] = parent, name

    def path(owner: nn.Module) -> list[str]:
        return [*path(parents[owner][0]), parents[owner][1]] if owner in parents else []

    def keep_shard(owner: nn.Module, name: str, weight: nn.Parameter) -> None:
        if weight.is_meta or weight in kept:
            return
        names, values = [*path(owner), name], weight.data
        kind = (*names[-2:], values.shape)
        if getattr(weight, _LOADED, False):
            shard = select_shard(".".join(names), values)
            kept[weight] = LoadedShard(
                None if shard is None else shard.clone(), sample_weight_values(values)
            )
            if kind not in placeholders:
                # Copy it, or the placeholder would keep its file memory-mapped.
                placeholders[kind] = values.to(device, copy=True)
        # This also covers weights that were not read, which would otherwise be randomly
        # initialized.
        if kind in placeholders:
            weight.data = placeholders[kind]
            setattr(weight, _LOADED, True)

    # Without this, loader threads read ahead, and may hold the whole model in memory.
    os.environ[_DISABLE_ASYNC_LOAD] = "1"
    with (
        modules.register_module_module_registration_hook(record_parent),
        modules.register_module_parameter_registration_hook(keep_shard),
    ):
        yield kept
