"""The parity check for images: the packed path must reproduce the logits of `transformers`."""

import io
import logging
from dataclasses import replace

import numpy as np
import torch

from burnish.chat.image_processor import ImageProcessor
from burnish.checks.decoding import decode_logits
from burnish.checks.harness import (
    TOLERANCE,
    distance,
    find_failure,
    in_full_precision,
    require_small_error,
)
from burnish.errors import UserError
from burnish.images import Image
from burnish.model import hf_attention, multimodal
from burnish.model.image_encoder import ImageEncoder
from burnish.model.network import Network
from burnish.model.prefix_tree import build_tree

log = logging.getLogger(__name__)

_PROBE_SHAPE = (64, 160, 3)
"""The shape of the test image. It is not square, so that swapped axes are detected, and so that a
processor that splits images makes few tiles."""
_BEFORE, _AFTER = "a 1", " b 2 c 3 d"
_DECODE_STEPS = 2
_TF32_TOLERANCE = 5e-3
"""The image check's tolerance for a hybrid model on a GPU. It is wider than `TOLERANCE`, because
flash-linear-attention always rounds to TF32 (10 bits) on sequences of more than 16 tokens."""


def with_image_encoder(network: Network, processor: ImageProcessor, check: bool) -> Network:
    """Return `network` with an `ImageEncoder`. The network must be one that packs sequences.

    With `check`, raises `UserError` unless its logits after an image match those of `transformers`.
    """
    for tower in multimodal.find_towers(network.module):
        hf_attention.use_stock_attention(tower)
    if check:
        name = type(network.module).__name__
        # Load the processor first, so that a loading error is not reported as a failed check.
        _ = processor.processor
        exact = replace(network, dtype=torch.float32, image_encoder=ImageEncoder(processor))
        if failure := find_failure(lambda: _check_logits(exact, processor)):
            raise UserError(f"{name} cannot take images: it failed the parity check, as {failure}.")
        log.info("%s passed the parity check with an image.", name)
    return replace(network, image_encoder=ImageEncoder(processor))


def make_probe_image() -> Image:
    """Return a small image of fixed random pixels."""
    import PIL.Image

    pixels = np.random.default_rng(0).integers(0, 256, _PROBE_SHAPE, dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return Image(file.getvalue())


@torch.no_grad()
@in_full_precision()
def _check_logits(network: Network, processor: ImageProcessor) -> None:
    """Compare the last logits of a sequence with an image, in training, prefill and decoding."""
    module, image = network.module, make_probe_image()
    inputs = processor.inputs(image, _BEFORE, _AFTER)
    with hf_attention.stock_text_attention(module):
        arguments = {name: x.to(network.device) for name, x in inputs.items()}
        stock = module(**arguments, use_cache=False, logits_to_keep=_DECODE_STEPS + 1).logits[0]
    ids = inputs["input_ids"][0].tolist()
    own = iter(image.tokens(processor.placeholder, ids.count(processor.placeholder)))
    tokens = tuple(next(own) if token == processor.placeholder else token for token in ids)

    tolerance = (
        _TF32_TOLERANCE if network.is_hybrid and network.device.type == "cuda" else TOLERANCE
    )
    prompt, continuation = tokens[:-_DECODE_STEPS], tokens[-_DECODE_STEPS:]
    tree = build_tree([tokens, prompt[:-1] + continuation])
    trained = network.head.logits(network.features(tree)[tree.paths[0][-len(stock) :]])
    require_small_error("logits in training", distance(trained, stock), tolerance)
    (decoded,) = decode_logits(network, [(prompt, continuation)])
    require_small_error("logits in decoding", distance(decoded, stock), tolerance)
