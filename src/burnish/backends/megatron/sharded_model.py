"""Converts a rank's models to Megatron's, and checks that they give the same log-probs.

Each model is loaded in shards, as in the default backend. No rank ever holds a whole one.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from typing import get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.backends.megatron import model, weight_mapping
from burnish.backends.megatron.forward_backward import MegatronForwardBackward
from burnish.backends.megatron.optimizer import DdpModelChunks, MegatronOptimizer
from burnish.backends.megatron.settings import MegatronConfigs
from burnish.backends.megatron.weights import MegatronWeights
from burnish.checks import harness
from burnish.config.schema import Config
from burnish.distributed.micro_batch import MicroBatch
from burnish.distributed.parallel_dims import ParallelDims
from burnish.distributed.pipeline_transfer import Direction
from burnish.distributed.placement import ParameterPlacement, Placements
from burnish.errors import UserError
from burnish.learner.sharded_model import ResidentValues, ShardedPlacement, copy_without_weights
from burnish.memory.accounting import ParameterCounts
from burnish.model import hf_layers
from burnish.model.head import LogProbHead
from burnish.model.network import Kernels, Network
from burnish.model.prefix_tree import build_tree
from burnish.model.value_head import ValueHead
from burnish.model.weight_files import get_layer_index
from burnish.plugins.hook import Hook

log = logging.getLogger(__name__)

_FLOAT32_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-3, 0.1
"""The largest log-prob error allowed in float32 and in lower precision.

The error is relative to the log-probs' spread around their mean.
"""


class MegatronPlacement(ShardedPlacement):
    """Holds one learner rank's models as Megatron `GPTModel` chunks."""

    def __init__(
        self, config: Config, local_processes: int, dims: ParallelDims, recomputes: bool
    ) -> None:
        self._configs = configs = MegatronConfigs(config, dims.device)
        super().__init__(local_processes, model.init_process_groups(config, dims))
        self.recomputes, self._traffic = recomputes, Counter[Direction]()
        log.info(
            "The learner is Megatron-Core %s, with %s layers%s.",
            version("megatron-core"),
            "Transformer Engine's" if configs.use_te else "its local",
            " and its distributed optimizer" * configs.uses_distributed_optimizer,
        )

    def check(self, network: Network) -> None:
        """Do nothing. The check against `transformers` runs after the conversion to Megatron."""

    def count_saved_memory(self, network: Network) -> float:
        """Return 0, since `resident` counts all of Megatron's weights in the compute dtype."""
        return 0

    def resident(self, config: Config, policy: Network, counts: ParameterCounts) -> ResidentValues:
        """Count the float32 values that stay on this rank's device.

        A rank holds its whole model-parallel slice of the weights and of each trained model's
        gradients. Only master weights and optimizer state are sharded over data-parallel ranks.
        """
        module, offload, width = policy.module, self._layout.offload, policy.dtype.itemsize / 4
        pieces = self._meta_pieces(module, self._find_placements(module)).values()
        fraction = sum(piece.numel() for piece in pieces) / counts.policy
        states = (width < 1) + config.train.optimizer_states * (offload == "none")
        state_fraction = 1 / self.shards if self._configs.uses_distributed_optimizer else fraction
        trained = counts.trained * (1 + counts.has_critic)
        values = (counts.weights(config) * width + trained) * fraction
        values += trained * states * state_fraction
        # The output head is cast to float32 for scoring.
        head = next(module.get_input_embeddings().parameters()).numel() / self._layout.tensor
        cast = 2 * head * (width < 1)
        return ResidentValues(0 if offload == "parameters" else values, values + cast)

    def prepare_model(self, network: Network) -> MegatronForwardBackward:
        """Convert a frozen model, such as the reference model, to Megatron."""
        return self._convert(network, trained=False)[0]

    def prepare_trainable(
        self, config: Config, network: Network, optimizer_hook: Hook | None = None
    ) -> tuple[MegatronForwardBackward, MegatronOptimizer]:
        forward_backward, models = self._convert(network, trained=True)
        assert models
        optimizer = MegatronOptimizer(models, forward_backward.weights, self._layout.offload)
        return forward_backward, optimizer

    def pop_pipeline_bytes(self) -> dict[Direction, int]:
        taken = {direction: self._traffic.pop(direction, 0) for direction in get_args(Direction)}
        return taken if self._layout.pipeline > 1 else {}

    def _convert(
        self, network: Network, trained: bool
    ) -> tuple[MegatronForwardBackward, DdpModelChunks | None]:
        module, dims, configs = network.module, self.dims, self._configs
        has_value_head, config = isinstance(network.head, ValueHead), configs.transformer(module)
        chunks = list(model.build_chunks(config, module, dims, has_value_head))
        placements = self._find_placements(module)
        lengths = {name: len(x) for name, x in self._meta_pieces(module, placements).items()}
        mapping = weight_mapping.map_parameters(chunks, lengths)
        models = DdpModelChunks(chunks, configs) if trained else None

        skeleton = copy_without_weights(module, module, "meta")
        named = {n: placements[p] for n, p in module.named_parameters() if placements[p].stages}
        masters = models.masters if models else None
        weights = MegatronWeights(skeleton, named, dims, mapping, masters)
        shards = self._take_loaded_shards(module)
        for name, weight in module.named_parameters():
            if name not in shards:  # A value head was not read from files, so it is sharded here.
                shards[name] = self._local_shard(placements[weight], weight.data)
        weights.assign(shards)
        del shards  # Free the shards before the parity check runs.
        self._prepared[skeleton] = skeleton, weights
        shapes = Network(skeleton, LogProbHead(), False, network.dtype, runs_on=self.device)
        runnable = models.chunks if models else chunks
        forward_backward = MegatronForwardBackward(shapes, weights, dims, runnable, self._traffic)
        # A value head starts at zero, so a parity check on it would show nothing.
        if not has_value_head:
            # Transformer Engine does float32 matrix multiplication in TF32, which is not exact.
            exact = configs.dtype == torch.float32 and not configs.use_te
            _check_scores(network, forward_backward, exact)
            weights.pop_bytes_received()  # The check's traffic does not count toward a step.
        if self._layout.offload == "parameters":
            weights.enable_offload()
        return forward_backward, models

    def _meta_pieces(self, module: PreTrainedModel, placements: Placements) -> dict[str, Tensor]:
        """Return this rank's tensor- or expert-parallel slice of each weight, as a meta tensor."""
        named = {name: placements[weight] for name, weight in module.named_parameters()}
        return {n: x.local_piece(self.dims) for n, x in named.items() if self._is_on_this_stage(x)}

    def _find_placements(self, module: PreTrainedModel) -> Placements:
        """Compute where each parameter lives in Megatron's pipeline. All ranks must call this.

        An output layer that a value head has replaced is on no stage.
        """
        own_layers = model.local_layer_indices(self._configs.transformer(module))
        layers = self.dims.stages.gather_objects(own_layers)
        stage_of = {layer: stage for stage, indices in enumerate(layers) for layer in indices}
        placements: Placements = {}
        for name, weight in module.named_parameters(remove_duplicate=False):
            rule, layer = weight_mapping.find_rule(name), get_layer_index(name)
            stages = set(placements[weight].stages if weight in placements else ())
            if not (name == weight_mapping.HEAD and hasattr(module, "score")):
                end = 0 if name == weight_mapping.EMBEDDING else len(layers) - 1
                stages.add(end if layer is None else stage_of[layer])
            holders, routed = tuple(sorted(stages)), rule.join == "experts"
            placements[weight] = ParameterPlacement(
                weight.shape, weight.requires_grad, layer, holders, routed, rule.split_dim
            )
        return placements


