"""A loaded model, and the two ways to run it over a tree of sequences."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from burnish.model import adapter
from burnish.model.attention import TreeLayout
from burnish.model.head import Head
from burnish.model.layout import Layout
from burnish.model.tree import Tree


@dataclass(frozen=True)
class Network:
    """The module stays in evaluation mode: dropout would make learner and sampler disagree."""

    module: PreTrainedModel
    head: Head
    shared: bool
    """The tier. Shared: our attention and cache. Plain: the stock ones, one sequence a row."""
    dtype: torch.dtype = torch.float32
    """What is computed in. The parameters are float32 whatever this is."""

    @property
    def device(self) -> torch.device:
        return self.module.device

    def computing(self) -> torch.autocast:
        """The context for forward passes. It keeps cast weights, so leave it before an update."""
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)

    @contextmanager
    def decoding(self) -> Iterator[Head]:
        """The context and the head for a decoder. Copies of weights fill the gradients' place."""
        # Inference mode makes each of the many small operations cheaper. But autocast keeps no
        # cast weights in it, and a plain-tier model may keep a tensor that training then needs.
        light = self.shared and self.dtype == torch.float32
        mode = torch.inference_mode() if light else torch.no_grad()
        with mode, self.computing(), adapter.with_rearranged_weights(self.module):
            yield self.head.frozen()

    def ids(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def features(self, tree: Tree, recompute: bool = False) -> Tensor:
        """What the head takes, [tokens, hidden]. On the plain tier the tree shares nothing."""
        with adapter.recomputing(self.module) if recompute else nullcontext():
            if self.shared:
                layout = TreeLayout(tree, self.device)
                return self.run_packed(tree.tokens, layout.positions, layout)
            rows = (tree.tokens[start:stop] for start, stop, _ in tree.segments)
            return torch.cat([self.run_stock(row, use_cache=False)[0] for row in rows])

    def run_packed(self, tokens: Sequence[int], positions: Tensor, layout: Layout) -> Tensor:
        inputs = adapter.packed_inputs(self.ids(tokens), positions, layout)
        return adapter.run_to_head(self.module, self.head, inputs)[0][0]

    def run_stock(self, tokens: Sequence[int], use_cache: bool) -> tuple[Tensor, dict[str, Any]]:
        """The features of one sequence from its start, and the stock cache by its name."""
        if adapter.rope_switch_length(self.module) is not None:
            # Dynamic RoPE remembers its longest input, until a short one resets it.
            with torch.no_grad():
                self.module(input_ids=self.ids([tokens[:1]]), use_cache=False)
        inputs = {"input_ids": self.ids([tokens]), "use_cache": use_cache}
        features, cache = adapter.run_to_head(self.module, self.head, inputs)
        return features[0], cache
