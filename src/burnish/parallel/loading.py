"""Loading a model so that a rank keeps only its shard of each weight.

`from_pretrained` still does the reading, since it knows how files map to parameters. As it sets
each one, we cut out our shard, and point the parameter at the first weight of its kind: every
layer's `q_proj` at one tensor, and so on. The result has the size of one layer and the embeddings,
and can still be run, which the checks at start-up need.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules import module as modules

from burnish.model.files import spread_of
from burnish.parallel.shards import own_rows

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


class Kept(NamedTuple):
    shard: Tensor
    spread: bytes
    """For the model's fingerprint."""


@contextmanager
def keeping_shards(mesh: DeviceMesh, device: torch.device) -> Iterator[dict[Tensor, Kept]]:
    """Gives what is kept of each parameter that is loaded within this."""
    kept: dict[Tensor, Kept] = {}
    names: dict[nn.Module, str] = {}
    firsts: dict[object, Tensor] = {}

    def note_name(_: nn.Module, name: str, child: nn.Module) -> None:
        names[child] = name

    def cut(owner: nn.Module, name: str, weight: nn.Parameter) -> None:
        if getattr(weight, "_is_hf_initialized", False) and weight not in kept:
            values = weight.data
            kept[weight] = Kept(values[own_rows(len(values), mesh)].clone(), spread_of(values))
            kind = (names.get(owner), name, values.shape)
            if kind not in firsts:
                firsts[kind] = values.to(device, copy=True)  # or it would keep its file mapped
            weight.data = firsts[kind]

    os.environ[_ONE_AT_A_TIME] = "1"  # else threads read ahead, as far as the whole model
    with (
        modules.register_module_module_registration_hook(note_name),
        modules.register_module_parameter_registration_hook(cut),
    ):
        yield kept
