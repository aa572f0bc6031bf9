"""Packing: many sequences as one row of tokens, in which a shared prefix stands once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from burnish.types import TokenIds


class Segment(NamedTuple):
    """A run of the row's tokens that continues segment number `parent`, or starts a sequence."""

    start: int
    stop: int
    parent: int | None


@dataclass(frozen=True)
class PrefixTree:
    """Segments lie in depth-first order: all that continue one come directly after it."""

    tokens: list[int]
    positions: list[int]
    """Each token's place in its own sequence."""
    segments: list[Segment]
    paths: list[list[int]]
    """For each sequence, the places of its tokens in the row."""

    def reaches(self) -> list[int]:
        """For each segment, the end of the run of tokens that can see it."""
        reach = [segment.stop for segment in self.segments]
        for index, segment in reversed(list(enumerate(self.segments))):
            if segment.parent is not None:
                reach[segment.parent] = max(reach[segment.parent], reach[index])
        return reach

    def token_reaches(self) -> list[int]:
        """The same for each token."""
        pairs = zip(self.segments, self.reaches(), strict=True)
        return [reach for (start, stop, _), reach in pairs for _ in range(start, stop)]


def common_prefix(first: TokenIds, second: TokenIds, known: int = 0) -> int:
    """How many tokens two sequences start with in common, given that it is `known` or more."""
    shorter = min(len(first), len(second))
    return next((i for i in range(known, shorter) if first[i] != second[i]), shorter)


def build_tree(sequences: Sequence[TokenIds], share: bool = True) -> PrefixTree:
    """The radix tree of `sequences`. Without `share`, each is a segment of its own."""
    tree = PrefixTree([], [], [], [[] for _ in sequences])
    numbers = range(len(sequences))
    roots = [sorted(numbers, key=sequences.__getitem__)] if share else [[n] for n in numbers]
    # Each entry: sequences in sorted order that agree on their first `depth` tokens.
    stack: list[tuple[list[int], int, int | None]] = [(root, 0, None) for root in reversed(roots)]
    while stack:
        members, depth, parent = stack.pop()
        first = sequences[members[0]]
        end = common_prefix(first, sequences[members[-1]], depth)
        if end > depth:
            places = range(len(tree.tokens), len(tree.tokens) + end - depth)
            tree.tokens.extend(first[depth:end])
            tree.positions.extend(range(depth, end))
            tree.segments.append(Segment(places.start, places.stop, parent))
            parent = len(tree.segments) - 1
            for member in members:
                tree.paths[member].extend(places)
        longer = [(sequences[n][end], n) for n in members if len(sequences[n]) > end]
        branches = [[n for _, n in branch] for _, branch in groupby(longer, lambda pair: pair[0])]
        stack.extend((branch, end, parent) for branch in reversed(branches))
    return tree
