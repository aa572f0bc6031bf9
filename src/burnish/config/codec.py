"""The `codec` section: lossy compression of activations, which changes the results of training."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from burnish.config.fields import BelowOne, Count, Section, UnitInterval

OPTIONS = {
    "mask": ("p", "p_by_boundary", "exact_k", "antithetic", "rescale"),
    "powersgd": ("rank", "q_cadence"),
    "frlr": ("rank", "k", "unbiased", "q_cadence"),
    "quant": ("bits", "block"),
    "rotation": ("outliers",),
}
"""For each codec, the keys that it reads besides those that all codecs share."""


def _check_ascending(layers: tuple[int, ...]) -> tuple[int, ...]:
    if list(layers) != sorted(set(layers)):
        raise ValueError("should be in ascending order, with no layer twice")
    return layers


def _wrap_number(value: Any) -> Any:
    return [value] if isinstance(value, int | float) else value


class CodecConfig(Section):
    """The `codec` section: lossy compression between pipeline stages."""

    name: Literal["none", "mask", "powersgd", "frlr", "quant", "rotation"] = "none"
    """The codec that compresses the hidden states between pipeline stages, and their gradients."""
    p: BelowOne = 0.95
    """For `mask`: the fraction of each token's channels that is dropped."""
    layers: Annotated[
        tuple[Count, ...], BeforeValidator(_wrap_number), AfterValidator(_check_ascending)
    ] = ()
    """The layer boundaries at which hidden states are compressed, each given as the index (from 0)
    of the layer after it. At a boundary within a stage, or in one process, the compression is
    simulated. When empty, the boundaries between pipeline stages are used."""
    p_by_boundary: Annotated[tuple[BelowOne, ...], BeforeValidator(_wrap_number)] = ()
    """For `mask`: one value of p for each boundary, instead of `codec.p`."""
    exact_k: bool = True
    """For `mask`: keep exactly round((1 - p) H) of the H channels. When false, each channel is kept
    with probability 1 - p."""
    antithetic: bool = False
    """For `mask`: make the masks of steps 2n and 2n + 1 overlap as little as possible."""
    rescale: Literal["constant", "none", "rms_match"] = "constant"
    """For `mask`: how the kept channels are scaled. `constant` is unbiased. `rms_match` restores
    each token's norm."""
    rank: Count = 32
    """For `powersgd` and `frlr`: the projection's rank, which is the number of columns of its basis
    Q."""
    q_cadence: Count = 1
    """For `powersgd` and `frlr`: steps between updates of the basis Q."""
    k: Count = 44
    """For `frlr`: how many channels of the projection's residual are kept."""
    unbiased: bool = False
    """For `frlr`: always scale the residual's k kept channels by H/k, where H is the hidden size.
    When false, the scale is capped so that the result's norm does not exceed the whole
    residual's."""
    bits: Literal[8, 4] = 8
    """For `quant`: bits per value."""
    block: Count = 64
    """For `quant`: how many channels share one scale."""
    outliers: Count = 4
    """For `rotation`: how many of a hidden state's largest channels are sent in bfloat16."""
    dense_every: Annotated[Count, Field(ge=2)] | None = None
    """Do not compress the steps whose number is a multiple of this."""
    probe: UnitInterval = 0.01
    """The fraction of a step's tokens that is also scored without compression, to measure the
    sampler-learner mismatch and the KL. At least one prompt with 16 response tokens is scored. 0
    turns this off."""

    @property
    def on(self) -> bool:
        return self.name != "none"

    @property
    def low_rank(self) -> bool:
        return self.name in ("powersgd", "frlr")

    def compresses(self, step: int) -> bool:
        """Return whether this training step is compressed."""
        return self.on and not (self.dense_every and step % self.dense_every == 0)

    def p_at(self, layer: int) -> float:
        """Return the fraction of hidden channels that the `mask` codec drops before `layer`."""
        return self.p_by_boundary[self.layers.index(layer)] if self.p_by_boundary else self.p

    def kept_channels_at(self, layer: int, width: int) -> int:
        """Return how many of `width` hidden channels the `mask` codec keeps before `layer`."""
        return round((1 - self.p_at(layer)) * width)
