"""The parity check: use our packed attention only if it reproduces the `transformers` logits."""

import logging
from dataclasses import replace

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.checks.decoding import decode_logits
from burnish.checks.harness import (
    PROMPT_LENGTH,
    CheckFailed,
    distance,
    find_failure,
    in_full_precision,
    probe_sequences,
    require_small_error,
)
from burnish.checks.mixers import check_mixers
from burnish.errors import UserError
from burnish.model import hf_attention, hf_config, hf_head
from burnish.model.network import Network
from burnish.model.prefix_tree import build_tree
from burnish.types import TokenIds

log = logging.getLogger(__name__)


@in_full_precision()
def choose_tier(module: PreTrainedModel, wanted: str, max_seq_len: int) -> Network:
    """Wrap `module` in a `Network` that packs sequences, unless that changes its logits.

    `wanted` is the setting `model.tier`, and `max_seq_len` is the run's maximum sequence length.
    The module must be loaded with eager attention, which is the reference.
    """
    probe = probe_sequences(module)
    plain = Network(module, hf_head.measure_head(module), packs_sequences=False)
    with torch.no_grad():
        stock = torch.stack([module(plain.ids([row]), use_cache=False).logits[0] for row in probe])
    if not stock.isfinite().all():
        raise UserError(
            f"The model {module.name_or_path} gives logits that are not finite (NaN or infinite). "
            "Check its weights."
        )

    name = type(module).__name__
    reason = "`model.tier` is plain"
    if wanted != "plain":
        packed = replace(plain, packs_sequences=True)
        failure = find_failure(lambda: _check_tier(packed, probe, stock, max_seq_len))
        if failure is None:
            log.info("%s runs with model.tier=shared: it passed the parity check.", name)
            return packed
        reason = failure
    if wanted == "shared":
        raise UserError(
            f"`model.tier` is shared, but {name} failed the parity check for that tier: {reason}. "
            "Use model.tier=auto."
        )
    if failure := find_failure(lambda: _check_tier(plain, probe, stock, max_seq_len)):
        raise UserError(
            f"{name} is not supported with transformers {transformers.__version__}: even with its "
            f"stock forward pass, {failure}. A newer version may have fixed this model."
        )
    log.info("%s runs with model.tier=plain, which is slower: %s.", name, reason)
    return plain


@torch.no_grad()
def check_float16_range(network: Network) -> None:
    """Raise `UserError` if the model's activations overflow float16, as some families' do."""
    tree = build_tree(probe_sequences(network.module), share=network.packs_sequences)
    with network.autocast_context():
        logits = network.head.logits(network.features(tree))
    if not logits.isfinite().all():
        raise UserError(
            f"The activations of {type(network.module).__name__} overflow float16. Set "
            "model.dtype=float32, or use a GPU that has bfloat16."
        )


def _check_tier(network: Network, probe: list[TokenIds], stock: Tensor, max_seq_len: int) -> None:
    """Set the module's attention for `network`, and compare its logits with the `stock` ones."""
    if network.packs_sequences:
        _check_positions(network.module, max_seq_len)
        hf_attention.set_attention(network.module, hf_attention.OUR_ATTENTION)
        check_mixers(network.module)
    else:
        hf_attention.use_stock_attention(network.module)
    _check_training(network, probe, stock)
    _check_decoding(network, probe, stock)


def _check_positions(module: PreTrainedModel, max_seq_len: int) -> None:
    """Raise if the model handles positions or keys in a way that packing would break.

    The config is inspected, because the probe sequences are too short to show these problems.
    """
    switch = hf_config.rope_switch_length(module)
    if switch is not None and max_seq_len > switch:
        raise CheckFailed(
            f"past {switch} tokens its RoPE depends on the input's length, so on such sequences "
            "sampler and learner will differ"
        )
    if hf_config.scales_by_row_index(module):
        raise CheckFailed("it scales attention by a token's index in the packed row")
    if hf_config.compresses_keys(module):
        raise CheckFailed("its compressed attention cannot be packed")


def _check_training(network: Network, probe: list[TokenIds], stock: Tensor) -> None:
    """Check the logits of the training pass, and that packed sequences are independent."""
    tree = build_tree(probe, share=network.packs_sequences)
    embedded: list[Tensor] = []

    def capture(_: nn.Module, inputs: object, output: Tensor) -> Tensor:
        # The output of a frozen embedding does not require a gradient.
        embedded.append(output if output.requires_grad else output.requires_grad_().clone())
        return embedded[-1]

    with torch.enable_grad(), network.module.get_input_embeddings().register_forward_hook(capture):
        features = network.features(tree)
        if network.packs_sequences:
            # A leak between sequences through a small weight could stay within any tolerance. So
            # test that the gradient at the other sequences' tokens is exactly zero.
            last = max(tree.paths, key=max)
            (grad,) = torch.autograd.grad(features[last[-1]].square().sum(), embedded[0])
            if grad[0].index_fill(0, network.ids(last), 0).any():
                raise CheckFailed("its layers carry state from one packed sequence to the next")
    with torch.no_grad():
        _compare("training", network.head.logits(features)[network.ids(tree.paths)], stock)


def _check_decoding(network: Network, probe: list[TokenIds], stock: Tensor) -> None:
    """Check the logits of a prefill and of each decode step."""
    rows = [probe[0][:-1], *probe[1:]]  # The first sequence ends one step early.
    found = decode_logits(network, [(row[:PROMPT_LENGTH], row[PROMPT_LENGTH:]) for row in rows])
    for row, logits, expected in zip(rows, found, stock, strict=True):
        _compare("prefill", logits[0], expected[PROMPT_LENGTH - 1])
        _compare("decoding", logits[1:], expected[PROMPT_LENGTH : len(row)])


def _compare(phase: str, logits: Tensor, stock: Tensor) -> None:
    require_small_error(f"logits in {phase}", distance(logits, stock))
