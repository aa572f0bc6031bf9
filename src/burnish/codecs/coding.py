"""One micro-batch's coded boundaries: between two ranks, or simulated within one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.codecs.coder import CodecState
from burnish.codecs.random_stream import RandomStreamKey
from burnish.distributed.collectives import padded
from burnish.distributed.pipeline_transfer import BoundaryCodec, Direction
from burnish.model import hf_internals
from burnish.model.device import send


@dataclass(frozen=True)
class MicroBatchCodecs:
    coder: CodecState
    step: int
    samples: list[int]
    positions: list[int]
    counts: list[float] | None
    """In a training pass, how much each token counts. These three go along the packed row."""

    def cross(self, layer: int, rows: slice) -> BoundaryCodec | None:
        """For these places in the row, of which the last may be padding. None if it is uncoded."""
        coder = self.coder
        if layer not in coder.config.layers:
            return None

        def own(column: list[Any], dtype: torch.dtype) -> Tensor:
            values = torch.tensor(column[rows], dtype=dtype)
            return send(padded(values, 0, rows.stop - rows.start), coder.device)

        ids = (own(column, torch.long) for column in (self.samples, self.positions))
        crossing = coder.crossing(RandomStreamKey(coder.seed, layer, self.step, *ids))
        if self.counts is None:
            return crossing
        counts = own(self.counts, torch.float32)
        return _Observed(crossing, partial(coder.observe, layer, counts=counts))

    @contextmanager
    def within(self, module: PreTrainedModel, layers: range, rows: slice) -> Iterator[None]:
        """For a forward pass through `layers`: code the boundaries that lie between them.

        A hook stands outside its layer's own forward, so recomputation does not run it again.
        """

        def enter(crossing: BoundaryCodec, _: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
            return _ThereAndBack.apply(given[0][0].float(), crossing)[None], *given[1:]

        stack = hf_internals.layer_stack(module)
        with ExitStack() as hooks:
            for layer in layers[1:]:
                if crossing := self.cross(layer, rows):
                    hook = partial(enter, crossing)
                    hooks.enter_context(stack[layer].register_forward_pre_hook(hook, prepend=True))
            yield


class _Observed(BoundaryCodec):
    """Tells what it sent forward, what the other end makes of that, and its size."""

    def __init__(
        self, crossing: BoundaryCodec, tell: Callable[[Tensor, Tensor, int], None]
    ) -> None:
        super().__init__(crossing.rows, crossing.width)
        self._crossing, self._tell = crossing, tell

    def size(self, way: Direction) -> int:
        return self._crossing.size(way)

    def encode(self, values: Tensor, way: Direction) -> Tensor:
        payload = self._crossing.encode(values, way)
        if way == "forward":
            self._tell(values, self._crossing.decode(payload, way), len(payload))
        return payload

    def decode(self, payload: Tensor, way: Direction) -> Tensor:
        return self._crossing.decode(payload, way)


class _ThereAndBack(torch.autograd.Function):
    """Through the very bytes that two stages would exchange."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, crossing: BoundaryCodec) -> Tensor:
        ctx.crossing = crossing
        return _through(crossing, hidden, "forward")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _through(ctx.crossing, grad, "backward"), None


def _through(crossing: BoundaryCodec, values: Tensor, way: Direction) -> Tensor:
    with torch.autocast(values.device.type, enabled=False):
        return crossing.decode(crossing.encode(values.detach(), way), way)
