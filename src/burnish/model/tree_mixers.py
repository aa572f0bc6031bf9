"""A hybrid model's mixers over a prefix tree: each segment starts from its parent's last state.

That state is an ordinary tensor in the autograd graph, so a parent gets its children's gradients.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from burnish.model.mixers import MixerCall, MixerLayout, MixerState, SegmentBatches
from burnish.model.prefix_tree import PrefixTree

MIN_SHARED_TOKENS = 16
"""The shortest shared prefix that gets a mixer state of its own. A shorter one is run again at the
start of each child. That is cheaper than another mixer call, because the mixers' kernels work in
chunks of 64 tokens or more."""
_MAX_CPU_TOKENS = 256
"""The most tokens per run on a CPU. Longer runs are split, because the mixers' PyTorch code loops
over chunks, and the time of its backward pass grows with the square of their number."""
_MIN_TOKENS = 2
"""The length to which shorter runs are padded. On a single token, a mixer would take its decoding
path, which has no gradient."""
_MAX_PADDING = 0.25
"""The maximum padding in a batch of the tree's leaf runs, as a fraction of their tokens. A run that
is shorter than 64 tokens counts as 64."""


class _Run(NamedTuple):
    """Consecutive tokens of a sequence that a mixer processes in one call, as row indices."""

    rows: list[int]
    parent: int | None
    """The preceding run's index among the inner (non-leaf) runs, or None at a sequence's start."""
    depth: int


class TreeMixerLayout(MixerLayout):
    """The `MixerLayout` for a prefix tree.

    The tree is divided into runs of tokens. Inner (non-leaf) runs go first, in order of depth, and
    are batched if their lengths are equal. No leaf's last state is needed, so leaves of similar
    lengths are padded at their ends and batched, whatever their depth.
    """

    def __init__(
        self, tree: PrefixTree, device: torch.device, min_shared: int = MIN_SHARED_TOKENS
    ) -> None:
        limit = _MAX_CPU_TOKENS if device.type == "cpu" else len(tree.tokens)
        self._inner, leaves = _find_runs(tree, min_shared, limit)
        by_shape: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, run in enumerate(self._inner):
            by_shape[run.depth, len(run.rows)].append(index)
        self._inner_batches = [by_shape[shape] for shape in sorted(by_shape)]
        self._runs = [[self._inner[n] for n in batch] for batch in self._inner_batches]
        for is_root in (True, False):
            self._runs += _batch_leaves([x for x in leaves if (x.parent is None) == is_root])
        super().__init__(SegmentBatches([_pad(batch) for batch in self._runs], device))

    def run_batches(self, layer_index: int, calls: Sequence[MixerCall]) -> None:
        states: dict[int | None, MixerState] = {None: ()}
        for index, (call, runs) in enumerate(zip(calls, self._runs, strict=True)):
            parents = (states[run.parent] for run in runs)
            last = call(tuple(map(torch.stack, zip(*parents, strict=True))))
            if index < len(self._inner_batches):
                by_run = zip(*(tensor.unbind() for tensor in last), strict=True)
                states.update(zip(self._inner_batches[index], by_run, strict=True))


def _find_runs(tree: PrefixTree, min_shared: int, limit: int) -> tuple[list[_Run], list[_Run]]:
    """Cut the tree into runs of at most `limit` tokens: the inner ones, and the leaves."""
    inner: list[_Run] = []
    leaves: list[_Run] = []
    parents = {segment.parent for segment in tree.segments}
    # For each inner segment, the start of its children's runs: their parent run, and any tokens of
    # a short prefix that they must run again.
    beginnings: dict[int | None, _Run] = {None: _Run([], None, 0)}
    for index, (start, stop, parent) in enumerate(tree.segments):
        beginning = beginnings[parent]
        run = beginning._replace(rows=[*beginning.rows, *range(start, stop)])
        while len(run.rows) > limit:
            inner.append(run._replace(rows=run.rows[:limit]))
            run = _Run(run.rows[limit:], len(inner) - 1, run.depth + 1)
        if index not in parents:
            leaves.append(run)
        elif len(run.rows) < min_shared:
            beginnings[index] = run
        else:
            beginnings[index] = _Run([], len(inner), run.depth + 1)
            inner.append(run)
    return inner, leaves


def _batch_leaves(leaves: list[_Run]) -> Iterator[list[_Run]]:
    """Group leaves, from the longest down, into batches that need little padding."""
    batch: list[_Run] = []
    longest = total = 0
    for run in sorted(leaves, key=lambda x: -len(x.rows)):
        size = max(64, len(run.rows))
        if longest * (len(batch) + 1) > (1 + _MAX_PADDING) * (total + size):
            yield batch
            batch, longest, total = [], 0, 0
        batch.append(run)
        longest, total = max(longest, size), total + size
    if batch:
        yield batch


def _pad(batch: list[_Run]) -> list[list[int]]:
    """Return each run's rows, with its last one repeated up to the batch's length."""
    length = max(_MIN_TOKENS, *(len(run.rows) for run in batch))
    return [run.rows + run.rows[-1:] * (length - len(run.rows)) for run in batch]
