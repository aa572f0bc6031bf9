"""A micro-batch as Megatron's packed row: sequences end to end, each shared out in a zigzag."""

from itertools import accumulate
from typing import NamedTuple

from burnish.distributed.collectives import ParallelAxis
from burnish.model.prefix_tree import PrefixTree


class PackedSequences(NamedTuple):
    """The part of one context-parallel rank."""

    tokens: list[int]
    positions: list[int]
    rows: dict[int, int]
    """From a token's place in the tree to its place here."""
    bounds: list[int]
    """Where each sequence starts and the last ends, over all ranks and with the padding."""


def zigzag(length: int, ranks: int, rank: int) -> list[int]:
    """A rank's positions in a sequence: an early run and a late one, so that all work as much."""
    if ranks == 1:
        return list(range(length))
    run = length // (2 * ranks)
    return [run * n + offset for n in (rank, 2 * ranks - 1 - rank) for offset in range(run)]


def pack(tree: PrefixTree, context: ParallelAxis, multiple: int) -> PackedSequences:
    """Each rank's part of each sequence is a `multiple` long. Padding follows all that is real, so
    nothing real attends to it."""
    unit = multiple * (2 * context.size if context.size > 1 else 1)
    lengths = [-(-len(path) // unit) * unit for path in tree.paths]
    own = [
        (position, path[position] if position < len(path) else None)
        for path, length in zip(tree.paths, lengths, strict=True)
        for position in zigzag(length, context.size, context.index)
    ]
    return PackedSequences(
        [0 if place is None else tree.tokens[place] for _, place in own],
        [position for position, _ in own],
        {place: row for row, (_, place) in enumerate(own) if place is not None},
        list(accumulate(lengths, initial=0)),
    )
