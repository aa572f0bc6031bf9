"""The check at start-up: a layout is used only if it gives the whole model's scores on a probe."""

from dataclasses import replace

import torch

from burnish.checks.harness import (
    distance,
    find_failure,
    in_full_precision,
    probe_sequences,
    require_small_error,
)
from burnish.distributed import pipeline_stage
from burnish.distributed.micro_batch import MicroBatch
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.placement import find_places
from burnish.distributed.weights import axes_of
from burnish.errors import UserError
from burnish.model import hf_internals
from burnish.model.network import Network
from burnish.model.prefix_tree import build_tree
from burnish.types import Scores


@torch.no_grad()
@in_full_precision()
def check_layout(whole: Network, spare: Network, grid: ParallelDims) -> None:
    """`spare` is a copy of `whole`, which this cuts up."""
    if why := _find_fault(whole, spare, grid):
        raise UserError(
            f"{type(whole.module).__name__} cannot be trained with {grid.layout.describe()}: "
            f"{why}. Use `parallel.data` alone."
        )


def _find_fault(whole: Network, spare: Network, grid: ParallelDims) -> str | None:
    if grid.layout.needs_shared_tier and not whole.shared:
        return "that needs the shared tier"
    if grid.layout.needs_shared_tier and whole.head.weight is None:
        return "its output layer is not a plain linear one"
    tree = build_tree(probe_sequences(whole.module), whole.shared)
    batch = MicroBatch(tree, list(range(len(tree.tokens))), tree.tokens[::-1])
    expected = batch.score(replace(whole, dtype=torch.float32))

    def compare() -> None:
        found = _score_in_pieces(replace(spare, dtype=torch.float32), batch, grid)
        error = max(distance(*pair) for pair in zip(found, expected, strict=True))
        require_small_error("log-probs on a probe", error)

    return find_failure(compare)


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
