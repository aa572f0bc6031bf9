"""What a model's coded boundaries keep from one pass to the next, on one rank."""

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
"""Sums over training passes, named `what/boundary`. Those of ranks add up."""


class CodecState:
    """A boundary is named by the layer that it comes before. Its upstream end makes Q."""

    def __init__(
        self,
        config: CodecConfig,
        seed: int,
        shape: tuple[int, int],
        device: torch.device,
        grid: ParallelDims | None = None,
    ) -> None:
        """`shape` is the model's depth and width."""
        self.config, self.seed, self.device, self._grid = config, seed, device, grid
        depth, self._width = shape
        stages = stage_of_layers(depth, grid.layout) if grid else [0] * depth
        own = grid.stages.index if grid else 0
        self._upstream = [n for n in config.layers if stages[n - 1] == own]
        self._downstream = [n for n in config.layers if stages[n] == own]
        held = sorted({*self._upstream, *self._downstream}) if config.low_rank else []
        self._bases = {n: Basis(seed, n, self._width, config.rank, device) for n in held}
        self._making = {n: basis for n, basis in self._bases.items() if n in self._upstream}
        self._seen: list[tuple[str, Tensor | float]] = []
        self._tally: CodecStats = defaultdict(float)

    def crossing(self, key: RandomStreamKey) -> BoundaryCodec:
        q = self._bases[key.layer].q if self._bases else None
        return make_boundary_codec(self.config, key, self._width, q)

    def begin(self, step: int) -> None:
        """Before a step's first pass, on all ranks. Q then stays as it is for the whole step."""
        self._tally.clear()
        for layer, basis in self._bases.items():
            if step - basis.last.item() >= self.config.q_cadence:
                basis.last.fill_(step)
                self._renew(layer, basis)

    def observe(
        self, layer: int, hidden: Tensor, rebuilt: Tensor, size: int, counts: Tensor
    ) -> None:
        """A training pass has sent `hidden` in `size` bytes. `counts` weigh its rows."""
        if layer in self._making:
            self._making[layer].observe(hidden, counts)
        errors = (rebuilt - hidden).norm(dim=1) / hidden.norm(dim=1).clamp_min(1e-30)
        found = {
            "sent": size,
            "dense": hidden.nbytes,
            "error": errors @ counts,
            "rows": counts.sum(),
        }
        self._seen += [(f"{name}/{layer}", value) for name, value in found.items()]

    def start_update(self) -> None:
        self._seen.clear()
        for basis in self._making.values():
            basis.forget()

    def finish_update(self) -> None:
        """On all ranks."""
        for name, value in self._seen:
            self._tally[name] += float(value)
        for basis in self._making.values():
            basis.collect(self._over_stage)

    def tally(self) -> CodecStats:
        """Of the step so far."""
        return self._tally

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds, in the same memory."""
        found = {f"codec.{layer}.V": basis.sketch for layer, basis in self._making.items()}
        for layer, basis in self._bases.items():
            found |= {f"codec.{layer}.Q": basis.q, f"codec.{layer}.last": basis.last}
        return found

    def _renew(self, layer: int, basis: Basis) -> None:
        grid = self._grid
        if layer in self._making:
            changed = basis.refresh()
            # One rank's Q is everyone's: two machines might round the factorisation differently.
            first = grid is None or grid.first_of_stage
            basis.q.copy_(self._over_stage(basis.q * first))
            self._tally["refreshes"] += first and changed
        if grid and layer not in self._downstream:
            grid.edges.leaving["forward"].send(as_bytes(basis.q))
            grid.edges.leaving["forward"].flush()
        elif grid and layer not in self._making:
            arrival = grid.edges.arriving["forward"].expect(basis.q.nbytes)
            basis.q.copy_(arrival().view(torch.float32).view_as(basis.q))

    def _over_stage(self, x: Tensor) -> Tensor:
        return self._grid.sum_over_stage(x) if self._grid else x


def codec_metrics(config: CodecConfig, tally: CodecStats) -> Metrics:
    found: Metrics = {}
    for layer in config.layers:
        if rows := tally.get(f"rows/{layer}"):
            found[f"codec/kept/{layer}"] = tally[f"sent/{layer}"] / tally[f"dense/{layer}"]
            found[f"codec/error/{layer}"] = tally[f"error/{layer}"] / rows
    if config.low_rank:
        found["codec/q_refreshes"] = int(tally.get("refreshes", 0))
    return found
