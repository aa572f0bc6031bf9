"""What the linear layers gave while sampling, kept so that the update need not compute it again.

A step's first update runs the weights that sampled, over the tokens that they sampled. Its forward
pass still runs, but a matrix product becomes a look-up. Nothing is taken on trust: for a few random
vectors r, a kept row y must satisfy y.r = x.(W'r) + bias.r, where x is the learner's own input
(Freivalds' check). A row that does not is computed, so a fault in the sampler beyond that tolerance
reaches no gradient, and still shows as a mismatch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model import adapter, products
from burnish.model.head import Head, Recall
from burnish.model.products import Product
from burnish.model.tree import Tree
from burnish.types import Metrics

TOLERANCE = 2e-5
"""Of the check, relative to the row's norm."""
_VECTORS = 8
"""A row that is off by ten times the tolerance passes with a chance of about 3e-7."""
START, ABSENT = -2, -1
"""Marks that are no token's: what a first token follows, and a token that is not on the tape."""


@dataclass
class Tally:
    """Multiplications that were asked for, and those that were looked up."""

    asked: int = 0
    reused: int = 0

    def metrics(self) -> Metrics:
        return {"reused_products": self.reused / self.asked} if self.asked else {}


class Pass(NamedTuple):
    tokens: int
    rows: range
    """Of the tracks, for as many of the tokens as they have room for."""

    def next(self, tokens: int, room: int) -> "Pass":
        start = self.rows.stop
        return Pass(tokens, range(start, max(start, min(start + tokens, room))))


