"""A loaded model, and the two ways to run it over a tree of sequences."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model import hf_internals, lora, matmul
from burnish.model.activation_cache import Recording
from burnish.model.attention import AttentionLayout
from burnish.model.cuda_graphs import Capture
from burnish.model.device import send
from burnish.model.head import LogProbHead
from burnish.model.hf_internals import Forwards
from burnish.model.matmul import PackedMatmul
from burnish.model.paged_attention import DecodeLayout
from burnish.model.positions import rope_switch_length
from burnish.model.prefix_tree import PrefixTree
from burnish.model.tree_attention import TreeLayout

Watch = Callable[[nn.Module, slice], AbstractContextManager[object]]
"""The context for a decoder layer, given the places in the row of the tokens that it runs on."""


def watching(watch: Watch | None, rows: slice) -> hf_internals.Within | None:
    return (lambda layer: watch(layer, rows)) if watch else None


@dataclass(frozen=True)
class Kernels:
    """What does the work. The defaults are plain PyTorch, which the others are checked against."""

    tree_layout: type[TreeLayout] = TreeLayout
    decode_layout: type[DecodeLayout] = DecodeLayout
    rearrange: Callable[[Tensor, Tensor | None], PackedMatmul] = matmul.rearranged
    """From a weight and a bias, to their product in float32 decoding on a CPU."""
    fuse: (
        Callable[[PreTrainedModel, Mapping[nn.Linear, PackedMatmul], Recording | None], Forwards]
        | None
    ) = None
    """From those products, to stand-ins for whole decoder layers."""
    capture: Callable[[], Capture] | None = None
    compiled: bool = False
    """Whether the decoder layers go through `torch.compile`."""


@dataclass(frozen=True)
class Network:
    """The module stays in evaluation mode: dropout would make learner and sampler disagree."""

    module: PreTrainedModel
    head: LogProbHead
    shared: bool
    """The tier. Shared: our attention and cache. Plain: the stock ones, one sequence a row."""
    dtype: torch.dtype = torch.float32
    """What is computed in. The parameters are float32 whatever this is."""
    kernels: Kernels = Kernels()
    runs_on: torch.device | None = None
    """Set if the parameters may rest elsewhere."""

    @property
    def tier(self) -> Literal["shared", "plain"]:
        return "shared" if self.shared else "plain"

    @property
    def packs_sequences(self) -> bool:
        """Whether many sequences can run in one row, as a prefix tree under our attention."""
        return self.tier == "shared"

    @property
    def has_paged_cache(self) -> bool:
        """Whether decoding uses our paged KV cache, so that a batch can mix different prompts."""
        return self.tier == "shared"

    @property
    def can_split_layers(self) -> bool:
        """Whether the decoder layers can be run a range at a time, or sharded across ranks."""
        return self.tier == "shared"

    @property
    def device(self) -> torch.device:
        return self.runs_on or self.module.device

    @property
    def float32_on_cpu(self) -> bool:
        return self.device.type == "cpu" and self.dtype == torch.float32

    def computing(self) -> torch.autocast:
        """The context for forward passes. It keeps cast weights, so leave it before an update."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    @contextmanager
    def decoding(self, recording: Recording | None = None) -> Iterator[LogProbHead]:
        """The context and the head for a decoder. Copies of weights fill the gradients' place."""
        # Inference mode makes each of the many small operations cheaper. But a plain-tier model
        # may keep a tensor that training then needs, and on a GPU graphs save more.
        light = self.shared and self.float32_on_cpu
        with torch.inference_mode() if light else torch.no_grad(), self.computing():
            if self.float32_on_cpu and not self.kernels.compiled:
                with lora.with_merged_layers(self.module):
                    forwards, head = self._rearranged(recording)
                    with hf_internals.running(forwards):
                        yield head
            else:
                with hf_internals.with_cast_weights(
                    hf_internals.linear_layers(self.module), self.dtype
                ):
                    yield self.head.cast(self.dtype)

    def _rearranged(self, recording: Recording | None) -> tuple[Forwards, LogProbHead]:
        made = {
            m: self.kernels.rearrange(m.weight, m.bias)
            for m in hf_internals.linear_layers(self.module, self.head)
        }
        forwards: Forwards = {
            m: recording.recorded(m, p) if recording else p for m, p in made.items()
        }
        head = replace(self.head, product=forwards.pop(self.module.get_output_embeddings(), None))
        fused = self.kernels.fuse(self.module, made, recording) if self.kernels.fuse else {}
        return forwards | fused, head

    def ids(self, values: Sequence[Any]) -> Tensor:
        return send(torch.tensor(values, dtype=torch.long), self.device)

    def tree_layout(self, tree: PrefixTree) -> TreeLayout:
        return self.kernels.tree_layout(tree, self.device)

    def features(
        self, tree: PrefixTree, recompute: bool = False, watch: Watch | None = None
    ) -> Tensor:
        """What the head takes, [tokens, hidden]. On the plain tier the tree shares nothing."""
        if self.shared:
            layout, within = self.tree_layout(tree), watching(watch, slice(0, len(tree.tokens)))
            tokens = self.ids(tree.tokens)
            return self.run_packed(tokens, layout.positions, layout, recompute, within)
        rows = (slice(start, stop) for start, stop, _ in tree.segments)
        runs = ((tree.tokens[row], False, recompute, watching(watch, row)) for row in rows)
        return torch.cat([self.run_stock(*given)[0] for given in runs])

    def run_packed(
        self,
        tokens: Tensor,
        positions: Tensor,
        layout: AttentionLayout,
        recompute: bool = False,
        within: hf_internals.Within | None = None,
    ) -> Tensor:
        inputs = hf_internals.packed_inputs(tokens, positions, layout)
        with hf_internals.running_layers(self.module, recompute, self.kernels.compiled, within):
            return hf_internals.run_to_head(self.module, self.head, inputs)[0][0]

    def run_stock(
        self,
        tokens: Sequence[int],
        use_cache: bool,
        recompute: bool = False,
        within: hf_internals.Within | None = None,
    ) -> tuple[Tensor, dict[str, Any]]:
        """The features of one sequence from its start, and the stock cache by its name."""
        if rope_switch_length(self.module) is not None:
            # Dynamic RoPE remembers its longest input, until a short one resets it.
            with torch.no_grad():
                self.module(input_ids=self.ids([tokens[:1]]), use_cache=False)
        inputs = {"input_ids": self.ids([tokens]), "use_cache": use_cache}
        with hf_internals.running_layers(self.module, recompute, within=within):
            features, cache = hf_internals.run_to_head(self.module, self.head, inputs)
        return features[0], cache
