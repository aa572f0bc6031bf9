"""The check at start-up: Megatron's model must score a probe as the `transformers` one does.

No rank holds the second whole. Its layers get their weights from the first as they come to run.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.checks.parity import distance, in_full_precision, probe_sequences
from burnish.distributed.micro_batch import MicroBatch, MicroBatchSize
from burnish.errors import UserError
from burnish.learner.forward_backward import ForwardBackward
from burnish.model import hf_internals
from burnish.model.network import Kernels, Network
from burnish.model.prefix_tree import build_tree

_EXACT, _ROUNDED = 1e-3, 0.1
"""Of the log-probs' distance, relative to how they vary: in float32, and in anything less."""


@torch.no_grad()
@in_full_precision()
def check_scores(stock: Network, passes: ForwardBackward, exact: bool) -> None:
    """All ranks call this. The weights of `stock` are stand-ins, and are left as they were."""
    tree = build_tree(probe_sequences(stock.module), share=False)
    batch = MicroBatch(tree, list(range(len(tree.tokens))), tree.tokens[::-1])
    found = passes.run([batch] * len(passes.agree([MicroBatchSize(1, 1)])))
    with _streaming(stock.module, iter(passes.weights.gathered())):
        whole = replace(stock, dtype=torch.float32, kernels=Kernels())
        features = whole.features(tree)
        expected = whole.head.score(features, whole.ids(batch.targets), batch.distribution)
    level = expected.logprob.mean()  # it is near -log(vocabulary), and would hide any fault
    own = [distance(scores.logprob - level, expected.logprob - level) for scores in found[:1]]
    gaps = [gap for some in passes.world.everyone(own) for gap in some]
    if wrong := [gap for gap in gaps if not gap <= (_EXACT if exact else _ROUNDED)]:
        raise UserError(
            f"Megatron's log-probs on a probe are off by {wrong[0]:.1e} from those of "
            "`transformers`. Leave out any of `train.backend_options` that changes what the model "
            "computes, or use train.backend=torch."
        )


@contextmanager
def _streaming(module: PreTrainedModel, weights: Iterator[tuple[str, Tensor]]) -> Iterator[None]:
    parameters = dict(module.named_parameters())
    stand_ins, filled = {p: p.data for p in parameters.values()}, set[Tensor]()

    def fetch(owner: nn.Module, _: object) -> None:
        while not filled.issuperset(owner.parameters(recurse=False)):
            name, values = next(weights)
            parameters[name].data = values
            filled.add(parameters[name])

    def drop(owner: nn.Module, *_: object) -> None:
        for parameter in owner.parameters():
            parameter.data = stand_ins[parameter]

    with ExitStack() as stack:
        stack.callback(drop, module)
        for owner in module.modules():
            stack.enter_context(owner.register_forward_pre_hook(fetch))
        for layer in hf_internals.layer_stack(module):
            stack.enter_context(layer.register_forward_hook(drop))
        yield
    for _ in weights:  # to its end, which may put them away
        pass
