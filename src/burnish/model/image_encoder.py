"""Runs the vision tower on one image at a time, and caches its features.

An image is encoded by the model's stock forward pass over a sequence of only that image, which is
stopped where it calls the text model. The arguments of that call hold everything that the model
derives from an image: its embeddings, DeepStack features, M-RoPE positions and attention mask.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from burnish.chat.image_processor import ImageProcessor
from burnish.images import Image
from burnish.model import hf_layers, multimodal
from burnish.model.device import copy_to_device

CACHE_BYTES = 2**30
"""The most host memory that cached features take in one process."""


class EncodedImage(NamedTuple):
    """What the text model receives for one image's tokens."""

    features: Tensor
    """[levels, tokens, hidden]. Level 0 holds the image's embeddings. Any further levels hold the
    DeepStack features, which are added to the outputs of the first decoder layers."""
    rope_offsets: Tensor | None
    """With M-RoPE, [axes, tokens]: each token's position on each axis, minus its 1-D position."""
    rope_shift: int
    """The offset that the image adds to all later tokens' RoPE positions. Negative with M-RoPE."""
    bidirectional_layers: frozenset[str]
    """The types of layers in which the image's tokens attend to each other in both directions."""


class ImageEncoder:
    """Encodes images with a model's vision tower, through a least-recently-used cache.

    The cache's key includes a checksum of the tower's weights. So the sampler, the learner, the
    reference and the critic of a process can share one encoder. With a frozen tower, they also
    share its features.
    """

    def __init__(self, processor: ImageProcessor) -> None:
        self.processor = processor
        self._cache: OrderedDict[tuple[bytes, str], EncodedImage] = OrderedDict()
        self._cached_bytes = 0
        self._rope_shifts: WeakKeyDictionary[Image, int] = WeakKeyDictionary()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def encode(self, module: PreTrainedModel, images: Iterable[Image]) -> dict[Image, EncodedImage]:
        """Encode each distinct image once. The cache is used unless the tower needs a gradient."""
        run, weights = partial(self._run_tower, module), multimodal.tower_parameters(module)
        distinct = dict.fromkeys(images)
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
            # The token budget does not count a tower's activations, so they are always recomputed.
            return {image: checkpoint(run, image, use_reentrant=False) for image in distinct}
        version, found = torch.stack(list(map(_checksum, weights))).cpu().numpy().tobytes(), {}
        for image in distinct:
            if (key := (version, image.digest)) not in self._cache:
                # The learner could not use a tensor that was made in the sampler's inference mode.
                with torch.inference_mode(False), torch.no_grad():
                    encoded = run(image)
                self._cache[key] = encoded._replace(features=encoded.features.cpu())
                self._cached_bytes += encoded.features.nbytes
            self._cache.move_to_end(key)
            found[image] = self._cache[key]
            self._rope_shifts[image] = found[image].rope_shift
        while self._cached_bytes > CACHE_BYTES:
            self._cached_bytes -= self._cache.popitem(last=False)[1].features.nbytes
        return found

    def rope_shift(self, module: PreTrainedModel, image: Image) -> int:
        """Return the offset that `image` adds to the RoPE positions of all later tokens.

        The offset stays cached even after the image's features are evicted.
        """
        shift = self._rope_shifts.get(image)
        return self.encode(module, [image])[image].rope_shift if shift is None else shift

    def _run_tower(self, module: PreTrainedModel, image: Image) -> EncodedImage:
        inputs, device = self.processor.inputs(image), module.device
        rows = (inputs["input_ids"][0] == self.processor.placeholder).nonzero()[:, 0]
        arguments = hf_layers.run_to_text_model(
            module,
            {name: copy_to_device(x, device) for name, x in inputs.items()} | {"use_cache": False},
        )
        embeddings = arguments["inputs_embeds"][0].index_select(0, copy_to_device(rows, device))
        deepstack = arguments.get("deepstack_visual_embeds") or ()
        features = torch.stack([embeddings, *(x.to(embeddings.dtype) for x in deepstack)])
        offsets, shift, positions = None, 0, arguments.get("position_ids")
        if positions is not None and positions.dim() == 3:
            positions = positions[:, 0].cpu()
            offsets = positions[:, rows] - rows
            shift = int(positions.max()) + 1 - positions.shape[1]
        layers = _find_bidirectional_layers(
            arguments["attention_mask"], copy_to_device(rows[:1], device)
        )
        return EncodedImage(features, offsets, shift, layers)


def _checksum(weight: Tensor) -> Tensor:
    """Return a checksum of a weight: the sum of its values' bit patterns.

    A trained weight is summed whole, because an optimizer step may change only a few of its values.
    For a frozen weight, only the last value is used. PyTorch's version counter cannot be used,
    since it misses writes through `data`, and differs between equal copies.
    """
    values = weight.detach().flatten()[0 if weight.requires_grad else -1 :]
    return values.float().view(torch.int32).sum(dtype=torch.int32)


def _find_bidirectional_layers(masks: Any, first_row: Tensor) -> frozenset[str]:
    """Return the layer types whose mask lets an image's first token see the next token."""
    by_type = masks if isinstance(masks, Mapping) else {}
    return frozenset(kind for kind, rule in by_type.items() if rule.sees(first_row, first_row + 1))
