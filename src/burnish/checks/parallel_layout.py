"""The layout check: model parallelism is used only if it reproduces the unsharded log-probs."""

from dataclasses import replace

import torch

from burnish.checks.harness import (
    distance,
    find_failure,
    in_full_precision,
    probe_sequences,
    require_small_error,
)
from burnish.distributed.micro_batch import MicroBatch
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_parallel import PipelineStage
from burnish.distributed.placement import find_placements
from burnish.errors import UserError
from burnish.model import hf_layers
from burnish.model.network import Network
from burnish.model.prefix_tree import build_tree
from burnish.types import Scores


@torch.no_grad()
@in_full_precision()
def check_layout(reference: Network, spare: Network, dims: ParallelDims) -> None:
    """Raise `UserError` unless the model gives the same scores when it is sharded over `dims`.

    All ranks must call this. `spare` is a copy of the unsharded `reference`, and is sharded in
    place.
    """
    if why := _find_fault(reference, spare, dims):
        name = type(reference.module).__name__
        raise UserError(
            f"{name} cannot be trained with {dims.layout.describe()}: "
            f"{why}. Use `parallel.data` alone."
        )


def _find_fault(reference: Network, spare: Network, dims: ParallelDims) -> str | None:
    if dims.layout.needs_packed_path and not reference.can_split_layers:
        return "that needs model.tier=shared"
    if dims.layout.needs_packed_path and reference.head.weight is None:
        return "its output layer is not a plain linear one"
    tree = build_tree(probe_sequences(reference.module), reference.packs_sequences)
    batch = MicroBatch(tree, list(range(len(tree.tokens))), tree.tokens[::-1])
    expected = batch.score(replace(reference, dtype=torch.float32))

    def compare() -> None:
        actual = _score_sharded(replace(spare, dtype=torch.float32), batch, dims)
        require_small_error("log-probs on a probe", distance(actual.logprob, expected.logprob))
        require_small_error("entropies on a probe", distance(actual.entropy, expected.entropy))

    return find_failure(compare)


def _score_sharded(network: Network, batch: MicroBatch, dims: ParallelDims) -> Scores:
    """Shard `network` in place and score `batch`.

    With pipeline parallelism, each rank runs all layers itself. It splits the pass after the first
    layer, to test what crosses a stage boundary.
    """
    placements = find_placements(network.module, dims.layout.model_copy(update={"pipeline": 1}))
    network = PipelineStage(dims).connect(network)
    for weight, placement in placements.items():
        weight.data = placement.local_piece(dims, weight.data).contiguous()
    if not dims.layout.needs_packed_path:
        return batch.score(network)
    depth, hidden = len(hf_layers.layer_stack(network.module)), None
    if first := int(dims.stages.size > 1):
        hidden = PipelineStage(dims).run(network, batch, range(first), None)
    return PipelineStage(dims).run(network, batch, range(first, depth), hidden)
