"""A pass through some of a model's layers, with this rank's pieces of them and its tokens."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from burnish.distributed import context_parallel, expert_parallel, tensor_parallel, vocab_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.micro_batch import MicroBatch
from burnish.distributed.parallel_dims import ParallelDims
from burnish.model import hf_internals, layer_ranges
from burnish.model.attention_interface import AttentionLayout
from burnish.model.network import Network, watching
from burnish.model.prefix_tree import PrefixTree


def connect(network: Network, grid: ParallelDims) -> Network:
    """Let its modules work on pieces of their weights. This changes them in place."""
    module, head = network.module, network.head
    if grid.tensor.size > 1:
        tensor_parallel.connect(module, grid.tensor, grid.layout.sequence)
        head = vocab_parallel.connect(module, head, grid.tensor)
    if grid.tensor.size > 1 or grid.expert.size > 1:
        expert_parallel.connect(
            module, grid.expert, ParallelAxis() if grid.layout.sequence else grid.tensor
        )
    return replace(network, head=head)


@dataclass(frozen=True)
class PipelineStage:
    grid: ParallelDims

    def rows(self, tree: PrefixTree) -> slice:
        """The tokens whose hidden states this rank has between layers. Some may be padding."""
        outer, inner = self.grid.context, self.grid.sequence
        each = -(-len(tree.tokens) // (outer.size * inner.size))
        first = each * (outer.index * inner.size + inner.index)
        return slice(first, first + each)

    def run(self, network: Network, batch: MicroBatch, layers: range, hidden: Tensor | None) -> Any:
        """`hidden` enters `layers`, unless they are the first. Gives what leaves them, both [rows,
        width], or if they are the last, the scores."""
        module, outer, inner = network.module, self.grid.context, self.grid.sequence
        tree = context_parallel.pad_tree(batch.tree, outer.size * inner.size)
        whole = network.tree_layout(tree)
        layout: AttentionLayout = (
            context_parallel.Ulysses(whole, outer) if outer.size > 1 else whole
        )
        tokens, positions = (outer.own(x, 0) for x in (network.ids(tree.tokens), whole.positions))
        inputs = hf_internals.packed_inputs(tokens, positions, layout)
        if hidden is not None:
            inputs = layer_ranges.without_embedding(inputs, hidden)

        def enter(embedded: Tensor) -> Tensor:
            return inner.own(embedded, 1) if hidden is None else hidden[None]

        within = watching(batch.watch, self.rows(tree))
        running = hf_internals.running_layers(
            module, batch.recompute, network.kernels.compiled, within
        )
        coded = batch.coded(network, layers, self.rows(tree))
        with (
            network.computing(),
            running,
            coded,
            layer_ranges.starting_at(module, layers.start, enter),
        ):
            if layers.stop < len(hf_internals.layer_stack(module)):
                return layer_ranges.run_until(module, layers.stop, inputs)[0].float()
            features = inner.gather(hf_internals.run_to_head(module, network.head, inputs)[0][0], 0)
            sources, targets = network.ids(batch.sources), network.ids(batch.targets)
            return context_parallel.score(
                network.head, features, sources, targets, batch.distribution, outer
            )
