"""Split trajectories into micro-batches under a token budget, and pack each into one row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from burnish.model.prefix_tree import PrefixTree, build_tree, common_prefix
from burnish.types import TokenIds, Trajectory

_SAMPLE_ID_STRIDE = 2**32
"""Larger than any token id."""


@dataclass(frozen=True)
class PackedBatch:
    """A micro-batch that is packed into one row of tokens, as a prefix tree.

    Labels are given by index rather than by shifting the row, because the last token of a shared
    prompt predicts the first token of several responses.
    """

    tree: PrefixTree
    sources: list[int]
    """For each sampled token, the index in the row of the token that predicts it."""
    targets: list[int]
    """The ids of the sampled tokens."""
    lengths: list[int]
    """How many sampled tokens each trajectory has."""
    divisible: bool = True
    """False if it holds only one example."""
    samples: list[int] | None = None
    """The sample id of each token in the row, if the trajectories have a `CodecStamp`."""

    @property
    def can_split(self) -> bool:
        """Whether a smaller token budget would divide this micro-batch."""
        return self.divisible and len(self.lengths) > 1


class MicroBatchPlan(NamedTuple):
    """The contents of one micro-batch, before it is packed."""

    numbers: list[int]
    """Indices into the units that were given to `split`."""
    tokens: int
    """An upper bound on its packed length."""


def pack(trajectories: Sequence[Trajectory], share: bool) -> PackedBatch:
    """Pack trajectories into one row. With `share`, a common prefix is stored only once."""
    tree = build_tree([_input_ids(trajectory) for trajectory in trajectories], share)
    samples = (
        [value // _SAMPLE_ID_STRIDE for value in tree.tokens] if trajectories[0].stamp else None
    )
    tree = (
        replace(tree, tokens=[value % _SAMPLE_ID_STRIDE for value in tree.tokens])
        if samples
        else tree
    )
    scored = [(t, path, t.sampled) for t, path in zip(trajectories, tree.paths, strict=True)]
    return PackedBatch(
        tree,
        sources=[path[len(t.prompt_ids) - 1 + i] for t, path, indices in scored for i in indices],
        targets=[t.response_ids[i] for t, _, indices in scored for i in indices],
        lengths=[len(indices) for *_, indices in scored],
        samples=samples,
    )


def split(units: Sequence[Sequence[Trajectory]], budget: int, share: bool) -> list[MicroBatchPlan]:
    """Divide units into micro-batches of at most `budget` packed tokens.

    A unit is a set of trajectories that must stay together, such as a preference pair. One that is
    over the budget gets a micro-batch of its own. Units with the same prompt stay together if they
    fit in one micro-batch. The largest micro-batch comes first, so that the others can reuse its
    memory, and so that an OOM happens early.
    """
    inputs = [sorted(map(_input_ids, unit)) for unit in units]
    batches: list[list[int]] = [[]]
    sizes = [0]

    def count_added_tokens(numbers: Iterable[int]) -> int:
        """Count the tokens that these units would add to the last micro-batch.

        In sorted order, a sequence shares its longest prefix with the one just before it.
        """
        last = inputs[batches[-1][-1]][-1] if batches[-1] else ()
        pairs = pairwise([last, *(tokens for n in numbers for tokens in inputs[n])])
        return sum(len(b) - (common_prefix(a, b) if share else 0) for a, b in pairs)

    order = sorted(range(len(inputs)), key=lambda n: (units[n][0].prompt_ids, inputs[n]))
    for _, members in groupby(order, lambda n: units[n][0].prompt_ids):
        group = list(members)
        for number in group:
            if (
                batches[-1]
                and sizes[-1] + count_added_tokens(group if number == group[0] else [number])
                > budget
            ):
                batches.append([])
                sizes.append(0)
            sizes[-1] += count_added_tokens([number])
            batches[-1].append(number)
    largest_first = sorted(zip(sizes, batches, strict=True), reverse=True)
    return [MicroBatchPlan(numbers, size) for size, numbers in largest_first if numbers]


def _input_ids(trajectory: Trajectory) -> TokenIds:
    """Return a trajectory's input tokens: all but the last, which predicts nothing.

    With a `CodecStamp`, each token carries its sample id in its high bits. That stops the prefix
    tree from merging tokens that a codec compresses differently.
    """
    prompt, response = trajectory.prompt_ids, trajectory.response_ids[:-1]
    if not (stamp := trajectory.stamp):
        return prompt + response
    parts = ((stamp.prompt, prompt), (stamp.response, response))
    return tuple(sample * _SAMPLE_ID_STRIDE + token for sample, tokens in parts for token in tokens)