class Track:
    """One linear layer's outputs, a row for each token, in the order of their passes."""

    def __init__(self, layer: nn.Linear, outputs: Tensor, tally: Tally) -> None:
        self.weight, self.bias, self.filled = layer.weight, layer.bias, 0
        self._outputs = outputs
        self._tally = tally
        self._vectors = _random_vectors(layer.out_features)
        self._images = torch.empty(_VECTORS, layer.in_features)
        self._offsets = torch.zeros(_VECTORS)

    def reserve(self, rows: range) -> Tensor | None:
        """Where the outputs of `rows` go. A layer that has missed a pass keeps no more."""
        if rows.start != self.filled or not rows:
            return None
        self.filled = rows.stop
        return self._outputs[rows.start : rows.stop]

    def recall(self, rows: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
        """x W' + bias for x [n, features], from those of `rows` [n] that pass the check."""
        good = (rows >= 0) & (rows < self.filled)
        self._tally.asked += len(x) * self.weight.numel()
        if len(x) != len(rows) or not good.any():
            return products.linear(x, self.weight, self.bias, out)
        y = torch.index_select(self._outputs, 0, rows * good, out=out)
        seen = products.linear(y, self._vectors, None)
        error = seen - products.linear(x, self._images, self._offsets)
        good &= error.norm(dim=1) < TOLERANCE * seen.norm(dim=1)
        reused = int(good.sum())
        self._tally.reused += reused * self.weight.numel()
        if reused < len(y):
            y[~good] = products.linear(x[~good], self.weight, self.bias)
        return y

    @torch.no_grad()
    def read_weights(self) -> None:
        """Call this before each pass. It allocates nothing that would outlast the activations."""
        torch.mm(self._vectors, self.weight, out=self._images)
        if self.bias is not None:
            torch.mv(self._vectors, self.bias, out=self._offsets)


@cache
def _random_vectors(width: int) -> Tensor:
    return torch.randn(_VECTORS, width, generator=torch.Generator().manual_seed(0))


class Recording:
    """One call of the sampler. A token's *mark* is its row in the layers' tracks."""

    def __init__(self, stores: Mapping[nn.Linear, Tensor], head: nn.Module, room: int) -> None:
        self.tally = Tally()
        self._tracks = {layer: Track(layer, store, self.tally) for layer, store in stores.items()}
        self._head = self._tracks.pop(head, None)  # type: ignore[call-overload]
        self._room = room
        self._marks: dict[tuple[int, int], int] = {}
        """By the mark of the token before, and the token's id."""
        self._head_rows: dict[int, int] = {}
        self._pass = self._head_pass = Pass(0, range(0))

    def reserve(self, layer: nn.Linear, count: int) -> Tensor | None:
        """Where to leave the first of the `count` rows that `layer` gives in this pass, if any.

        A layer that does not get all of a pass's tokens, as an expert, keeps none.
        """
        in_body = layer in self._tracks
        track, now = (self._tracks[layer], self._pass) if in_body else (self._head, self._head_pass)
        return track.reserve(now.rows) if track and count == now.tokens else None

    def recorded(self, layer: nn.Linear, product: Product) -> Callable[[Tensor], Tensor]:
        """`product`, keeping its results."""

        def run(x: Tensor) -> Tensor:
            lead = x.shape[:-1]
            kept = self.reserve(layer, lead.numel())
            # Logits are overwritten, so they cannot be made in place.
            if kept is not None and len(kept) == lead.numel() and layer in self._tracks:
                return product(x, kept.view(*lead, layer.out_features))
            y = product(x)
            if kept is not None:
                kept.copy_(y.flatten(0, -2)[: len(kept)])
            return y

        return run

    def expect_tree(self, tree: Tree) -> list[int]:
        """The next pass is over `tree`, with logits at its sequences' ends. Returns their marks."""
        rows = self._take(len(tree.tokens))
        marks = _walk(tree, lambda key: self._mark(key, next(rows, None)))
        return self._expect_logits([marks[path[-1]] for path in tree.paths])

    def expect_tokens(self, before: Sequence[int], tokens: Sequence[int]) -> list[int]:
        """The next pass is over `tokens`, which follow the marks `before`. Returns their marks."""
        rows = self._take(len(tokens))
        keys = zip(before, tokens, strict=True)
        return self._expect_logits([self._mark(key, next(rows, None)) for key in keys])

    @contextmanager
    def replaying(self, tree: Tree, sources: Sequence[int]) -> Iterator[Recall | None]:
        """Within this, the linear layers look up the tokens of `tree`. Gives the like for the
        head, at the places `sources`."""
        marks = _walk(tree, lambda key: self._marks.get(key, ABSENT))
        rows, head = torch.tensor(marks), self._head
        scored = torch.tensor([self._head_rows.get(marks[place], ABSENT) for place in sources])
        for track in filter(None, (*self._tracks.values(), head)):
            track.read_weights()
        with adapter.running({m: partial(_replay, t, rows) for m, t in self._tracks.items()}):
            yield head and (lambda chunk, *given: head.recall(scored[chunk], *given))

    def _take(self, tokens: int) -> Iterator[int]:
        self._pass = self._pass.next(tokens, self._room)
        return iter(self._pass.rows)

    def _mark(self, key: tuple[int, int], row: int | None) -> int:
        return self._marks.get(key, ABSENT) if row is None else self._marks.setdefault(key, row)

    def _expect_logits(self, marks: list[int]) -> list[int]:
        self._head_pass = self._head_pass.next(len(marks), self._room if self._pass.rows else 0)
        self._head_rows.update(zip(marks, self._head_pass.rows, strict=False))
        self._head_rows.pop(ABSENT, None)
        return marks


class Tape:
    """Where a sampler leaves its recording, for the learner that shares its weights."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        """The most that a recording holds."""
        self.recording: Recording | None = None
        # Kept from step to step. Memory that is never written to takes up none.
        self._stores: dict[nn.Linear, Tensor] = {}

    def record(self, module: PreTrainedModel, head: Head) -> Recording:
        if not self._stores:
            layers = adapter.linear_layers(module, head)
            self._stores = {m: m.weight.new_empty(self.tokens, m.out_features) for m in layers}
        self.recording = Recording(self._stores, module.get_output_embeddings(), self.tokens)
        return self.recording

    def give_up(self) -> bool:
        """Record no more, for want of memory. Returns whether that can free any."""
        had, self.tokens, self.recording, self._stores = self.tokens, 0, None, {}
        return had > 0


def _walk(tree: Tree, mark: Callable[[tuple[int, int]], int]) -> list[int]:
    marks: list[int] = []
    for start, stop, parent in tree.segments:
        last = START if parent is None else marks[tree.segments[parent].stop - 1]
        for token in tree.tokens[start:stop]:
            last = mark((last, token))
            marks.append(last)
    return marks


def _replay(track: Track, rows: Tensor, x: Tensor) -> Tensor:
    y = _Recalled.apply(x.flatten(0, -2), track.weight, track.bias, track, rows)
    return y.unflatten(0, x.shape[:-1])


class _Recalled(torch.autograd.Function):
    """A linear layer, with the usual backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, track: Track, rows: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        return track.recall(rows, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        of_x, of_weight, of_bias, *_ = ctx.needs_input_grad
        return (
            grad @ weight if of_x else None,
            grad.T @ x if of_weight else None,
            grad.sum(0) if of_bias else None,
            None,
            None,
        )
