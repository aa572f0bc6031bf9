"""Pipeline parallelism: a stage's layers, its forward pass, and the loop over its schedule.

The layers are split into chunks, and stage s holds chunks s, s + stages, and so on.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.config.scale import ParallelConfig
from burnish.distributed import context_parallel, expert_parallel, tensor_parallel
from burnish.distributed.collectives import ParallelAxis
from burnish.distributed.micro_batch import MicroBatch, MicroBatchLoss, detach_scores
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_schedule import Action, timetable, warmup_forwards
from burnish.distributed.pipeline_transfer import BoundaryCodec, Exchange
from burnish.model import hf_attention, hf_head, hf_layers
from burnish.model.network import Network
from burnish.model.prefix_tree import PrefixTree
from burnish.types import Scores


def partition_layers(layers: int, chunks: int) -> list[range]:
    """Split the layers into consecutive chunks of nearly equal size.

    Extra layers go to the middle chunks first, since the ends also hold the embedding and the head.
    """
    longer = [*range(1, chunks - 1), 0][: layers % chunks]
    sizes = (layers // chunks + (chunk in longer) for chunk in range(chunks))
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def stage_of_layers(layers: int, layout: ParallelConfig) -> list[int]:
    """Return the pipeline stage that holds each layer."""
    chunks = partition_layers(layers, layout.pipeline * layout.virtual_stages)
    return [number % layout.pipeline for number, chunk in enumerate(chunks) for _ in chunk]


def micro_batches_in_flight(layout: ParallelConfig, stage: int) -> int:
    """Return the most forward passes whose activations a stage holds at once."""
    return 1 + warmup_forwards(layout.pipeline, layout.virtual_stages, stage)


@dataclass(frozen=True)
class PipelineStage:
    """Runs this rank's layers in a forward pass, under tensor, context and expert parallelism.

    Without a pipeline, the one stage has all the layers.
    """

    dims: ParallelDims

    def connect(self, network: Network) -> Network:
        """Add the collectives of tensor and expert parallelism to the model, in place."""
        module, head, dims = network.module, network.head, self.dims
        if dims.tensor.size > 1:
            head = tensor_parallel.connect(module, head, dims.tensor, dims.layout.sequence)
        if dims.tensor.size > 1 or dims.expert.size > 1:
            replicas = ParallelAxis() if dims.layout.sequence else dims.tensor
            expert_parallel.connect(module, dims.expert, replicas)
        return replace(network, head=head)

    def local_rows(self, tree: PrefixTree) -> slice:
        """Return which of the tree's tokens this rank holds hidden states for between layers.

        Context and sequence parallelism pad the tokens and divide them evenly among the ranks, so
        the slice may include padding.
        """
        context, sequence = self.dims.context, self.dims.sequence
        per_rank = -(-len(tree.tokens) // (context.size * sequence.size))
        first = per_rank * (context.index * sequence.size + sequence.index)
        return slice(first, first + per_rank)

    def run(self, network: Network, batch: MicroBatch, layers: range, hidden: Tensor | None) -> Any:
        """Run a micro-batch through `layers`.

        `hidden` is their input, [rows, width], or None if they start at the embedding. Returns
        their output of the same shape, or the `Scores` if they include the last layer.
        """
        module, context, sequence = network.module, self.dims.context, self.dims.sequence
        tree = context_parallel.pad_tree(batch.tree, context.size * sequence.size)
        tree_layout, rows = network.tree_layout(tree), self.local_rows(tree)
        layout = context_parallel.Ulysses(tree_layout, context) if context.size > 1 else tree_layout
        tokens = context.local_chunk(network.ids(tree.tokens), 0)
        inputs = hf_attention.packed_inputs(
            tokens, context.local_chunk(tree_layout.positions, 0), layout
        )
        if hidden is not None:
            inputs = hf_layers.without_embedding(inputs, hidden)

        def first_input(embedded: Tensor) -> Tensor:
            return sequence.local_chunk(embedded, 1) if hidden is None else hidden[None]

        layer_scope = network.bind_mixers(
            tree, network.bind_layer_context(batch.layer_context, rows)
        )
        with (
            network.autocast_context(),
            hf_layers.running_layers(
                module, batch.recompute, network.kernels.compiled, layer_scope
            ),
            batch.between_layers(network, layers, rows),
            hf_layers.starting_at(module, layers.start, first_input),
        ):
            if layers.stop < len(hf_layers.layer_stack(module)):
                return hf_layers.run_until(module, layers.stop, inputs)[0].float()
            local_features = hf_head.run_to_head(module, network.head, inputs)[0][0]
            # The context ranks divide the head's work evenly, even if the first holds only prompt
            # tokens. All of them get all the scores, because a loss may depend on a whole response.
            sources = context.local_chunk(network.ids(batch.predictor_rows), 0)
            targets = context.local_chunk(network.ids(batch.targets), 0)
            features = context.gather(sequence.gather(local_features, 0), 0)
            features = features.index_select(0, sources)
            own = network.head.score(features, targets, batch.distribution)
            return Scores(*(context.gather(column, 0)[: len(batch.targets)] for column in own))


class Pipeline:
    """Runs micro-batches through this rank's stage, exchanging tensors with adjacent stages."""

    def __init__(
        self,
        dims: ParallelDims,
        chunks: Sequence[range],
        hidden_size: int,
        run_chunk: Callable[[MicroBatch, range, Tensor | None], Any],
        micro_batches: Sequence[MicroBatch],
    ) -> None:
        """`chunks` lists the layers of each virtual stage.

        `run_chunk(batch, layers, hidden)` runs one chunk forward, as `PipelineStage.run` does.
        """
        self._dims, self._chunks, self._hidden_size = dims, chunks, hidden_size
        self._run_chunk, self._batches = run_chunk, micro_batches
        self._scores: list[Scores] = []
        self._incoming: dict[Action, tuple[Exchange, Tensor]] = {}
        """Maps each pass whose input is being received to the exchange and its receive buffer."""
        # Both tables are keyed by (chunk, micro-batch index).
        self._codecs: dict[tuple[int, int], BoundaryCodec] = {}
        self._saved: dict[tuple[int, int], tuple[Tensor | None, Tensor]] = {}

    def run(self, loss_fn: MicroBatchLoss | None) -> list[Scores]:
        """Run this stage's schedule. The last stage returns each micro-batch's scores, detached."""
        stages, layout = self._dims.stages, self._dims.layout
        count, training = len(self._batches), torch.is_grad_enabled()
        ticks = timetable(stages.size, layout.virtual_stages, stages.index, count, training)
        actions = [tick.action for tick in ticks]
        if self._dims.device.type == "cpu":
            # In gloo, a pending receive does not block later operations, so it is safe to post each
            # receive one tick early. The transfer then overlaps with computation.
            actions.insert(0, None)
        pending: deque[Exchange] = deque()
        for action, receives in zip_longest(actions, (tick.receives for tick in ticks)):
            sends = self._run_action(action, loss_fn) if action else []
            pending.append(self._start_exchange(sends, receives or []))
            if len(pending) > micro_batches_in_flight(layout, 0):  # Free the oldest payloads.
                pending.popleft().wait()
        for exchange in pending:
            exchange.wait()
        return self._scores

    def _run_action(self, action: Action, loss_fn: MicroBatchLoss | None) -> list[dist.P2POp]:
        """Wait for a forward or backward pass's input, and run the pass.

        Returns the operation that sends its output to the next stage, if there is an output to
        send.
        """
        (direction, chunk, index), received, sends = action, None, []
        if codec := self._input_codec(action):
            exchange, payload = self._incoming.pop(action)
            exchange.wait()
            received = codec.decode(payload, direction)
        if direction == "forward":
            output = self._forward(chunk, index, received, loss_fn)
        else:
            output = self._backward(chunk, index, received)
        if codec := self._input_codec(action.neighbor(1)):
            assert output is not None
            payload = codec.encode(output.detach(), direction)
            sends.append(self._dims.channels.outgoing[direction].prepare_send(payload))
        if direction == "backward" or not torch.is_grad_enabled():
            self._codecs.pop((chunk, index), None)
            self._codecs.pop((chunk + 1, index), None)
        return sends

    def _start_exchange(self, sends: list[dist.P2POp], consumers: list[Action]) -> Exchange:
        """Start `sends` and the receives for the inputs of `consumers`, as one P2P batch."""
        receives = {}
        for action in consumers:
            codec = self._input_codec(action)
            channel = self._dims.channels.incoming[action.direction]
            assert codec
            receives[action] = channel.prepare_receive(codec.size(action.direction))
        exchange = Exchange(*sends, *receives.values())
        self._incoming |= {action: (exchange, x.tensor) for action, x in receives.items()}
        return exchange

    def _forward(
        self, chunk: int, index: int, hidden: Tensor | None, loss_fn: MicroBatchLoss | None
    ) -> Tensor | None:
        batch, training = self._batches[index], torch.is_grad_enabled()
        if hidden is not None:
            hidden.requires_grad_(training)
        output = self._run_chunk(batch, self._chunks[chunk], hidden)
        if chunk == len(self._chunks) - 1:  # The backward pass starts from the loss.
            self._scores.append(detach_scores(output))
            output = loss_fn(batch, output) if loss_fn else None
        if training:
            self._saved[chunk, index] = hidden, output
        return output

    def _backward(self, chunk: int, index: int, gradient: Tensor | None) -> Tensor | None:
        hidden, output = self._saved.pop((chunk, index))
        if output.requires_grad:  # Under LoRA, the first layers may have no adapter.
            output.backward(gradient)
        return None if hidden is None else hidden.grad

    def _input_codec(self, action: Action) -> BoundaryCodec | None:
        """Return the codec for the tensor that `action` receives from an adjacent stage.

        Returns None if it receives nothing, as in the first chunk's forward pass and the last
        chunk's backward pass.
        """
        chunk, index = action.chunk + (action.direction == "backward"), action.micro_batch
        if 0 < chunk < len(self._chunks) and (chunk, index) not in self._codecs:
            batch, layer = self._batches[index], self._chunks[chunk].start
            rows = PipelineStage(self._dims).local_rows(batch.tree)
            compressed = batch.boundary_hook.codec_at(layer, rows) if batch.boundary_hook else None
            plain = BoundaryCodec(rows.stop - rows.start, self._hidden_size)
            self._codecs[chunk, index] = compressed or plain
        return self._codecs.get((chunk, index))
