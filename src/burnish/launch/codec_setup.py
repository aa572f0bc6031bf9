"""Fitting `codec` to the model before any work: where it applies, and what it will send."""

import logging

import torch
from transformers import PreTrainedModel

from burnish.codecs.coder import CodecState
from burnish.codecs.factory import make_boundary_codec
from burnish.codecs.random_stream import RandomStreamKey
from burnish.config.codec import OPTIONS, CodecConfig
from burnish.config.schema import Config
from burnish.distributed.placement import parts_of
from burnish.errors import UserError
from burnish.learner.sharded_model import ModelPlacement
from burnish.model import hf_internals, loading
from burnish.model.network import Network

log = logging.getLogger(__name__)


def with_boundaries(config: Config) -> Config:
    """With `codec.layers` filled in. A run stores that, so it keeps them under another layout."""
    if not config.codec.on:
        return config
    skeleton = loading.load_skeleton(config.model)
    between = tuple(part.start for part in parts_of(skeleton, config.parallel)[1:])
    codec = config.codec.model_copy(update={"layers": config.codec.layers or between})
    _refuse_misfits(codec, *_shape_of(skeleton))
    _announce(codec, _shape_of(skeleton)[1], between)
    if between:
        _warn_of_weights(config, skeleton)
    if between and config.algorithm.teacher:
        log.warning("The teacher's hidden states are not coded, so traffic falls less than 3x.")
    return config.model_copy(update={"codec": codec})


def make_coder(config: Config, network: Network, holding: ModelPlacement) -> CodecState | None:
    if not config.codec.on:
        return None
    if not network.shared:
        raise UserError(
            f"{type(network.module).__name__} runs on the plain tier. A codec needs the shared "
            "one, as a pipeline does. Set codec=none."
        )
    shape = _shape_of(network.module)
    return CodecState(config.codec, config.run.seed, shape, network.device, holding.grid)


def _shape_of(module: PreTrainedModel) -> tuple[int, int]:
    """Its depth and width."""
    return len(hf_internals.layer_stack(module)), module.config.get_text_config().hidden_size


def _refuse_misfits(codec: CodecConfig, depth: int, width: int) -> None:
    if codec.layers[-1] >= depth:
        raise UserError(
            f"`codec.layers` has {codec.layers[-1]}, but the model has {depth} layers. A boundary "
            f"is named by the layer that it comes before: from 1 to {depth - 1}."
        )
    for key in ("rank", "k"):
        if key in OPTIONS[codec.name] and getattr(codec, key) > width:
            raise UserError(f"`codec.{key}` must not exceed the model's hidden size, {width}.")
    if codec.name == "mask" and not all(codec.kept_at(layer, width) for layer in codec.layers):
        raise UserError(
            f"`codec.{'p_by_boundary' if codec.p_by_boundary else 'p'}` would keep none of the "
            f"model's {width} channels. Lower it to {1 - 1 / width:.4f} or less."
        )


def _announce(codec: CodecConfig, width: int, between: tuple[int, ...]) -> None:
    keys = [key for key in OPTIONS[codec.name] if key not in ("p", "p_by_boundary")]
    keys += ["dense_every"] if codec.dense_every else []
    options = " ".join(f"{key}={getattr(codec, key)}".lower() for key in keys)
    log.info("Codec: %s, with %s.", codec.name, options)
    for layer in codec.layers:
        how = "between stages" if layer in between else "simulated"
        log.info("  Before layer %d (%s): %s.", layer, how, _payload(codec, layer, width))
    if any(_sizes(codec, layer, width)[0] > 4 * width for layer in codec.layers):
        log.warning("This codec sends more than a dense boundary does.")
    if uncoded := [layer for layer in between if layer not in codec.layers]:
        log.warning(
            "The stages' boundaries %s are not in `codec.layers`: they stay dense.", uncoded
        )


def _sizes(codec: CodecConfig, layer: int, width: int) -> tuple[int, int]:
    """A token's bytes forward and backward, on average."""
    token = RandomStreamKey(0, layer, 0, *torch.zeros(2, 1, dtype=torch.long))
    usual = codec.model_copy(update={"exact_k": True})
    crossing = make_boundary_codec(usual, token, width, torch.zeros(width, codec.rank))
    return crossing.size("forward"), crossing.size("backward")


def _payload(codec: CodecConfig, layer: int, width: int) -> str:
    by_chance = codec.name == "mask" and not codec.exact_k
    forward, backward = _sizes(codec, layer, width)
    values = f"{forward // 4} of {width} values" if codec.name != "quant" else f"{width} values"
    dropped = f"p={codec.p_at(layer)}, " if codec.name == "mask" else ""
    basis = f"; Q is {4 * width * codec.rank} bytes" if codec.low_rank else ""
    return (
        f"{dropped}{'about ' * by_chance}{values} a token, in {forward} bytes forward and "
        f"{backward} back, {forward / (4 * width):.1%} of dense{basis}"
    )


def _warn_of_weights(config: Config, skeleton: PreTrainedModel) -> None:
    """They cross the same links, and no codec touches them."""
    first, last = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    lora, sizes = bool(config.model.lora.rank), {}
    if first.weight is last.weight and not lora and config.algorithm.name != "reward_model":
        sizes["the tied embeddings' gradient"] = 2 * first.weight.numel()
    if not config.algorithm.offline and not (lora and config.separate_samplers):
        whole = sum(weight.numel() for weight in skeleton.parameters())
        sizes["the samplers' weights"] = whole * (config.parallel.pipeline - 1)
    if sizes:
        log.warning(
            "No codec shrinks what else crosses between the stages in each step: %s. LoRA%s avoids "
            "that.",
            " and ".join(f"{what} ({4 * size / 1e6:,.1f} MB)" for what, size in sizes.items()),
            "" if config.algorithm.offline else " with `placement.samplers`",
        )
