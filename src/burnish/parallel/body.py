"""A pass through some of a model's layers, with this rank's pieces of them and its tokens."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from burnish.model import adapter, spans
from burnish.model.layout import Layout
from burnish.model.network import Network, watching
from burnish.model.tree import Tree
from burnish.parallel import context, expert, tensor, vocabulary
from burnish.parallel.axes import Axis
from burnish.parallel.grid import Grid
from burnish.parallel.work import MicroBatch


def connect(network: Network, grid: Grid) -> Network:
    """Let its modules work on pieces of their weights. This changes them in place."""
    module, head = network.module, network.head
    if grid.tensor.size > 1:
        tensor.connect(module, grid.tensor, grid.layout.sequence)
        head = vocabulary.connect(module, head, grid.tensor)
    if grid.tensor.size > 1 or grid.expert.size > 1:
        expert.connect(module, grid.expert, Axis() if grid.layout.sequence else grid.tensor)
    return replace(network, head=head)


@dataclass(frozen=True)
class Body:
    grid: Grid

    def rows(self, tree: Tree) -> slice:
        """The tokens whose hidden states this rank has between layers. Some may be padding."""
        outer, inner = self.grid.context, self.grid.sequence
        each = -(-len(tree.tokens) // (outer.size * inner.size))
        first = each * (outer.index * inner.size + inner.index)
        return slice(first, first + each)

    def run(self, network: Network, batch: MicroBatch, layers: range, hidden: Tensor | None) -> Any:
        """`hidden` enters `layers`, unless they are the first. Gives what leaves them, both [rows,
        width], or if they are the last, the scores."""
        module, outer, inner = network.module, self.grid.context, self.grid.sequence
        tree = context.pad_tree(batch.tree, outer.size * inner.size)
        whole = network.tree_layout(tree)
        layout: Layout = context.Ulysses(whole, outer) if outer.size > 1 else whole
        tokens, positions = (outer.own(x, 0) for x in (network.ids(tree.tokens), whole.positions))
        inputs = adapter.packed_inputs(tokens, positions, layout)
        if hidden is not None:
            inputs = spans.without_embedding(inputs, hidden)

        def enter(embedded: Tensor) -> Tensor:
            return inner.own(embedded, 1) if hidden is None else hidden[None]

        within = watching(batch.watch, self.rows(tree))
        running = adapter.running_layers(module, batch.recompute, network.kernels.compiled, within)
        coded = batch.coded(network, layers, self.rows(tree))
        with network.computing(), running, coded, spans.starting_at(module, layers.start, enter):
            if layers.stop < len(adapter.layer_stack(module)):
                return spans.run_until(module, layers.stop, inputs)[0].float()
            features = inner.gather(adapter.run_to_head(module, network.head, inputs)[0][0], 0)
            sources, targets = network.ids(batch.sources), network.ids(batch.targets)
            return context.score(
                network.head, features, sources, targets, batch.distribution, outer
            )
