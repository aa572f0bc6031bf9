"""A start-up check that Megatron's model gives the same log-probs as the `transformers` model.

No rank holds the whole `transformers` model. Each of its layers gets its weights from Megatron's
model just before it runs.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.checks.harness import distance, in_full_precision, probe_sequences
from burnish.distributed.micro_batch import MicroBatch, MicroBatchSize
from burnish.errors import UserError
from burnish.learner.forward_backward import ForwardBackward
from burnish.model import hf_internals
from burnish.model.network import Kernels, Network
from burnish.model.prefix_tree import build_tree

_FLOAT32_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-3, 0.1
"""Limits on the log-prob error relative to the log-probs' spread: in float32, and below it."""


@torch.no_grad()
@in_full_precision()
def check_scores(stock: Network, forward_backward: ForwardBackward, exact: bool) -> None:
    """Score a probe input with both models, and raise `UserError` if they disagree.

    All ranks must call this. The weights of `stock` are placeholders, and are restored afterward.
    """
    tree = build_tree(probe_sequences(stock.module), share=False)
    batch = MicroBatch(tree, list(range(len(tree.tokens))), tree.tokens[::-1])
    count = len(forward_backward.align_sizes([MicroBatchSize(1, 1)]))
    results = forward_backward.run([batch] * count)
    with _stream_weights(stock.module, iter(forward_backward.weights.gathered())):
        reference = replace(stock, dtype=torch.float32, kernels=Kernels())
        features = reference.features(tree)
        expected = reference.head.score(features, reference.ids(batch.targets), batch.distribution)
    # Subtract the mean log-prob. It is near -log(vocabulary size), and would hide any error.
    mean = expected.logprob.mean()
    local_errors = [distance(x.logprob - mean, expected.logprob - mean) for x in results[:1]]
    errors = chain.from_iterable(forward_backward.world.gather_objects(local_errors))
    tolerance = _FLOAT32_TOLERANCE if exact else _LOW_PRECISION_TOLERANCE
    if wrong := [error for error in errors if not error <= tolerance]:
        raise UserError(
            f"Megatron's log-probs on a probe are off by {wrong[0]:.1e} from those of "
            "`transformers`. Remove any entry of `train.backend_options` that changes what the "
            "model computes, or use train.backend=torch."
        )


@contextmanager
def _stream_weights(
    module: PreTrainedModel, weights: Iterator[tuple[str, Tensor]]
) -> Iterator[None]:
    """Fill each layer from `weights` just before it runs, and release it afterward."""
    parameters = dict(module.named_parameters())
    placeholders, filled = {p: p.data for p in parameters.values()}, set[Tensor]()

    def fetch(owner: nn.Module, _: object) -> None:
        while not filled.issuperset(owner.parameters(recurse=False)):
            name, values = next(weights)
            parameters[name].data = values
            filled.add(parameters[name])

    def drop(owner: nn.Module, *_: object) -> None:
        for parameter in owner.parameters():
            parameter.data = placeholders[parameter]

    with ExitStack() as stack:
        stack.callback(drop, module)
        for owner in module.modules():
            stack.enter_context(owner.register_forward_pre_hook(fetch))
        for layer in hf_internals.layer_stack(module):
            stack.enter_context(layer.register_forward_hook(drop))
        yield
    # Exhaust the iterator, so that it can offload the weights again.
    for _ in weights:
        pass
