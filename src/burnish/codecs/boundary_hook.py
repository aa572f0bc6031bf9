"""Attaches a codec to the learner, to compress hidden states at boundaries between layers.

`CodecState` lives as long as the model, and is the learner's `LearnerHook`. For each
micro-batch it creates a `MicroBatchCodecs`, which creates each boundary's `BoundaryCodec`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.codecs.lowrank import Basis, FrlrCodec, PowerSgdCodec
from burnish.codecs.mask import make_mask_codec, top_k_mask
from burnish.codecs.quant import QuantizationCodec
from burnish.codecs.random_stream import RandomStreamKey
from burnish.codecs.rotation import RotationCodec
from burnish.config.codec import CodecConfig
from burnish.config.schema import Config
from burnish.distributed.collectives import padded
from burnish.distributed.micro_batch import MicroBatch
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_parallel import stage_of_layers
from burnish.distributed.pipeline_transfer import (
    BoundaryCodec,
    Direction,
    Exchange,
    as_bytes,
)
from burnish.errors import UserError
from burnish.learner.scorer import LearnerHook
from burnish.model import hf_layers
from burnish.model.device import copy_to_device
from burnish.model.network import Network
from burnish.types import Metrics, TokenIds, Trajectory

_SAMPLE_ID_STRIDE = 2**32
"""The factor that combines two ids into one integer: sample id * stride + token id.

It is larger than any token id.
"""


class CodecStamp(NamedTuple):
    """The tag that marks a trajectory for compression, and seeds the codec's random numbers.

    With this seed, the random numbers do not depend on how trajectories are packed. A sample id
    numbers a trajectory within its step. `prompt_sample_id` is the sample id for the prompt's
    tokens, and `response_sample_id` is the sample id for the response's tokens.
    """

    step: int
    prompt_sample_id: int
    response_sample_id: int


def depth_and_width(module: PreTrainedModel) -> tuple[int, int]:
    """Return the model's number of layers and its hidden size."""
    return len(hf_layers.layer_stack(module)), module.config.get_text_config().hidden_size


def make_boundary_codec(
    config: CodecConfig, key: RandomStreamKey, width: int, q: Tensor | None
) -> BoundaryCodec:
    """Create a micro-batch's codec at one layer boundary. `q` is a low-rank codec's basis."""
    if config.name == "quant":
        return QuantizationCodec(key, width, config.bits, config.block)
    if config.name == "rotation":
        return RotationCodec(key, width, config.outliers)
    if config.name == "mask":
        return make_mask_codec(config, key, width)
    assert q is not None
    if config.name == "powersgd":
        return PowerSgdCodec(len(key.samples), q)
    return FrlrCodec(top_k_mask(config.k, key.random_ints(range(width))), q, config.unbiased)


