"""Load balancing: dividing work among ranks so that they finish at about the same time."""

from collections.abc import Sequence
from itertools import groupby

from burnish.types import Trajectory


def balance_batches(costs: Sequence[float], ranks: int) -> list[list[int]]:
    """Balance items across ranks by cost (longest first, greedily). Returns each rank's indices."""
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for index in sorted(range(len(costs)), key=lambda n: -costs[n]):
        rank = loads.index(min(loads))
        assigned[rank].append(index)
        loads[rank] += costs[index]
    return [sorted(indices) for indices in assigned]


def balance_groups(units: Sequence[Sequence[Trajectory]], size: int, ranks: int) -> list[list[int]]:
    """Balance training examples across ranks. Returns each rank's indices into `units`.

    Each unit is the trajectories of one example. A group is up to `size` consecutive units with the
    same prompt. It stays on one rank, so that its prompt is computed once, and its cost is its
    number of packed tokens.
    """
    runs = (list(run) for _, run in groupby(range(len(units)), lambda n: units[n][0].prompt_ids))
    groups = [run[start : start + size] for run in runs for start in range(0, len(run), size)]
    costs = [_count_packed_tokens([t for n in group for t in units[n]]) for group in groups]
    assigned = balance_batches(costs, ranks)
    return [[n for group in indices for n in groups[group]] for indices in assigned]


def _count_packed_tokens(trajectories: Sequence[Trajectory]) -> int:
    prompts = {trajectory.prompt_ids for trajectory in trajectories}
    return sum(map(len, prompts)) + sum(len(t.response_ids) for t in trajectories)
