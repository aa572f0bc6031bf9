"""`Network`: a loaded model with its log-prob head and kernels, and its forward pass.

A network runs on one of two paths, which the setting `model.tier` calls tiers. The packed path
("shared") runs a whole prefix tree as one row, with our attention and KV cache. The plain tier runs
the stock forward pass on one sequence at a time. `checks/parity.py` chooses between them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.errors import UserError
from burnish.images import has_images, plain_ids
from burnish.model import hf_attention, hf_head, hf_layers, hf_weights, matmul
from burnish.model.attention import AttentionLayout, TreeLayout
from burnish.model.cuda_graphs import Capture
from burnish.model.device import copy_to_device, int64_tensor
from burnish.model.frozen_layers import HalfLinear
from burnish.model.head import HeadLookup, LogProbHead
from burnish.model.hf_config import rope_switch_length
from burnish.model.hf_layers import Forwards
from burnish.model.image_encoder import ImageEncoder
from burnish.model.image_inputs import ImageInputs, ImageRun, find_tree_runs
from burnish.model.kv_cache import TokenSpan
from burnish.model.matmul import PackedMatmul
from burnish.model.mixers import find_mixers
from burnish.model.paged_attention import PagedLayout
from burnish.model.prefix_tree import PrefixTree
from burnish.model.tree_mixers import TreeMixerLayout
from burnish.types import Metrics

LayerContext = Callable[[nn.Module, slice], AbstractContextManager[object]]
"""Returns the context to run a decoder layer in, given it and its slice of the packed tokens."""
RowSampler = Callable[[Tensor, Tensor | None, int], tuple[Tensor, Tensor]]
"""A function that samples a token from each row of logits, and returns the tokens and their
log-probs. It has the signature of `sample_rows` in `inference/sampling.py`."""
FusedDecoder = Callable[[Tensor, Any], Tensor]
"""Maps a pass's tokens and its `PagedLayout` to the head's input, [tokens, hidden]."""


class FusedModel(NamedTuple):
    """A model's fused kernels for decoding."""

    layers: Forwards
    """A replacement for the `forward` of each decoder layer that can be fused."""
    decoder: FusedDecoder | None = None
    """A replacement for the whole forward pass, if all of it can be fused."""


@dataclass(frozen=True)
class Kernels:
    """The implementations that a network uses for attention, matmuls and decoding.

    The defaults are plain PyTorch. `checks/kernels.py` compares faster ones with them.
    """

    tree_layout: type[TreeLayout] = TreeLayout
    paged_layout: type[PagedLayout] = PagedLayout
    prepack: Callable[[Tensor, Tensor | None], PackedMatmul] = matmul.prepack
    """Prepacks a weight and a bias into a matmul, for decoding on a CPU."""
    prepack_dtype: torch.dtype = torch.float32
    """Decoding prepacks the weights only if this is the compute dtype."""
    fuse: Callable[[PreTrainedModel, Mapping[nn.Linear, PackedMatmul]], FusedModel] | None = None
    """Builds fused replacements for whole decoder layers from the prepacked matmuls."""
    sample_rows: RowSampler | None = None
    """Samples tokens from logits. If None, PyTorch does."""
    project_rows: matmul.RowProjection = matmul.project_rows
    """Gathers rows of the activation cache, and multiplies them by a few vectors. The cache uses
    those products to verify the rows."""
    fuse_parts: Callable[[nn.Module], Forwards] | None = None
    """Builds differentiable fused replacements for the submodules of one decoder layer."""
    capture: Callable[[], Capture] | None = None
    """Creates the recorder of CUDA graphs. If None, decoding runs eagerly."""
    compiled: bool = False
    """Whether the decoder layers go through `torch.compile`."""


class PassHook:
    """Callbacks that let a feature pass data from sampling to training. The defaults do nothing.

    Both the sampler and the learner call the hook, so it works only if they share one `Network`.
    """

    def reserve_memory(self, unused: float) -> float:
        """Return how many of the `unused` bytes the hook takes, before token budgets are set."""
        return 0

    def for_rollout(self, network: "Network") -> "Network":
        """Return the network with which to sample the responses that will be trained on."""
        return network

    def before_sampling_pass(self, spans: Sequence[TokenSpan], logit_rows: Sequence[int]) -> None:
        """Called before the sampler runs `spans`. `logit_rows` are the rows that get logits."""

    def around_micro_batch(
        self, tree: PrefixTree, predictor_rows: Sequence[int]
    ) -> AbstractContextManager[HeadLookup | None]:
        """Return the context in which the learner runs the micro-batch `tree`.

        `predictor_rows` are the rows whose hidden states go to the head. The context may yield a
        `HeadLookup`, which then replaces the head's matmul.
        """
        return nullcontext()

    def after_update(self) -> Metrics:
        """Drop cached data that the optimizer step will make stale, and return its metrics."""
        return {}

    def free_memory(self) -> str | None:
        """Free the hook's memory after an out-of-memory error.

        Returns the config override that has the same effect, or None if nothing was freed.
        """
        return None


