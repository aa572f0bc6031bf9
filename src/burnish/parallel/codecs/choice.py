"""From the settings to the codec of one micro-batch at one boundary."""

from torch import Tensor

from burnish.config.codec import CodecConfig
from burnish.parallel.boundary import Crossing
from burnish.parallel.codecs.lowrank import FreshResidual, Projected
from burnish.parallel.codecs.mask import Masked, antithetic_draws, bernoulli, exactly
from burnish.parallel.codecs.quant import Quantised
from burnish.parallel.codecs.stream import Key


def make_crossing(config: CodecConfig, key: Key, width: int, q: Tensor | None) -> Crossing:
    if config.name == "quant":
        return Quantised(key, width, config.bits, config.block)
    if config.name == "mask":
        return _masked(config, key, width)
    assert q is not None
    if config.name == "powersgd":
        return Projected(len(key.samples), q)
    return FreshResidual(exactly(config.k, key.draws(range(width))), q, config.unbiased)


def _masked(config: CodecConfig, key: Key, width: int) -> Masked:
    draws = antithetic_draws(key, width) if config.antithetic else key.draws(range(width))
    p, k = config.p_at(key.layer), config.kept_at(key.layer, width)
    mask, gain = (
        (exactly(k, draws), width / k) if config.exact_k else (bernoulli(p, draws), 1 / (1 - p))
    )
    if config.rescale == "rms_match":
        return Masked(mask, "rms_match")
    return Masked(mask, gain if config.rescale == "constant" else 1.0)
