"""The radix prefix cache: finds the pages that already hold the start of a sequence.

A group's prompt, a shared system prompt and an episode's earlier turns are all found in this way.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field

from burnish.model.kv_cache import PAGE, pages_for
from burnish.model.prefix_tree import common_prefix


@dataclass(eq=False)
class _Node:
    """A run of tokens in the radix tree, which starts at position `start` of its sequences."""

    parent: "_Node | None"
    start: int
    tokens: list[int]
    pages: list[int]
    """The pages that hold the tokens. If the node starts in the middle of a page, its first page
    also holds the preceding tokens."""
    children: dict[int, "_Node"] = field(default_factory=dict)
    """The child nodes, by their first token."""


class PrefixCache:
    """A radix tree from token sequences to their pages, with least-recently-used eviction.

    It matches token by token, so a match may end in the middle of a page.
    """

    def __init__(self) -> None:
        self._root = _Node(None, 0, [], [])
        self._references: Counter[int] = Counter()
        self._by_last_use: OrderedDict[_Node, None] = OrderedDict()
        """The nodes, least recently used first. A node always comes before its parent, so the first
        one is a leaf."""

    def __contains__(self, page: int) -> bool:
        return page in self._references

    def match(self, tokens: list[int]) -> tuple[int, list[int]]:
        """Return the length of the longest cached prefix of `tokens`, and its page table."""
        node, length = self._descend(tokens)
        pages = [0] * pages_for(length)
        for ancestor in reversed(self._path_to_root(node)):
            # If a child starts in the middle of a page, use its page, which has both nodes' tokens.
            pages[ancestor.start // PAGE :] = ancestor.pages
        return length, pages[: pages_for(length)]

    def insert(self, tokens: list[int], pages: list[int]) -> None:
        """Record that the page table `pages` holds `tokens`, and mark them as recently used."""
        node, length = self._descend(tokens)
        if length < len(tokens):
            if length < node.start + len(node.tokens):
                node = self._split(node, length)
            own_pages = pages[length // PAGE : pages_for(len(tokens))]
            node.children[tokens[length]] = leaf = _Node(node, length, tokens[length:], own_pages)
            self._references.update(own_pages)
            node = leaf
        for used in self._path_to_root(node):
            self._by_last_use[used] = None
            self._by_last_use.move_to_end(used)

    def evict(self) -> int:
        """Evict the last page of the least recently used sequence, and return that page.

        The page may still be in the cache as part of another sequence.
        """
        leaf = next(iter(self._by_last_use))
        page = leaf.pages.pop()
        if leaf.pages:
            del leaf.tokens[(leaf.start // PAGE + len(leaf.pages)) * PAGE - leaf.start :]
        else:
            assert leaf.parent
            del leaf.parent.children[leaf.tokens[0]], self._by_last_use[leaf]
        self._references[page] -= 1
        if not self._references[page]:
            del self._references[page]
        return page

    def _descend(self, tokens: list[int]) -> tuple[_Node, int]:
        """Return the node in which the match of `tokens` ends, and the match's length."""
        node, length = self._root, 0
        while length < len(tokens) and tokens[length] in node.children:
            node = node.children[tokens[length]]
            wanted = tokens[length : length + len(node.tokens)]
            if wanted != node.tokens:
                return node, length + common_prefix(wanted, node.tokens)
            length += len(wanted)
        return node, length

    def _split(self, node: _Node, position: int) -> _Node:
        """Split `node` at `position`, and return the new parent that holds the earlier tokens."""
        assert node.parent
        count, first_page = position - node.start, node.start // PAGE
        pages = node.pages[: pages_for(position) - first_page]
        upper = _Node(node.parent, node.start, node.tokens[:count], pages)
        node.parent.children[upper.tokens[0]] = upper
        upper.children[node.tokens[count]] = node
        node.parent, node.start, node.tokens = upper, position, node.tokens[count:]
        node.pages = node.pages[position // PAGE - first_page :]
        if position % PAGE:
            self._references[node.pages[0]] += 1
        return upper

    def _path_to_root(self, node: _Node) -> list[_Node]:
        """Return `node` and its ancestors, without the root."""
        path = []
        while node.parent:
            path.append(node)
            node = node.parent
        return path