class CodecState(LearnerHook):
    """The state of a model's activation compression on one rank: low-rank bases and statistics.

    A boundary is identified by the layer that follows it. For a low-rank codec, the rank before
    the boundary computes the basis Q and sends it to the rank after.
    """

    def __init__(self, run_config: Config, network: Network, dims: ParallelDims | None) -> None:
        if not network.can_split_layers:
            raise UserError(
                f"{type(network.module).__name__} runs on the plain tier, but a codec needs "
                "model.tier=shared, as a pipeline does. Set codec=none."
            )
        config, seed, device = run_config.codec, run_config.run.seed, network.device
        self.config, self.seed, self.device, self._dims = config, seed, device, dims
        depth, self.width = depth_and_width(network.module)
        stages = stage_of_layers(depth, dims.layout) if dims else [0] * depth
        this_stage = dims.stages.index if dims else 0
        upstream = [n for n in config.layers if stages[n - 1] == this_stage]
        self._downstream = [n for n in config.layers if stages[n] == this_stage]
        held = sorted({*upstream, *self._downstream}) if config.low_rank else []
        self.bases = {n: Basis(seed, n, self.width, config.rank, device) for n in held}
        self._owned_bases = {n: basis for n, basis in self.bases.items() if n in upstream}
        self._pending_stats: list[tuple[str, Tensor | float]] = []
        self._stats: Metrics = defaultdict(float)
        """Sums over this step's training passes, which `CodecStepHook` turns into metrics."""

    @staticmethod
    def token_keys(trajectory: Trajectory) -> TokenIds:
        """Return each input token's id, with its sample id (see `CodecStamp`) in the high bits.

        Packing then shares a prefix only between tokens that get the same random numbers.
        """
        if not isinstance(stamp := trajectory.tag, CodecStamp):
            return LearnerHook.token_keys(trajectory)
        prompt, response = trajectory.prompt_ids, trajectory.response_ids[:-1]
        parts = ((stamp.prompt_sample_id, prompt), (stamp.response_sample_id, response))
        return tuple(sample * _SAMPLE_ID_STRIDE + token for sample, ids in parts for token in ids)

    def prepare_micro_batch(self, batch: MicroBatch, first: Trajectory, weight: float) -> None:
        """Attach the compression hook to a micro-batch whose trajectories have a `CodecStamp`.

        This also turns the keys from `token_keys` back into token ids.
        """
        if not isinstance(stamp := first.tag, CodecStamp):
            return
        samples = [key // _SAMPLE_ID_STRIDE for key in batch.tree.tokens]
        tokens = [key % _SAMPLE_ID_STRIDE for key in batch.tree.tokens]
        tree = batch.tree = replace(batch.tree, tokens=tokens)
        counts = None
        if torch.is_grad_enabled():  # A shared token counts once for each of its sequences.
            uses = Counter(chain.from_iterable(tree.paths))
            counts = [uses[row] * weight for row in range(len(tree.tokens))]
        batch.boundary_hook = MicroBatchCodecs(self, stamp.step, samples, tree.positions, counts)

    def begin_step(self, step: int) -> None:
        """Recompute any low-rank basis that is `q_cadence` steps old. All ranks must call this."""
        self._stats.clear()
        for layer, basis in self.bases.items():
            if step - basis.last_refresh.item() >= self.config.q_cadence:
                basis.last_refresh.fill_(step)
                self._refresh_basis(layer, basis)

    def observe(
        self, layer: int, hidden: Tensor, decoded: Tensor, size: int, counts: Tensor
    ) -> None:
        """Record the compression error and payload size at the boundary before `layer`.

        `decoded` is `hidden` after compression, `size` is the payload's bytes, and `counts` has
        each token's weight. A low-rank codec also accumulates `hidden` for its next basis update.
        """
        if layer in self._owned_bases:
            self._owned_bases[layer].observe(hidden, counts)
        errors = (decoded - hidden).norm(dim=1) / hidden.norm(dim=1).clamp_min(1e-30)
        error, rows = errors @ counts, counts.sum()
        sums = {"sent": size, "dense": hidden.nbytes, "error": error, "rows": rows}
        self._pending_stats += [(f"codec/{name}/{layer}", value) for name, value in sums.items()]

    def start_update(self) -> None:
        """Discard the pending compression statistics of an earlier update or a failed attempt."""
        self._pending_stats.clear()
        for basis in self._owned_bases.values():
            basis.discard_local()

    def finish_update(self) -> None:
        """Add the update's compression statistics to the step's totals. All ranks call this."""
        for name, value in self._pending_stats:
            self._stats[name] += float(value)
        for basis in self._owned_bases.values():
            basis.reduce_sketch(self._sum_over_stage)

    def metrics(self) -> Metrics:
        return dict(self._stats)

    def tensors(self) -> dict[str, Tensor]:
        result = {f"codec.{layer}.V": basis.sketch for layer, basis in self._owned_bases.items()}
        for layer, basis in self.bases.items():
            result |= {f"codec.{layer}.Q": basis.q, f"codec.{layer}.last": basis.last_refresh}
        return result

    def _refresh_basis(self, layer: int, basis: Basis) -> None:
        """Recompute the low-rank basis before `layer`, and send it to the stage that decodes."""
        dims = self._dims
        if layer in self._owned_bases:
            changed = basis.refresh()
            # All ranks take the first rank's Q, since machines may round the QR differently.
            first = dims is None or dims.is_first_in_stage
            basis.q.copy_(self._sum_over_stage(basis.q * first))
            self._stats["codec/q_refreshes"] += first and changed
        if dims and layer not in self._downstream:
            Exchange(dims.channels.outgoing["forward"].prepare_send(as_bytes(basis.q))).wait()
        elif dims and layer not in self._owned_bases:
            receive = dims.channels.incoming["forward"].prepare_receive(basis.q.nbytes)
            Exchange(receive).wait()
            basis.q.copy_(receive.tensor.view(torch.float32).view_as(basis.q))

    def _sum_over_stage(self, x: Tensor) -> Tensor:
        return self._dims.sum_over_stage(x) if self._dims else x


@dataclass(frozen=True)
class MicroBatchCodecs:
    """Creates one micro-batch's codec for each layer boundary.

    `samples` (the sample ids), `positions` and `counts` each have one entry per packed token.
    """

    state: CodecState
    step: int
    samples: list[int]
    positions: list[int]
    counts: list[float] | None
    """Each token's weight in the statistics and the basis. None outside a training pass."""

    def codec_at(self, layer: int, rows: slice) -> BoundaryCodec | None:
        """Return the codec for the boundary before `layer`, or None if it is not compressed.

        `rows` selects this rank's tokens. Rows past the micro-batch's last token are padding.
        """
        state = self.state
        if layer not in state.config.layers:
            return None

        def local_rows(column: list[Any], dtype: torch.dtype) -> Tensor:
            values = torch.tensor(column[rows], dtype=dtype)
            return copy_to_device(padded(values, 0, rows.stop - rows.start), state.device)

        ids = (local_rows(column, torch.long) for column in (self.samples, self.positions))
        key = RandomStreamKey(state.seed, layer, self.step, *ids)
        q = state.bases[layer].q if state.bases else None
        codec = make_boundary_codec(state.config, key, state.width, q)
        if self.counts is None:
            return codec
        counts = local_rows(self.counts, torch.float32)
        return _ObservedCodec(codec, partial(state.observe, layer, counts=counts))

    @contextmanager
    def between_layers(self, module: PreTrainedModel, layers: range, rows: slice) -> Iterator[None]:
        """Return a context that compresses and decompresses hidden states between `layers`.

        It covers one forward pass, and uses forward pre-hooks. Those run outside a layer's
        `forward`, so activation checkpointing does not repeat the compression.
        """

        def pre_hook(codec: BoundaryCodec, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return _SimulatedBoundary.apply(args[0][0].float(), codec)[None], *args[1:]

        stack = hf_layers.layer_stack(module)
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
    """Encodes and decodes hidden states and their gradient, as if sent between pipeline stages."""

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