@torch.no_grad()
@harness.in_full_precision()
def _check_scores(stock: Network, forward_backward: MegatronForwardBackward, exact: bool) -> None:
    """Raise `UserError` if Megatron and `transformers` (`stock`) give different log-probs.

    All ranks must call this. The weights of `stock` are placeholders, and are restored afterward.
    """
    tree = build_tree(harness.probe_sequences(stock.module), share=False)
    batch = MicroBatch(tree, list(range(len(tree.tokens))), tree.tokens[::-1])
    results = forward_backward.run_probe(batch)
    with _stream_weights(stock.module, iter(forward_backward.weights.gathered())):
        reference = replace(stock, dtype=torch.float32, kernels=Kernels())
        features = reference.features(tree)
        expected = reference.head.score(features, reference.ids(batch.targets), batch.distribution)
    # Subtract the mean log-prob. It is near -log(vocabulary size), and would hide any error.
    mean = expected.logprob.mean()
    errors = [harness.distance(x.logprob - mean, expected.logprob - mean) for x in results[:1]]
    # Only the last stage has scores, but all ranks must fail together.
    worst = torch.tensor([*chain(*forward_backward.world.gather_objects(errors))]).max().item()
    tolerance = _FLOAT32_TOLERANCE if exact else _LOW_PRECISION_TOLERANCE
    compare = partial(harness.require_small_error, "log-probs on a probe", worst, tolerance)
    if why := harness.find_failure(compare):
        raise UserError(
            f"Megatron's model differs from that of `transformers`: {why}. Remove any entry of "
            "`train.backend_options` that changes what it computes, or use train.backend=torch."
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
        for layer in hf_layers.layer_stack(module):
            stack.enter_context(layer.register_forward_hook(drop))
        yield
    # Exhaust the iterator, so that it can offload the weights again.
    for _ in weights:
        pass
