"""The images of one packed forward pass, and how they enter the text model.

The multimodal model runs on the placeholder ids, without any pixels. A hook then changes the
arguments with which it calls its text model. Only the rows of `ImageToken`s are changed, so a
placeholder that the model has sampled stays an ordinary token.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.errors import UserError
from burnish.images import Image, ImageToken, has_images
from burnish.model.attention import AttentionMaskRule, AttentionSpec, TreeLayout
from burnish.model.device import copy_to_device
from burnish.model.hf_layers import text_model
from burnish.model.image_encoder import EncodedImage
from burnish.model.paged_attention import PagedLayout
from burnish.model.prefix_tree import PrefixTree


class ImageRun(NamedTuple):
    """A contiguous range of one image's tokens in one sequence, and its rows in a forward pass."""

    first: ImageToken
    rows: range
    positions: range
    """The tokens' positions in their sequence."""

    @property
    def ends_image(self) -> bool:
        return self.first.index + len(self.rows) == self.first.count


def find_runs(tokens: Sequence[int], row: int, position: int) -> list[ImageRun]:
    """Find the runs of image tokens in `tokens`, a contiguous part of one sequence.

    The first token has the index `row` in the forward pass, and `position` in its sequence.
    """
    runs = []
    # The values of an image's tokens are consecutive, so a run has one value of `token - offset`.
    for _, group in groupby(enumerate(tokens if has_images(tokens) else ()), lambda x: x[1] - x[0]):
        (start, first), *others = group
        if isinstance(first, ImageToken):
            stop = start + 1 + len(others)
            rows, positions = (range(n + start, n + stop) for n in (row, position))
            runs.append(ImageRun(first, rows, positions))
    return runs


def find_tree_runs(tree: PrefixTree) -> list[ImageRun]:
    """Find the images in a prefix tree."""
    parts = ((tree.tokens[a:b], a, tree.positions[a]) for a, b, _ in tree.segments)
    return [run for part in parts for run in find_runs(*part)]


@dataclass(frozen=True)
class ImageInputs:
    """The images of one forward pass."""

    runs: Sequence[ImageRun]
    encoded: Mapping[Image, EncodedImage]

    def __post_init__(self) -> None:
        for token, _, _ in self.runs:
            if (count := self.encoded[token.image].features.shape[1]) != token.count:
                raise UserError(
                    f"An image has {token.count} tokens in the prompt, but a model's processor "
                    f"gives it {count}. All of a run's models need the same image processor."
                )

    def tree_rope_shifts(self, tree: PrefixTree) -> list[int]:
        """Return each token's RoPE position offset, which is due to the images before it."""
        added, shifts = [0] * len(tree.tokens), list[int]()
        for run in self.runs:
            added[run.rows[-1]] = self.encoded[run.first.image].rope_shift * run.ends_image
        for start, stop, parent in tree.segments:
            last = None if parent is None else tree.segments[parent].stop - 1
            inherited = 0 if last is None else shifts[last] + added[last]
            shifts += accumulate(added[start : stop - 1], initial=inherited)
        return shifts

    def inserted_into(self, module: PreTrainedModel) -> AbstractContextManager[object]:
        """Return a context in which the text model of `module` receives these images."""
        return text_model(module).register_forward_pre_hook(self._insert, with_kwargs=True)

    def _insert(
        self, _: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        embeddings, positions = kwargs["inputs_embeds"], kwargs["position_ids"]
        device, example = embeddings.device, self.encoded[self.runs[0].first.image]
        rows = copy_to_device(torch.tensor([row for run in self.runs for row in run.rows]), device)
        features, *deepstack = self._gather("features").to(embeddings)
        changed = {"inputs_embeds": embeddings.index_copy(1, rows, features[None])}
        if deepstack:
            is_image = torch.zeros_like(positions, dtype=torch.bool).index_fill_(1, rows, True)
            kwargs = kwargs | {"visual_pos_masks": is_image, "deepstack_visual_embeds": deepstack}
        if example.rope_offsets is not None:
            offsets = copy_to_device(self._gather("rope_offsets"), device)
            by_axis = positions.expand(len(offsets), -1).index_add(1, rows, offsets)
            changed["position_ids"] = by_axis[:, None]
        if rules := {kwargs["attention_mask"][kind] for kind in example.bidirectional_layers}:
            layout = _BidirectionalLayout(kwargs["burnish_layout"], rules, self.runs, rows)
            kwargs = kwargs | {"burnish_layout": layout}
        return args, kwargs | changed

    def _gather(self, name: str) -> Tensor:
        """Concatenate the runs' parts of the `EncodedImage` field `name`, along its tokens."""
        parts = (
            getattr(self.encoded[first.image], name).narrow(1, first.index, len(rows))
            for first, rows, _ in self.runs
        )
        return torch.cat(list(parts), 1)


@dataclass(frozen=True)
class _BidirectionalLayout:
    """Wraps an `AttentionLayout`, so that the tokens of an image also attend to its later tokens.

    The causal kernel runs on all rows, and the rows of the images are then computed again.
    """

    causal: TreeLayout | PagedLayout
    rules: set[AttentionMaskRule]
    """The masks of the layers in which images are bidirectional."""
    runs: Sequence[ImageRun]
    rows: Tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
        out = self.causal.attend(query, key, value, layer)
        if layer.rule not in self.rules:
            return out
        if layer.softcap is not None or layer.sinks is not None:
            raise NotImplementedError("its attention within an image has a softcap or sinks")
        parts = []
        for _, rows, positions in self.runs:
            keys = torch.arange(positions.stop, device=query.device)
            queries = keys[positions.start :, None]
            prefix_keys, prefix_values = self.causal.read_prefix(rows[-1], len(keys), key, value)
            part = nn.functional.scaled_dot_product_attention(
                query[:, :, rows.start : rows.stop],
                prefix_keys,
                prefix_values,
                attn_mask=layer.rule.sees(queries, keys) | (keys > queries),
                scale=layer.scale,
                enable_gqa=True,
            )
            parts.append(part.to(out.dtype))
        return out.index_copy(2, self.rows, torch.cat(parts, 2))
