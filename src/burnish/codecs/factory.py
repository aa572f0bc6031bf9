"""From the settings to the codec of one micro-batch at one boundary."""

from torch import Tensor

from burnish.codecs.lowrank import FrlrCodec, PowerSgdCodec
from burnish.codecs.mask import MaskCodec, antithetic_draws, bernoulli, exactly
from burnish.codecs.quant import QuantizationCodec
from burnish.codecs.random_stream import RandomStreamKey
from burnish.config.codec import CodecConfig
from burnish.distributed.pipeline_transfer import BoundaryCodec


def make_boundary_codec(
    config: CodecConfig, key: RandomStreamKey, width: int, q: Tensor | None
) -> BoundaryCodec:
    if config.name == "quant":
        return QuantizationCodec(key, width, config.bits, config.block)
    if config.name == "mask":
        return _masked(config, key, width)
    assert q is not None
    if config.name == "powersgd":
        return PowerSgdCodec(len(key.samples), q)
    return FrlrCodec(exactly(config.k, key.draws(range(width))), q, config.unbiased)


def _masked(config: CodecConfig, key: RandomStreamKey, width: int) -> MaskCodec:
    draws = antithetic_draws(key, width) if config.antithetic else key.draws(range(width))
    p, k = config.p_at(key.layer), config.kept_at(key.layer, width)
    mask, gain = (
        (exactly(k, draws), width / k) if config.exact_k else (bernoulli(p, draws), 1 / (1 - p))
    )
    if config.rescale == "rms_match":
        return MaskCodec(mask, "rms_match")
    return MaskCodec(mask, gain if config.rescale == "constant" else 1.0)
