"""Applies codecs to one micro-batch: between two ranks, or simulated within one."""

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
    """Creates one micro-batch's codecs. Its lists have an entry for each packed token."""

    state: CodecState
    step: int
    samples: list[int]
    positions: list[int]
    counts: list[float] | None
    """Each token's weight in the statistics and the basis. None outside a training pass."""

    def codec_at(self, layer: int, rows: slice) -> BoundaryCodec | None:
        """Return the codec before `layer`, if it has one. The last of `rows` may be padding."""
        state = self.state
        if layer not in state.config.layers:
            return None

        def local_rows(column: list[Any], dtype: torch.dtype) -> Tensor:
            values = torch.tensor(column[rows], dtype=dtype)
            return send(padded(values, 0, rows.stop - rows.start), state.device)

        ids = (local_rows(column, torch.long) for column in (self.samples, self.positions))
        codec = state.make_codec(RandomStreamKey(state.seed, layer, self.step, *ids))
        if self.counts is None:
            return codec
        counts = local_rows(self.counts, torch.float32)
        return _ObservedCodec(codec, partial(state.observe, layer, counts=counts))

    @contextmanager
    def between_layers(self, module: PreTrainedModel, layers: range, rows: slice) -> Iterator[None]:
        """Simulate the codec at the boundaries inside `layers`, during one forward pass.

        A pre-hook runs outside its layer's `forward`, so recomputation does not run it again.
        """

        def pre_hook(codec: BoundaryCodec, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return _SimulatedBoundary.apply(args[0][0].float(), codec)[None], *args[1:]

        stack = hf_internals.layer_stack(module)
        with ExitStack() as hooks:
            for layer in layers[1:]:
                if codec := self.codec_at(layer, rows):
                    hook = partial(pre_hook, codec)
                    hooks.enter_context(stack[layer].register_forward_pre_hook(hook, prepend=True))
            yield


class _ObservedCodec(BoundaryCodec):
    """Wraps a codec, and reports each forward tensor, its decoded form and its payload size."""

    def __init__(
        self, codec: BoundaryCodec, observe: Callable[[Tensor, Tensor, int], None]
    ) -> None:
        super().__init__(codec.rows, codec.width)
        self._codec, self._observe = codec, observe

    def size(self, direction: Direction) -> int:
        return self._codec.size(direction)

    def encode(self, values: Tensor, direction: Direction) -> Tensor:
        payload = self._codec.encode(values, direction)
        if direction == "forward":
            self._observe(values, self._codec.decode(payload, direction), len(payload))
        return payload

    def decode(self, payload: Tensor, direction: Direction) -> Tensor:
        return self._codec.decode(payload, direction)


class _SimulatedBoundary(torch.autograd.Function):
    """Simulates a stage boundary: encodes and decodes the bytes that two stages would exchange."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, codec: BoundaryCodec) -> Tensor:
        ctx.codec = codec
        return _round_trip(codec, hidden, "forward")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _round_trip(ctx.codec, grad, "backward"), None


def _round_trip(codec: BoundaryCodec, values: Tensor, direction: Direction) -> Tensor:
    with torch.autocast(values.device.type, enabled=False):
        return codec.decode(codec.encode(values.detach(), direction), direction)
