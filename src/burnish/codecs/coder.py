"""The codec state of one model on one rank: low-rank bases, and statistics for the metrics."""

from collections import defaultdict

import torch
from torch import Tensor

from burnish.codecs.basis import Basis
from burnish.codecs.factory import make_boundary_codec
from burnish.codecs.random_stream import RandomStreamKey
from burnish.config.codec import CodecConfig
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_schedule import stage_of_layers
from burnish.distributed.pipeline_transfer import BoundaryCodec, as_bytes
from burnish.types import Metrics

CodecStats = dict[str, float]
"""Sums over training passes, keyed by `quantity/layer`. They can be added across ranks."""


class CodecState:
    """What one model's codecs keep between passes on one rank: bases and statistics.

    A boundary is identified by the layer that follows it. For a low-rank codec, the rank before
    the boundary computes the basis Q and sends it to the rank after.
    """

    def __init__(
        self,
        config: CodecConfig,
        seed: int,
        shape: tuple[int, int],
        device: torch.device,
        dims: ParallelDims | None = None,
    ) -> None:
        """`shape` is the model's number of layers and its hidden size."""
        self.config, self.seed, self.device, self._dims = config, seed, device, dims
        depth, self._width = shape
        stages = stage_of_layers(depth, dims.layout) if dims else [0] * depth
        this_stage = dims.stages.index if dims else 0
        self._upstream = [n for n in config.layers if stages[n - 1] == this_stage]
        self._downstream = [n for n in config.layers if stages[n] == this_stage]
        held = sorted({*self._upstream, *self._downstream}) if config.low_rank else []
        self._bases = {n: Basis(seed, n, self._width, config.rank, device) for n in held}
        self._owned_bases = {n: basis for n, basis in self._bases.items() if n in self._upstream}
        self._pending_stats: list[tuple[str, Tensor | float]] = []
        self._stats: CodecStats = defaultdict(float)

    def make_codec(self, key: RandomStreamKey) -> BoundaryCodec:
        """Create the codec for the tokens and the boundary that `key` names."""
        q = self._bases[key.layer].q if self._bases else None
        return make_boundary_codec(self.config, key, self._width, q)

    def begin_step(self, step: int) -> None:
        """Refresh the bases that are due, which then stay fixed for the step. All ranks call it."""
        self._stats.clear()
        for layer, basis in self._bases.items():
            if step - basis.last_refresh.item() >= self.config.q_cadence:
                basis.last_refresh.fill_(step)
                self._refresh_basis(layer, basis)

    def observe(
        self, layer: int, hidden: Tensor, decoded: Tensor, size: int, counts: Tensor
    ) -> None:
        """Record that a training pass sent `hidden` in `size` bytes. `counts` weight its rows."""
        if layer in self._owned_bases:
            self._owned_bases[layer].observe(hidden, counts)
        errors = (decoded - hidden).norm(dim=1) / hidden.norm(dim=1).clamp_min(1e-30)
        result = {
            "sent": size,
            "dense": hidden.nbytes,
            "error": errors @ counts,
            "rows": counts.sum(),
        }
        self._pending_stats += [(f"{name}/{layer}", value) for name, value in result.items()]

    def start_update(self) -> None:
        """Discard what an earlier update, or a failed attempt at this one, observed."""
        self._pending_stats.clear()
        for basis in self._owned_bases.values():
            basis.discard_local()

    def finish_update(self) -> None:
        """Add the update's observations to the statistics and the bases. All ranks call this."""
        for name, value in self._pending_stats:
            self._stats[name] += float(value)
        for basis in self._owned_bases.values():
            basis.reduce_sketch(self._sum_over_stage)

    def step_stats(self) -> CodecStats:
        """Return the statistics of the current step so far."""
        return self._stats

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors to checkpoint. They are not copies, so they can be loaded into."""
        result = {f"codec.{layer}.V": basis.sketch for layer, basis in self._owned_bases.items()}
        for layer, basis in self._bases.items():
            result |= {f"codec.{layer}.Q": basis.q, f"codec.{layer}.last": basis.last_refresh}
        return result

    def _refresh_basis(self, layer: int, basis: Basis) -> None:
        """Compute a new Q before the boundary, and send it across if that is another stage."""
        dims = self._dims
        if layer in self._owned_bases:
            changed = basis.refresh()
            # All ranks take the first rank's Q, since machines may round the QR differently.
            first = dims is None or dims.first_of_stage
            basis.q.copy_(self._sum_over_stage(basis.q * first))
            self._stats["refreshes"] += first and changed
        if dims and layer not in self._downstream:
            dims.edges.outgoing["forward"].send(as_bytes(basis.q))
            dims.edges.outgoing["forward"].flush()
        elif dims and layer not in self._owned_bases:
            wait = dims.edges.incoming["forward"].start_receive(basis.q.nbytes)
            basis.q.copy_(wait().view(torch.float32).view_as(basis.q))

    def _sum_over_stage(self, x: Tensor) -> Tensor:
        return self._dims.sum_over_stage(x) if self._dims else x


def codec_metrics(config: CodecConfig, stats: CodecStats) -> Metrics:
    """Turn a step's statistics into the `codec/` metrics."""
    result: Metrics = {}
    for layer in config.layers:
        if rows := stats.get(f"rows/{layer}"):
            result[f"codec/kept/{layer}"] = stats[f"sent/{layer}"] / stats[f"dense/{layer}"]
            result[f"codec/error/{layer}"] = stats[f"error/{layer}"] / rows
    if config.low_rank:
        result["codec/q_refreshes"] = int(stats.get("refreshes", 0))
    return result
