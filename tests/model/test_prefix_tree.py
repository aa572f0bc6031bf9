"""Packing sequences into a prefix tree."""

from hypothesis import given
from hypothesis import strategies as st

from burnish.model.prefix_tree import Segment, build_tree

sequences = st.lists(
    st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple), min_size=1, max_size=9
)


def test_a_worked_tree():
    tree = build_tree([(1, 2, 5), (1, 2, 3, 4), (1, 6)])
    assert tree.tokens == [1, 2, 3, 4, 5, 6]
    assert tree.positions == [0, 1, 2, 3, 2, 1]
    assert tree.segments == [
        Segment(0, 1, None),
        Segment(1, 2, 0),
        Segment(2, 4, 1),
        Segment(4, 5, 1),
        Segment(5, 6, 0),
    ]
    assert tree.reaches() == [6, 5, 4, 5, 6]
    assert tree.paths == [[0, 1, 4], [0, 1, 2, 3], [0, 5]]


@given(sequences, st.booleans())
def test_each_token_sees_exactly_its_own_sequence_so_far(rows, share):
    tree = build_tree(rows, share)
    blocks = list(zip(tree.segments, tree.reaches(), strict=True))
    for row, path in zip(rows, tree.paths, strict=True):
        assert tuple(tree.tokens[i] for i in path) == row
        assert [tree.positions[i] for i in path] == list(range(len(row)))
        for depth, index in enumerate(path):
            seen = [k for s, reach in blocks for k in range(s.start, s.stop) if k <= index < reach]
            assert seen == path[: depth + 1]


@given(sequences)
def test_each_distinct_prefix_is_stored_once(rows):
    prefixes = {row[: n + 1] for row in rows for n in range(len(row))}
    assert len(build_tree(rows).tokens) == len(prefixes)
    assert len(build_tree(rows, share=False).tokens) == sum(map(len, rows))


def test_a_deep_tree_needs_no_recursion():
    assert len(build_tree([(0,) * n for n in range(1, 1200)]).segments) == 1199
