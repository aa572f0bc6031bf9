"""The process that runs plain rewards. `workers.py` starts it, and kills it when time runs out."""

import ctypes
import os
import signal
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from burnish.config.entries import RewardConfig
from burnish.errors import first_line
from burnish.plugins import shipping
from burnish.plugins.awaiting import settled
from burnish.plugins.clock import on_the_clock
from burnish.rewards.calling import Reward
from burnish.rewards.parcels import Parcel
from burnish.types import Attempt, Grade

_PR_SET_PDEATHSIG = 1


class Recipe(NamedTuple):
    config: RewardConfig
    parcel: bytes | None


class Order(NamedTuple):
    """The replies are booleans, which start and stop the clock, and then grades or `Unsuited`."""

    key: int
    recipe: Recipe | None
    """A worker gets it only with its first order for `key`."""
    attempts: Sequence[Attempt]


class Unsuited(NamedTuple):
    """The reward has to run in the training process."""

    reason: str


def serve(descriptor: int, parent: int) -> None:
    if sys.platform == "linux":  # a thread could not do this while a reward holds the interpreter
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    shipping.receive(connection.recv())
    loaded: dict[int, tuple[Reward, Parcel | None] | Unsuited] = {}
    while True:
        try:
            order: Order = connection.recv()
        except EOFError:
            return
        if order.recipe:
            loaded[order.key] = _load(order.recipe)
        found = loaded[order.key]
        if isinstance(found, Unsuited):
            connection.send(found)
            continue
        reward, parcel = found
        with on_the_clock(connection.send):
            grades: list[Grade] = settled(reward.grade(order.attempts))
        changed = parcel and parcel.changed()
        connection.send(Unsuited("it keeps state from call to call") if changed else grades)


def _load(recipe: Recipe) -> tuple[Reward, Parcel | None] | Unsuited:
    try:
        parcel = Parcel(recipe.parcel) if recipe.parcel else None
        return Reward(
            recipe.config, {recipe.config.name: parcel.function} if parcel else {}
        ), parcel
    except Exception as error:
        return Unsuited(f"a worker cannot load it ({first_line(error)})")
