"""Sharing out work, so that ranks finish together."""

from collections.abc import Sequence
from itertools import groupby

from burnish.types import Trajectory


def balance_batches(costs: Sequence[float], hands: int) -> list[list[int]]:
    """The items' numbers for each hand, in order. The dearest goes first, to whoever has least."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    loads = [0.0] * hands
    for number in sorted(range(len(costs)), key=lambda n: -costs[n]):
        hand = loads.index(min(loads))
        dealt[hand].append(number)
        loads[hand] += costs[number]
    return [sorted(numbers) for numbers in dealt]


def balance_groups(units: Sequence[Sequence[Trajectory]], size: int, ranks: int) -> list[list[int]]:
    """The units' numbers for each rank. A group stays whole, so that its prompt is run once.

    A group is up to `size` units in a row with one prompt. It costs the tokens that it packs into.
    """
    runs = (list(run) for _, run in groupby(range(len(units)), lambda n: units[n][0].prompt_ids))
    groups = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
    costs = [_tokens([trajectory for n in group for trajectory in units[n]]) for group in groups]
    return [[n for group in hand for n in groups[group]] for hand in balance_batches(costs, ranks)]


def _tokens(trajectories: Sequence[Trajectory]) -> int:
    prompts = {trajectory.prompt_ids for trajectory in trajectories}
    return sum(map(len, prompts)) + sum(len(t.response_ids) for t in trajectories)
