"""Loading a model so that a rank keeps only its part of each weight.

`from_pretrained` still does the reading, since it knows how files map to parameters. As it sets
each one, we cut out our part, and point the parameter at the first weight of its kind: every
layer's `q_proj` at one tensor, and so on. The result has the size of one layer and the embeddings,
and can still be run, which the checks at start-up need.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from burnish.model.loading import spread_of

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"
_LOADED = "_is_hf_initialized"

PartOf = Callable[[str, Tensor], Tensor | None]
"""From a weight's name and values to what this rank keeps of it, if anything."""


class Kept(NamedTuple):
    part: Tensor | None
    spread: bytes
    """For the model's fingerprint."""


@contextmanager
def keeping_parts(part_of: PartOf, device: torch.device) -> Iterator[dict[Tensor, Kept]]:
    """Gives what is kept of each parameter that is read within this."""
    kept: dict[Tensor, Kept] = {}
    parents: dict[nn.Module, tuple[nn.Module, str]] = {}
    firsts: dict[object, Tensor] = {}

    def note_parent(parent: nn.Module, name: str, child: nn.Module) -> None:
        parents[child] = parent, name

    def path(owner: nn.Module) -> list[str]:
        return [*path(parents[owner][0]), parents[owner][1]] if owner in parents else []

    def cut(owner: nn.Module, name: str, weight: nn.Parameter) -> None:
        if weight.is_meta or weight in kept:
            return
        names, values = [*path(owner), name], weight.data
        kind = (*names[-2:], values.shape)
        if getattr(weight, _LOADED, False):
            part = part_of(".".join(names), values)
            kept[weight] = Kept(None if part is None else part.clone(), spread_of(values))
            if kind not in firsts:
                firsts[kind] = values.to(device, copy=True)  # or it would keep its file mapped
        if kind in firsts:  # also for one that was left unread, which would be drawn at random
            weight.data = firsts[kind]
            setattr(weight, _LOADED, True)

    os.environ[_ONE_AT_A_TIME] = "1"  # else threads read ahead, as far as the whole model
    with (
        modules.register_module_module_registration_hook(note_parent),
        modules.register_module_parameter_registration_hook(cut),
    ):
        yield kept
