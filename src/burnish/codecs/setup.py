"""Sets up activation compression: chooses the layers, validates the codec, and logs its sizes."""

import logging

import torch
from transformers import PreTrainedModel

from burnish.codecs.boundary_hook import depth_and_width, make_boundary_codec
from burnish.codecs.random_stream import RandomStreamKey
from burnish.config.codec import OPTIONS, CodecConfig
from burnish.config.schema import Config
from burnish.distributed.placement import stage_layer_ranges
from burnish.errors import UserError
from burnish.model import loading

log = logging.getLogger(__name__)


def resolve_codec_layers(config: Config) -> Config:
    """Return the config with `codec.layers` filled in, by default with the stage boundaries.

    The run stores the result, so it keeps its boundaries when it resumes under another layout.
    """
    skeleton = loading.load_skeleton(config.model)
    depth, width = depth_and_width(skeleton)
    stages = stage_layer_ranges(skeleton, config.parallel)
    stage_boundaries = tuple(layers.start for layers in stages[1:])
    codec = config.codec.model_copy(update={"layers": config.codec.layers or stage_boundaries})
    _check_fits_model(codec, depth, width)
    _log_codec(codec, width, stage_boundaries)
    if stage_boundaries:
        _warn_about_weight_traffic(config, skeleton)
    if stage_boundaries and config.algorithm.teacher:
        log.warning(
            "The codec does not compress the teacher's hidden states, so the traffic between "
            "stages falls by less than 3x."
        )
    return config.model_copy(update={"codec": codec})


def _check_fits_model(codec: CodecConfig, depth: int, width: int) -> None:
    if codec.layers[-1] >= depth:
        raise UserError(
            f"`codec.layers` has {codec.layers[-1]}, but the model has {depth} layers. A boundary "
            f"is named by the layer that it comes before: from 1 to {depth - 1}."
        )
    for key in ("rank", "k", "outliers"):
        if key in OPTIONS[codec.name] and getattr(codec, key) > width:
            raise UserError(f"`codec.{key}` must not exceed the model's hidden size, {width}.")
    if codec.name == "mask" and not all(codec.kept_channels_at(n, width) for n in codec.layers):
        raise UserError(
            f"`codec.{'p_by_boundary' if codec.p_by_boundary else 'p'}` would keep none of the "
            f"model's {width} channels. Lower it to {1 - 1 / width:.4f} or less."
        )


def _log_codec(codec: CodecConfig, width: int, stage_boundaries: tuple[int, ...]) -> None:
    keys = [key for key in OPTIONS[codec.name] if key not in ("p", "p_by_boundary")]
    keys += ["dense_every"] if codec.dense_every else []
    options = " ".join(f"{key}={getattr(codec, key)}".lower() for key in keys)
    log.info("Codec: %s, with %s.", codec.name, options)
    for layer in codec.layers:
        how = "between stages" if layer in stage_boundaries else "simulated"
        log.info("  Before layer %d (%s): %s.", layer, how, _describe_payload(codec, layer, width))
    if any(_bytes_per_token(codec, layer, width)[0] > 4 * width for layer in codec.layers):
        log.warning("This codec sends more than a dense boundary does, so it saves no traffic.")
    if uncoded := [layer for layer in stage_boundaries if layer not in codec.layers]:
        log.warning(
            "The stage boundaries before layers %s are not in `codec.layers`, so they are not "
            "compressed.",
            uncoded,
        )


def _bytes_per_token(codec: CodecConfig, layer: int, width: int) -> tuple[int, int]:
    """Return the average bytes per token that are sent forward and backward."""
    token = RandomStreamKey(0, layer, 0, *torch.zeros(2, 1, dtype=torch.long))
    fixed_size = codec.model_copy(update={"exact_k": True})
    boundary_codec = make_boundary_codec(fixed_size, token, width, torch.zeros(width, codec.rank))
    return boundary_codec.size("forward"), boundary_codec.size("backward")


def _describe_payload(codec: CodecConfig, layer: int, width: int) -> str:
    size_varies = codec.name == "mask" and not codec.exact_k
    forward, backward = _bytes_per_token(codec, layer, width)
    rounds_all = codec.name in ("quant", "rotation")
    values = f"{width} values" if rounds_all else f"{forward // 4} of {width} values"
    dropped = f"p={codec.p_at(layer)}, " if codec.name == "mask" else ""
    basis = f"; Q is {4 * width * codec.rank} bytes" if codec.low_rank else ""
    return (
        f"{dropped}{'about ' * size_varies}{values} a token, in {forward} bytes forward and "
        f"{backward} back, {(forward + backward) / (8 * width):.1%} of dense{basis}"
    )


def _warn_about_weight_traffic(config: Config, skeleton: PreTrainedModel) -> None:
    """Warn about weights and weight gradients that travel between the stages uncompressed."""
    first, last = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    lora, sizes = bool(config.model.lora.rank), {}
    if first.weight is last.weight and not lora and config.algorithm.name != "reward_model":
        sizes["the tied embeddings' gradient"] = 2 * first.weight.numel()
    if not config.algorithm.offline and not (lora and config.separate_samplers):
        parameters = sum(weight.numel() for weight in skeleton.parameters())
        sizes["the samplers' weights"] = parameters * (config.parallel.pipeline - 1)
    if sizes:
        log.warning(
            "The codec does not compress other data that is sent between stages in each step: %s. "
            "Use LoRA%s to avoid this traffic.",
            " and ".join(f"{what} ({4 * size / 1e6:,.1f} MB)" for what, size in sizes.items()),
            "" if config.algorithm.offline else " with `placement.samplers`",
        )
