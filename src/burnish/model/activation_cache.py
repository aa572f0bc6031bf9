"""What the linear layers gave while sampling, kept so that the update need not compute it again.

A step's first update runs the weights that sampled, over the tokens that they sampled. Its forward
pass still runs, but a matrix product becomes a look-up in a `LayerActivations`. This module
knows which token
has which row.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model import hf_internals, matmul
from burnish.model.head import LogProbHead, Recall
from burnish.model.matmul import PackedMatmul
from burnish.model.prefix_tree import PrefixTree
from burnish.types import Metrics

START, ABSENT = -2, -1
"""Marks that are no token's: what a first token follows, and a token that is not on the tape."""
TOLERANCE = 2e-5
"""Of the check, relative to the row's norm."""
_VECTORS = 8
"""A row that is off by ten times the tolerance passes with a chance of about 3e-7."""


@dataclass
class ReuseStats:
    """Multiplications that were asked for, and those that were looked up."""

    asked: int = 0
    reused: int = 0

    def metrics(self) -> Metrics:
        return {"reused_products": self.reused / self.asked} if self.asked else {}


class LayerActivations:
    """One linear layer's outputs, a row for each token, in the order of their passes."""

    def __init__(self, layer: nn.Linear, outputs: Tensor, tally: ReuseStats) -> None:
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
            return matmul.linear(x, self.weight, self.bias, out)
        y = torch.index_select(self._outputs, 0, rows * good, out=out)
        seen = matmul.linear(y, self._vectors, None)
        error = seen - matmul.linear(x, self._images, self._offsets)
        good &= error.norm(dim=1) < TOLERANCE * seen.norm(dim=1)
        reused = int(good.sum())
        self._tally.reused += reused * self.weight.numel()
        if reused < len(y):
            y[~good] = matmul.linear(x[~good], self.weight, self.bias)
        return y

    @torch.no_grad()
    def read_weights(self) -> None:
        """Call this before each pass. It allocates nothing that would outlast the activations."""
        torch.mm(self._vectors, self.weight, out=self._images)
        if self.bias is not None:
            torch.mv(self._vectors, self.bias, out=self._offsets)

    def forward(self, rows: Tensor, x: Tensor) -> Tensor:
        """`recall` as the layer's `forward`, with the usual backward pass."""
        y = _Recalled.apply(x.flatten(0, -2), self.weight, self.bias, self, rows)
        return y.unflatten(0, x.shape[:-1])


@cache
def _random_vectors(width: int) -> Tensor:
    return torch.randn(_VECTORS, width, generator=torch.Generator().manual_seed(0))


class _Recalled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        track: LayerActivations,
        rows: Tensor,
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


class RecordedPass(NamedTuple):
    tokens: int
    rows: range
    """Of the tracks, for as many of the tokens as they have room for."""

    def next(self, tokens: int, room: int) -> "RecordedPass":
        start = self.rows.stop
        return RecordedPass(tokens, range(start, max(start, min(start + tokens, room))))


class Recording:
    """One session of the sampler. A token's *mark* is its row in the layers' tracks."""

    def __init__(self, stores: Mapping[nn.Linear, Tensor], head: nn.Module, room: int) -> None:
        self.tally = ReuseStats()
        self._tracks = {
            layer: LayerActivations(layer, store, self.tally) for layer, store in stores.items()
        }
        self._head = self._tracks.pop(head, None)  # type: ignore[call-overload]
        self._room = room
        self._marks: dict[tuple[int, int], int] = {}
        """By the mark of the token before, and the token's id."""
        self._head_rows: dict[int, int] = {}
        self._pass = self._head_pass = RecordedPass(0, range(0))

    def reserve(self, layer: nn.Linear, count: int) -> Tensor | None:
        """Where to leave the first of the `count` rows that `layer` gives in this pass, if any.

        A layer that does not get all of a pass's tokens, as an expert, keeps none.
        """
        in_body = layer in self._tracks
        track, now = (self._tracks[layer], self._pass) if in_body else (self._head, self._head_pass)
        return track.reserve(now.rows) if track and count == now.tokens else None

    def recorded(self, layer: nn.Linear, product: PackedMatmul) -> Callable[[Tensor], Tensor]:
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

    def expect_tree(self, tree: PrefixTree) -> list[int]:
        """The next pass is over `tree`, with logits at its sequences' ends. Returns their marks."""
        rows = self._take(len(tree.tokens))
        marks = _walk(tree, lambda key: self._mark(key, next(rows, None)))
        return self._expect_logits([marks[path[-1]] for path in tree.paths])

    def expect_runs(self, runs: Sequence[tuple[int, Sequence[int]]]) -> list[int]:
        """The next pass is over runs of tokens, each of which follows a mark, with logits at their
        ends. Returns the marks of those."""
        rows = self._take(sum(len(tokens) for _, tokens in runs))
        ends = []
        for mark, tokens in runs:
            for token in tokens:
                mark = self._mark((mark, token), next(rows, None))
            ends.append(mark)
        return self._expect_logits(ends)

    @contextmanager
    def replaying(self, tree: PrefixTree, sources: Sequence[int]) -> Iterator[Recall | None]:
        """Within this, the linear layers look up the tokens of `tree`. Gives the like for the
        head, at the places `sources`."""
        marks = _walk(tree, lambda key: self._marks.get(key, ABSENT))
        rows, head = torch.tensor(marks), self._head
        scored = torch.tensor([self._head_rows.get(marks[place], ABSENT) for place in sources])
        for track in filter(None, (*self._tracks.values(), head)):
            track.read_weights()
        with hf_internals.running({m: partial(t.forward, rows) for m, t in self._tracks.items()}):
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


class ActivationCache:
    """Where a sampler leaves its recording, for the learner that shares its weights."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        """The most that a recording holds."""
        self.recording: Recording | None = None
        # Kept from step to step. Memory that is never written to takes up none.
        self._stores: dict[nn.Linear, Tensor] = {}

    def record(self, module: PreTrainedModel, head: LogProbHead) -> Recording:
        if not self._stores:
            layers = hf_internals.linear_layers(module, head)
            self._stores = {m: m.weight.new_empty(self.tokens, m.out_features) for m in layers}
        self.recording = Recording(self._stores, module.get_output_embeddings(), self.tokens)
        return self.recording

    def give_up(self) -> bool:
        """Record no more, for want of memory. Returns whether that can free any."""
        had, self.tokens, self.recording, self._stores = self.tokens, 0, None, {}
        return had > 0


def _walk(tree: PrefixTree, mark: Callable[[tuple[int, int]], int]) -> list[int]:
    marks: list[int] = []
    for start, stop, parent in tree.segments:
        last = START if parent is None else marks[tree.segments[parent].stop - 1]
        for token in tree.tokens[start:stop]:
            last = mark((last, token))
            marks.append(last)
    return marks
