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
from burnish.plugins.serialization import SerializedFunction
from burnish.rewards.reward_function import RewardFunction
from burnish.types import Grade, RewardInput

_PR_SET_PDEATHSIG = 1


class RewardSpec(NamedTuple):
    config: RewardConfig
    parcel: bytes | None


class GradingRequest(NamedTuple):
    """The replies are booleans, which start and stop the clock, and then grades or
    `NeedsMainProcess`."""

    key: int
    recipe: RewardSpec | None
    """A worker gets it only with its first order for `key`."""
    attempts: Sequence[RewardInput]


class NeedsMainProcess(NamedTuple):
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
    loaded: dict[int, tuple[RewardFunction, SerializedFunction | None] | NeedsMainProcess] = {}
    while True:
        try:
            order: GradingRequest = connection.recv()
        except EOFError:
            return
        if order.recipe:
            loaded[order.key] = _load(order.recipe)
        found = loaded[order.key]
        if isinstance(found, NeedsMainProcess):
            connection.send(found)
            continue
        reward, parcel = found
        with on_the_clock(connection.send):
            grades: list[Grade] = settled(reward.grade(order.attempts))
        changed = parcel and parcel.changed()
        connection.send(NeedsMainProcess("it keeps state from call to call") if changed else grades)


def _load(
    recipe: RewardSpec,
) -> tuple[RewardFunction, SerializedFunction | None] | NeedsMainProcess:
    try:
        parcel = SerializedFunction(recipe.parcel) if recipe.parcel else None
        return RewardFunction(
            recipe.config, {recipe.config.name: parcel.function} if parcel else {}
        ), parcel
    except Exception as error:
        return NeedsMainProcess(f"a worker cannot load it ({first_line(error)})")