@dataclass(frozen=True)
class Network:
    """A `transformers` model, together with the head, dtype and kernels that it runs with.

    The module stays in eval mode, because dropout would make the learner and the sampler disagree.
    """

    module: PreTrainedModel
    head: LogProbHead
    packs_sequences: bool
    """Whether many sequences run in one row, as a prefix tree under our attention."""
    dtype: torch.dtype = torch.float32
    """The compute dtype. Trained parameters are float32. For frozen ones, see `frozen.py`."""
    kernels: Kernels = Kernels()
    runs_on: torch.device | None = None
    """The compute device. Set it if the parameters may be stored on another one."""
    hook: PassHook = field(default_factory=PassHook)
    image_encoder: ImageEncoder | None = None
    """None if this network cannot take images."""
    fused_decoder: FusedDecoder | None = None
    """If set, the engine calls it instead of `run_packed`. Only `Network.decoding` sets it."""

    @property
    def tier(self) -> Literal["shared", "plain"]:
        """The value of `model.tier` in effect: "shared" if sequences are packed, else "plain"."""
        return "shared" if self.packs_sequences else "plain"

    @property
    def has_paged_cache(self) -> bool:
        """Whether decoding uses our paged KV cache, so that a batch can mix different prompts."""
        return self.packs_sequences

    @property
    def can_split_layers(self) -> bool:
        """Whether the decoder layers can be run a range at a time, or sharded across ranks."""
        return self.packs_sequences

    @cached_property
    def is_hybrid(self) -> bool:
        """Whether some layers have a mixer with a recurrent or convolution state (`mixers.py`)."""
        return bool(find_mixers(self.module))

    @property
    def device(self) -> torch.device:
        return self.runs_on or self.module.device

    @property
    def float32_on_cpu(self) -> bool:
        return self.device.type == "cpu" and self.dtype == torch.float32

    def with_kernels(self, **changes: Any) -> "Network":
        """Return this network with some fields of its `Kernels` replaced."""
        return replace(self, kernels=replace(self.kernels, **changes))

    def autocast_context(self, cache: bool = True) -> torch.autocast:
        """Return the autocast context for forward passes.

        With `cache`, autocast reuses its casts of the weights, so exit the context before an
        optimizer step.
        """
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache)

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        """Run the sampler's forward passes in this context: without gradients, under autocast."""
        # Inference mode makes each of the many small operations cheaper. It is not used on the
        # plain tier, where a model may cache a tensor that training needs later, or on a GPU, where
        # CUDA graphs save more.
        inference_only = self.has_paged_cache and (
            self.float32_on_cpu or self.uses_prepacked_weights
        )
        # Autocast frees its cached weights on exit, so a CUDA graph must not read them.
        autocast = self.autocast_context(cache=False)
        with torch.inference_mode() if inference_only else torch.no_grad(), autocast:
            yield

    @contextmanager
    def decoding(self, weight_copies: dict[Tensor, Tensor] | None = None) -> Iterator["Network"]:
        """Prepare the weights for fast decoding, and yield the network to decode with.

        This holds prepacked or cast copies of the weights, in the memory that gradients use during
        training. The weights must not change within this context. `weight_copies` maps each weight
        to its cast copy. Earlier copies are overwritten in place, so CUDA graphs stay valid.
        """
        prepared, copies = self, {} if weight_copies is None else weight_copies
        with ExitStack() as stack:
            with self.inference_context():
                prepacked: list[nn.Linear] = []
                if self.uses_prepacked_weights:
                    detached = matmul.unwrap_lora_layers(hf_layers.text_model(self.module))
                    weight_of = stack.enter_context(detached)
                    prepacked = self.prepackable_layers()
                    forwards, prepared = self._prepack_weights(prepacked, weight_of)
                    stack.enter_context(hf_layers.override_forwards(forwards))
                head = stack.enter_context(
                    hf_weights.with_cast_weights(
                        self.module, prepared.head, self.dtype, copies, prepacked
                    )
                )
            yield replace(prepared, head=head, runs_on=self.device)  # Finding the device is slow.

    @property
    def uses_prepacked_weights(self) -> bool:
        """Whether decoding runs on prepacked weights and fused layers."""
        is_supported = self.device.type == "cpu" and self.dtype == self.kernels.prepack_dtype
        return is_supported and not self.kernels.compiled

    def prepackable_layers(self) -> list[nn.Linear]:
        """Return the linear layers that decoding prepacks, if it uses prepacked weights."""
        # A frozen 16-bit layer is left out in float32, as in the start-up checks, because its
        # prepacked copy would be twice the size of its weight.
        types = (nn.Linear,) if self.dtype == torch.float32 else (nn.Linear, HalfLinear)
        return hf_layers.linear_layers(self.module, self.head, types)

    def _prepack_weights(
        self, layers: Sequence[nn.Linear], weight_of: Callable[[nn.Linear], Tensor]
    ) -> tuple[Forwards, "Network"]:
        """Return the layers' new `forward` functions and the network, on prepacked weights."""
        matmuls = {layer: self.kernels.prepack(weight_of(layer), layer.bias) for layer in layers}
        forwards: Forwards = dict(matmuls.items())
        head = replace(self.head, product=forwards.pop(self.module.get_output_embeddings(), None))
        fused = self.kernels.fuse(self.module, matmuls) if self.kernels.fuse else FusedModel({})
        return forwards | fused.layers, replace(self, head=head, fused_decoder=fused.decoder)

    def ids(self, values: Sequence[Any]) -> Tensor:
        """Return `values` as an int64 tensor on the network's device."""
        return copy_to_device(int64_tensor(values), self.device)

    def tree_layout(self, tree: PrefixTree) -> TreeLayout:
        return self.kernels.tree_layout(tree, self.device)

    def require_image_encoder(self) -> ImageEncoder:
        """Return the image encoder. Raises `UserError` if there is none."""
        if not self.image_encoder:
            raise UserError(
                f"A prompt has an image, but {type(self.module).__name__} was loaded for text "
                "alone. If it is a vision-language model, set model.vision=frozen."
            )
        return self.image_encoder

    def encode_images(self, runs: Sequence[ImageRun]) -> ImageInputs | None:
        """Encode the images of one forward pass. Returns None if it has none."""
        if not runs:
            return None
        images = (run.first.image for run in runs)
        return ImageInputs(runs, self.require_image_encoder().encode(self.module, images))

    def bind_layer_context(
        self, context: LayerContext | None, rows: slice
    ) -> hf_layers.LayerScope | None:
        """Return the context in which the learner runs a decoder layer, or None if it needs none.

        The result enters `context(layer, rows)`, and switches on any fused training kernels.
        """
        fuse_parts = self.kernels.fuse_parts
        if not context and not fuse_parts:
            return None

        @contextmanager
        def layer_scope(layer: nn.Module) -> Iterator[None]:
            with (
                hf_layers.override_forwards(fuse_parts(layer) if fuse_parts else {}),
                context(layer, rows) if context else nullcontext(),
            ):
                yield

        return layer_scope

    def bind_mixers(
        self, tree: PrefixTree, layer_scope: hf_layers.LayerScope | None
    ) -> hf_layers.LayerScope | None:
        """Extend `layer_scope`, so that any mixers follow the branches of `tree`."""
        if not self.is_hybrid:
            return layer_scope
        return TreeMixerLayout(tree, self.device).around_layers(layer_scope)

    def features(
        self, tree: PrefixTree, recompute: bool = False, context: LayerContext | None = None
    ) -> Tensor:
        """Run the model over `tree`, and return the head's input, [tokens, hidden].

        With `recompute`, the decoder layers use activation checkpointing. Unless the network packs
        sequences, the tree must have been built with `share=False`.
        """
        images = self.encode_images(find_tree_runs(tree))
        if self.packs_sequences:
            layout = self.tree_layout(tree)
            layer_scope = self.bind_layer_context(context, slice(0, len(tree.tokens)))
            layer_scope = self.bind_mixers(tree, layer_scope)
            tokens, positions = self.ids(plain_ids(tree.tokens)), layout.positions
            if images:
                positions = positions + self.ids(images.tree_rope_shifts(tree))
            return self.run_packed(tokens, positions, layout, recompute, layer_scope, images=images)
        features = []
        for start, stop, _ in tree.segments:
            layer_scope = self.bind_layer_context(context, slice(start, stop))
            features.append(
                self.run_unpacked(tree.tokens[start:stop], False, recompute, layer_scope)[0]
            )
        return torch.cat(features)

    def run_packed(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: AttentionLayout,
        recompute: bool = False,
        layer_scope: hf_layers.LayerScope | None = None,
        images: ImageInputs | None = None,
    ) -> Tensor:
        """Run one packed row of tokens with the attention `layout`. Returns [tokens, hidden]."""
        inputs = hf_attention.packed_inputs(tokens, positions, layout, self.is_hybrid)
        with (
            hf_layers.running_layers(self.module, recompute, self.kernels.compiled, layer_scope),
            images.inserted_into(self.module) if images else nullcontext(),
        ):
            return hf_head.run_to_head(self.module, self.head, inputs)[0][0]

    def run_unpacked(
        self,
        tokens: Sequence[int],
        use_cache: bool,
        recompute: bool = False,
        layer_scope: hf_layers.LayerScope | None = None,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Run one sequence from its start with the stock attention.

        Returns the features [tokens, hidden], and the stock KV cache keyed by its argument name.
        """
        if has_images(tokens):
            self.require_image_encoder()  # This raises: the plain tier has no image encoder.
        if rope_switch_length(self.module) is not None:
            # Dynamic RoPE keeps the frequencies of its longest input until it runs a short one.
            with torch.no_grad():
                self.module(input_ids=self.ids([tokens[:1]]), use_cache=False)
        inputs = {"input_ids": self.ids([tokens]), "use_cache": use_cache}
        with hf_layers.running_layers(self.module, recompute, layer_scope=layer_scope):
            features, cache = hf_head.run_to_head(self.module, self.head, inputs)
        return features[0], cache
