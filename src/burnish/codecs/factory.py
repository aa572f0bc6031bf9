"""From the settings to the codec of one micro-batch at one boundary."""

from torch import Tensor

from burnish.codecs.lowrank import FrlrCodec, PowerSgdCodec
from burnish.codecs.mask import MaskCodec, antithetic_randoms, bernoulli_mask, top_k_mask
from burnish.codecs.quant import QuantizationCodec
from burnish.codecs.random_stream import RandomStreamKey
from burnish.config.codec import CodecConfig
from burnish.distributed.pipeline_transfer import BoundaryCodec


def make_boundary_codec(
    config: CodecConfig, key: RandomStreamKey, width: int, q: Tensor | None
) -> BoundaryCodec:
    """Create the configured codec for one micro-batch at one boundary. `q` is its basis."""
    if config.name == "quant":
        return QuantizationCodec(key, width, config.bits, config.block)
    if config.name == "mask":
        return _make_mask_codec(config, key, width)
    assert q is not None
    if config.name == "powersgd":
        return PowerSgdCodec(len(key.samples), q)
    return FrlrCodec(top_k_mask(config.k, key.random_ints(range(width))), q, config.unbiased)


def _make_mask_codec(config: CodecConfig, key: RandomStreamKey, width: int) -> MaskCodec:
    randoms = antithetic_randoms(key, width) if config.antithetic else key.random_ints(range(width))
    p, k = config.p_at(key.layer), config.kept_at(key.layer, width)
    if config.exact_k:
        mask, gain = top_k_mask(k, randoms), width / k
    else:
        mask, gain = bernoulli_mask(p, randoms), 1 / (1 - p)
    if config.rescale == "rms_match":
        return MaskCodec(mask, "rms_match")
    return MaskCodec(mask, gain if config.rescale == "constant" else 1.0)
