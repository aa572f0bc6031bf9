"""Forward and backward passes through Megatron's schedules, with Burnish's log-prob head.

Two effects change the gradient's scale, and `loss_scale` cancels both. First, the head's
collectives sum the gradients of all ranks that compute the same loss (see
`distributed/collectives.py`). Second, Megatron averages the gradient over micro-batches, and over
data- and context-parallel ranks.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import unwrap_model
from torch import Tensor

from burnish.backends.megatron.packing import PackedSequences, pack
from burnish.backends.megatron.weights import MegatronWeights
from burnish.distributed.micro_batch import MicroBatch, MicroBatchLoss, detach_scores
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_transfer import Direction
from burnish.distributed.tensor_parallel import VocabParallelHead
from burnish.learner.forward_backward import ParallelForwardBackward
from burnish.model.head import LogProbHead
from burnish.model.network import Network
from burnish.model.value_head import ValueHead
from burnish.types import Scores

_QUANTIZED_ROW_MULTIPLE = 32
"""FP8 and FP4 matrix multiplications need a number of rows that is a multiple of this."""


class MegatronForwardBackward(ParallelForwardBackward):
    """Runs micro-batches with Megatron's schedule function, which also calls `backward`."""

    weights: MegatronWeights

    def __init__(
        self,
        network: Network,
        weights: MegatronWeights,
        dims: ParallelDims,
        chunks: Sequence[Any],
        traffic: Counter[Direction],
    ) -> None:
        """`chunks` are the Megatron models to run, one for each of this rank's virtual stages.

        `network` is the matching `transformers` model, without weights. The number of bytes sent to
        other pipeline stages is added to `traffic`.
        """
        super().__init__(network, weights, dims)
        self._chunks, self._config, self._traffic = list(chunks), chunks[0].config, traffic
        self._embedding: Any = network.module.get_input_embeddings()
        self._may_recompute = self._config.recompute_granularity is None

    def run(
        self, micro_batches: Iterable[MicroBatch], loss_fn: MicroBatchLoss | None = None
    ) -> list[Scores]:
        batches, config = list(micro_batches), self._config
        if not batches:
            return []
        multiple = self._dims.tensor.size if config.sequence_parallel else 1
        multiple *= _QUANTIZED_ROW_MULTIPLE if config.fp8 or config.fp4 else 1
        work = [(batch, pack(batch.tree, self._dims.context, multiple)) for batch in batches]
        self.loss_scale = len(work) * self._dims.layout.data / self._dims.layout.tensor
        results: list[Scores] = []
        with self.weights.offloader.using():
            get_forward_backward_func()(
                forward_step_func=partial(self._forward_step, loss_fn, results),
                data_iterator=[iter(work) for _ in self._chunks],
                model=self._chunks,
                num_microbatches=len(work),
                seq_length=max(packed.bounds[-1] for _, packed in work),
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
            )
        return results

    def _forward_step(
        self,
        loss_fn: MicroBatchLoss | None,
        results: list[Scores],
        work: Iterator[tuple[MicroBatch, PackedSequences]],
        chunk: Any,
    ) -> tuple[Tensor, Callable[[Tensor], Any]]:
        """Megatron's `forward_step_func`: returns a chunk's hidden states and a loss function.

        Megatron calls the loss function on the last stage, where it also appends the micro-batch's
        scores to `results`.
        """
        (batch, packed), model, config = next(work), unwrap_model(chunk), self._config
        if self._may_recompute:
            config.recompute_granularity = "full" if batch.recompute else None
        tokens, positions = (self.network.ids([x]) for x in (packed.tokens, packed.positions))
        bounds = self.network.ids(packed.bounds).int()
        max_length = max(stop - start for start, stop in pairwise(packed.bounds))
        lengths = PackedSeqParams("thd", bounds, bounds, bounds, bounds, max_length, max_length)
        hidden = chunk(
            tokens,
            positions,
            None,
            decoder_input=self._embed(model, tokens, positions) if model.pre_process else None,
            packed_seq_params=lengths,
            output_processor=lambda hidden_states, **_: hidden_states,
        )
        sends_gradient = hidden.requires_grad and not model.pre_process
        self._traffic["forward"] += hidden.nbytes * (not model.post_process)
        self._traffic["backward"] += hidden.nbytes * sends_gradient

        def compute_loss(output: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
            """Return the loss in Megatron's form: a sum, the count to divide it by, and metrics."""
            scores = self._score_rows(model, batch, packed, output)
            results.append(detach_scores(scores))
            loss = loss_fn(batch, scores) if loss_fn else output.new_zeros(())
            return loss, torch.ones((), dtype=torch.int, device=output.device), {}

        return hidden, compute_loss

    def _embed(self, model: Any, tokens: Tensor, positions: Tensor) -> Tensor:
        """Embed the tokens. As in `transformers`, the padding token's row gets no gradient."""
        hidden, pad = model.embedding(tokens, positions), self._embedding.padding_idx
        if pad is None:
            return hidden
        own = (
            self._dims.tensor.local_chunk(tokens[0], 0)
            if self._config.sequence_parallel
            else tokens[0]
        )
        return torch.where((own == pad)[:, None, None], hidden.detach(), hidden)

    def _score_rows(
        self, model: Any, batch: MicroBatch, packed: PackedSequences, hidden: Tensor
    ) -> Scores:
        """Compute the micro-batch's log-probs and entropies from the last layer's hidden states.

        Each context-parallel rank scores its own tokens. All ranks then receive all scores, since
        a loss may need those of a whole example.
        """
        if self._config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        ids, count = self.network.ids, len(batch.predictor_rows)
        own = [n for n, source in enumerate(batch.predictor_rows) if source in packed.rows]
        # Score one dummy token too, so that a rank without scored tokens has a backward pass.
        rows = ids([*(packed.rows[batch.predictor_rows[n]] for n in own), 0])
        targets = ids([*(batch.targets[n] for n in own), 0])
        with self.network.autocast_context():
            features = hidden[:, 0].index_select(0, rows).float()
            scores = torch.stack(self._head(model).score(features, targets, batch.distribution))
        scattered = scores.new_zeros(2, count + 1).index_copy(1, ids([*own, count]), scores)
        return Scores(*self._dims.context.sum(scattered)[:, :count])

    def _head(self, model: Any) -> LogProbHead:
        if layer := getattr(model, "score", None):
            replicate = tensor_parallel.copy_to_tensor_model_parallel_region
            return ValueHead(*(replicate(weight).float() for weight in layer.parameters()))
        tied = model.share_embeddings_and_output_weights
        weight = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
        axis, total = self._dims.tensor, self._embedding.num_embeddings
        if axis.size == 1:
            return LogProbHead(weight.float())
        own = axis.chunk(total)  # Megatron pads the vocabulary beyond this.
        return VocabParallelHead(weight[: own.stop - own.start].float(), axis=axis, total=total)
