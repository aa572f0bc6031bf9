"""The section that compresses what crosses between layers. Unlike a layout, it changes results."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from burnish.config.fields import Beta, Count, Section, Share

OPTIONS = {
    "mask": ("p", "p_by_boundary", "exact_k", "antithetic", "rescale"),
    "powersgd": ("rank", "q_cadence"),
    "frlr": ("rank", "k", "unbiased", "q_cadence"),
    "quant": ("bits", "block"),
}
"""The keys that only some codecs read."""


def _rising(layers: tuple[int, ...]) -> tuple[int, ...]:
    if list(layers) != sorted(set(layers)):
        raise ValueError("should be in rising order, with no layer twice")
    return layers


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, int | float) else value


class CodecConfig(Section):
    name: Literal["none", "mask", "powersgd", "frlr", "quant"] = "none"
    """What compresses the hidden states between pipeline stages, and their gradients."""
    p: Beta = 0.95
    """`mask`: the share of each token's channels that is dropped."""
    layers: Annotated[tuple[Count, ...], BeforeValidator(_listed), AfterValidator(_rising)] = ()
    """The boundaries to code, each named by the layer that it comes before, counting from 0. Within
    a stage, or in one process, the codec is simulated. When empty, those between the stages."""
    p_by_boundary: Annotated[tuple[Beta, ...], BeforeValidator(_listed)] = ()
    """`mask`: in place of `codec.p`, one for each boundary."""
    exact_k: bool = True
    """`mask`: keep exactly round((1 - p) H) of H channels. When false, each is kept by chance."""
    antithetic: bool = False
    """`mask`: steps 2n and 2n + 1 keep channels that are as different as they can be."""
    rescale: Literal["constant", "none", "rms_match"] = "constant"
    """`mask`: the gain on what is kept. `constant` is unbiased; `rms_match` restores each token's
    length."""
    rank: Count = 32
    """`powersgd` and `frlr`: the columns of the basis Q."""
    q_cadence: Count = 1
    """`powersgd` and `frlr`: Q is renewed after so many steps."""
    k: Count = 44
    """`frlr`: the channels of the residual that are kept."""
    unbiased: bool = False
    """`frlr`: the residual's gain is always H/k, and not capped at what restores its length."""
    bits: Literal[8, 4] = 8
    """`quant`: for each value."""
    block: Count = 64
    """`quant`: so many channels share a scale."""
    dense_every: Annotated[Count, Field(ge=2)] | None = None
    """Each step whose number is a multiple of this is not coded."""
    probe: Share = 0.01
    """The share of a step's tokens that is also scored uncoded, to measure the mismatch and the
    KL. It is at least one prompt with 16 tokens, unless this is 0."""

    @property
    def on(self) -> bool:
        return self.name != "none"

    @property
    def low_rank(self) -> bool:
        return self.name in ("powersgd", "frlr")

    def codes(self, step: int) -> bool:
        return self.on and not (self.dense_every and step % self.dense_every == 0)

    def p_at(self, layer: int) -> float:
        return self.p_by_boundary[self.layers.index(layer)] if self.p_by_boundary else self.p

    def kept_at(self, layer: int, width: int) -> int:
        return round((1 - self.p_at(layer)) * width)
