"""The check at start-up: a layout is used only if it gives the whole model's scores on a probe."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from burnish.checks.parity import TOLERANCE, distance, in_full_precision, probe_sequences
from burnish.distributed import pipeline_stage
from burnish.distributed.micro_batch import MicroBatch
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.placement import find_places
from burnish.distributed.weights import axes_of
from burnish.errors import UserError, first_line, is_shortage
from burnish.model import hf_internals
from burnish.model.network import Network
from burnish.model.prefix_tree import build_tree
from burnish.types import Scores


@torch.no_grad()
@in_full_precision()
def check_layout(whole: Network, spare: Network, grid: ParallelDims) -> None:
    """`spare` is a copy of `whole`, which this cuts up."""
    if why := next(_faults(whole, spare, grid), None):
        raise UserError(
            f"{type(whole.module).__name__} cannot be trained with {grid.layout.describe()}: "
            f"{why}. Use `parallel.data` alone."
        )


def _faults(whole: Network, spare: Network, grid: ParallelDims) -> Iterator[str]:
    if grid.layout.needs_shared_tier and not whole.shared:
        yield "that needs the shared tier"
    if grid.layout.needs_shared_tier and whole.head.weight is None:
        yield "its output layer is not a plain linear one"
    tree = build_tree(probe_sequences(whole.module), whole.shared)
    batch = MicroBatch(tree, list(range(len(tree.tokens))), tree.tokens[::-1])
    expected = batch.score(replace(whole, dtype=torch.float32))
    try:
        found = _score_in_pieces(replace(spare, dtype=torch.float32), batch, grid)
    except Exception as error:  # an architecture can fail to fit in any way at all
        if is_shortage(error):
            raise
        yield f"the probe raised {type(error).__name__} ({first_line(error)})"
    else:
        gap = max(distance(*pair) for pair in zip(found, expected, strict=True))
        if not gap <= TOLERANCE:
            yield f"its log-probs on a probe are off by {gap:.1e}"


def _score_in_pieces(network: Network, batch: MicroBatch, grid: ParallelDims) -> Scores:
    """Each stage checks a boundary on its own, after the first layer."""
    places = find_places(network.module, grid.layout.model_copy(update={"pipeline": 1}))
    network = pipeline_stage.connect(network, grid)
    for weight, place in places.items():
        weight.data = place.piece(weight.data, axes_of(place, grid)[0]).contiguous()
    if not grid.layout.needs_shared_tier:
        return batch.score(network)
    depth, hidden = len(hf_internals.layer_stack(network.module)), None
    if first := int(grid.stages.size > 1):
        hidden = pipeline_stage.PipelineStage(grid).run(network, batch, range(first), None)
    return pipeline_stage.PipelineStage(grid).run(network, batch, range(first, depth), hidden)
