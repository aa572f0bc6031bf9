"""The kernel check: a fast kernel is enabled only if it matches plain PyTorch on this model.

Its probes are short training and decoding passes through the real model.
"""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from burnish.checks.decoding import decode_logits
from burnish.checks.experts import use_grouped_experts
from burnish.checks.harness import (
    TOLERANCE,
    CheckFailed,
    distance,
    in_full_precision,
    require_small_error,
)
from burnish.inference.sampling import TokenRng, sample_tokens
from burnish.kernels.cpu.head import CpuFusedHead
from burnish.kernels.cpu.library import DTYPE_FLAGS, can_build
from burnish.kernels.cpu.llama import fused_layers
from burnish.kernels.cpu.llama_training import fused_parts
from burnish.kernels.cpu.operators import CpuPagedLayout, CpuTreeLayout, PanelMatmul, sample_rows
from burnish.kernels.cpu.projection import project_rows
from burnish.model import hf_layers, lora, moe, training_matmul
from burnish.model.attention import AttentionMaskRule, AttentionSpec, TreeLayout
from burnish.model.cuda_graphs import Capture, CudaCapture, forbid_host_sync
from burnish.model.hf_config import context_length
from burnish.model.kv_cache import PAGE
from burnish.model.network import Kernels, Network
from burnish.model.prefix_tree import build_tree
from burnish.redaction import redact
from burnish.types import Distribution, TokenIds

log = logging.getLogger(__name__)

Probe = Callable[[Network], list[Tensor]]
"""Runs a network on a short fixed input, and returns the tensors to compare."""

_MAX_TIMES_PLAIN_ERROR = 3
"""A kernel's allowed error in a 16-bit dtype, as a multiple of plain PyTorch's error in that dtype.
Both errors are measured against float32."""
_MAX_ERROR_CHARACTERS = 4000
"""How many characters are logged from the end of an error message. A compiler's first line seldom
has the cause."""
_DECODE_STEPS = 3
_POSITIONS_CHECKED = 64


class KernelCandidate(NamedTuple):
    """A fast kernel to try: its name, a function that enables it, and the probes that test it."""

    name: str
    enable: Callable[[Network], Network]
    probes: tuple[Probe, ...]
    fallback: "KernelCandidate | None" = None
    """The kernel to try if this one fails."""


def choose_kernels(
    network: Network, max_seq_len: int, compiling: bool, is_sampler: bool = True
) -> Network:
    """Return `network` with each fast kernel of its device that passes its check.

    `max_seq_len` is the run's maximum sequence length. `compiling` says whether to try
    `torch.compile`. If `is_sampler` is false, a CPU skips the check of decoding, because that check
    copies the weights.
    """
    if network.device.type == "cuda":
        return enable_passing(network, gpu_candidates(network, max_seq_len, compiling))
    if not (network.packs_sequences and network.dtype in DTYPE_FLAGS):
        return network
    if not can_build():
        log.info("Running on PyTorch's kernels. On Linux with gcc, there are faster ones.")
        return network
    use = partial(_with_kernels, max_seq_len=max_seq_len)
    tree_attention = partial(use, tree_layout=CpuTreeLayout)
    decoding = partial(
        use,
        prepack=PanelMatmul,
        # Prepacking merges a LoRA adapter into the weights, where bfloat16 would round it away.
        prepack_dtype=torch.float32 if lora.has_adapter(network.module) else network.dtype,
        paged_layout=CpuPagedLayout,
        fuse=fused_layers,
        sample_rows=sample_rows,
    )
    candidates = [
        KernelCandidate("tree attention", tree_attention, (probe_training,)),
        KernelCandidate("training", with_cpu_training, (probe_training, probe_project_rows)),
    ]
    if is_sampler:
        candidates.append(KernelCandidate("decoding", decoding, (probe_decoding, probe_sampling)))
    return enable_passing(network, candidates)


def with_cpu_training(network: Network) -> Network:
    """Return `network` with the C kernels for the learner's passes, other than attention."""
    network = replace(network, head=CpuFusedHead(**vars(network.head)))
    uses_onednn = network.dtype == torch.float32 and training_matmul.prefers_onednn()
    fuse_parts = _fused_parts_on_onednn if uses_onednn else fused_parts
    return network.with_kernels(project_rows=project_rows, fuse_parts=fuse_parts)


def _fused_parts_on_onednn(layer: nn.Module) -> hf_layers.Forwards:
    return fused_parts(layer) | training_matmul.onednn_forwards(layer)


def gpu_candidates(
    network: Network,
    max_seq_len: int,
    compiling: bool,
    capture: Callable[[], Capture] = CudaCapture,
) -> Iterator[KernelCandidate]:
    """Yield the GPU kernels, in the order in which they are tried.

    Each imports Triton only when it is enabled, because some builds of PyTorch lack Triton.
    """

    def tree_attention(network: Network) -> Network:
        from burnish.kernels.gpu.attention import TritonTreeLayout

        return _with_kernels(network, max_seq_len, tree_layout=TritonTreeLayout)

    def flex_attention(network: Network) -> Network:
        from burnish.kernels.flex import FlexTreeLayout

        return _with_kernels(network, max_seq_len, tree_layout=FlexTreeLayout)

    def paged_attention(network: Network) -> Network:
        from burnish.kernels.gpu.paged_attention import TritonPagedLayout

        return _with_kernels(network, max_seq_len, paged_layout=TritonPagedLayout)

    def head(network: Network) -> Network:
        from burnish.kernels.gpu.head import FusedHead

        return replace(network, head=FusedHead(**vars(network.head)))

    def graphs(network: Network) -> Network:
        if network.kernels.paged_layout is Kernels.paged_layout:
            raise NotImplementedError("it needs the paged attention kernel")
        if network.device.type == "cuda":
            probe_decoding(network.with_kernels(capture=lambda: forbid_host_sync))
        return network.with_kernels(capture=capture)

    both = (probe_training, probe_decoding)
    if moe.expert_modules(network.module):
        # This changes the module in place, so it comes before any reference is computed.
        yield KernelCandidate("grouped experts", use_grouped_experts, ())
    if network.head.weight is not None:
        yield KernelCandidate("fused head", head, both)
    if network.packs_sequences:
        flex = KernelCandidate("FlexAttention", flex_attention, (probe_training, probe_scoring))
        yield KernelCandidate("tree attention", tree_attention, both, fallback=flex)
        yield KernelCandidate("paged attention", paged_attention, (probe_decoding,))
        # A hybrid model's mixers get a new `forward` in each pass, so it is not compiled.
        if compiling and not network.is_hybrid:
            yield KernelCandidate("torch.compile", lambda n: n.with_kernels(compiled=True), both)
        yield KernelCandidate("CUDA graphs", graphs, (probe_decoding,))


def enable_passing(plain: Network, candidates: Iterable[KernelCandidate]) -> Network:
    """Return `plain` with each candidate kernel that matches its results. Warns of the others."""

    @cache
    def reference(probe: Probe) -> list[tuple[Tensor, float]]:
        """Return the probe's results in float32, each with the error that a kernel may have."""
        with in_full_precision():
            exact = probe(replace(plain, dtype=torch.float32))
        rounded = exact if plain.float32_on_cpu else probe(plain)
        errors = [distance(*pair) for pair in zip(rounded, exact, strict=True)]
        if not all(map(math.isfinite, errors)):  # An infinite tolerance would pass any kernel.
            raise CheckFailed(
                f"it cannot be checked, because plain PyTorch itself overflows in {plain.dtype} on "
                f"the test input.{' Try model.dtype=float32.' * (plain.dtype == torch.float16)}"
            )
        allowed = (TOLERANCE + _MAX_TIMES_PLAIN_ERROR * error for error in errors)
        return list(zip(exact, allowed, strict=True))

    network, passed, untried = plain, [], list(candidates)
    while untried:
        candidate = untried.pop(0)
        try:
            faster = candidate.enable(network)
            for probe in candidate.probes:
                for result, (exact, allowed) in zip(probe(faster), reference(probe), strict=True):
                    what = f"results in {probe.__name__.removeprefix('probe_')}"
                    require_small_error(what, distance(result, exact), allowed)
        except Exception as error:  # Compilers and drivers can raise any kind of error.
            if fallback := candidate.fallback:
                untried.insert(0, fallback)
            log.warning(
                "The fast path `%s` failed its check, so %s: %s",
                candidate.name,
                f"{fallback.name} is tried" if fallback else "the slower plain one runs",
                redact(str(error)).strip()[-_MAX_ERROR_CHARACTERS:] or type(error).__name__,
            )
        else:
            network = faster
            passed.append(candidate.name)
    if passed:
        log.info("Fast paths that passed their checks: %s.", ", ".join(passed))
    return network


def probe_training(network: Network) -> list[Tensor]:
    """Run a short training pass. Returns log-probs, entropies and projected gradients.

    The input is long enough to span several tiles of a GPU kernel. The gradients are those of the
    head and the first layer.
    """
    prompt, first, second, other = _make_tokens(network, 45, 20, 19, 47)
    sequences = [prompt + first, prompt + second, prompt[:3] + other]
    tree = build_tree(sequences, network.packs_sequences)
    head, first_layer = network.head, hf_layers.decoder_layers(network.module)[:1]
    in_layer: list[Tensor] = [p for layer in first_layer for p in layer.parameters()]
    # The groups are compared separately, so that large tensors cannot hide an error in small ones,
    # such as the attention sinks.
    groups: list[list[Tensor]] = [
        [p for p in (head.weight, head.bias) if p is not None],
        [p for p in in_layer if p.dim() > 1],
        [p for p in in_layer if p.dim() == 1],
    ]
    groups = [[p for p in group if p.requires_grad] for group in groups]
    with torch.enable_grad():
        with network.autocast_context():
            targets = network.ids(tree.tokens[::-1])
            scores = head.score(network.features(tree), targets, Distribution(0.9))
        total = scores.logprob.sum() + scores.entropy.sum()
        parameters = [p for group in groups for p in group]
        found = torch.autograd.grad(total, parameters, materialize_grads=True) if parameters else []
        grads = dict(zip(parameters, found, strict=True))
    sketches = [torch.cat([_sketch(grads[p]) for p in group]) for group in groups if group]
    return [*(x.detach() for x in scores), *sketches]


@torch.no_grad()
def probe_scoring(network: Network) -> list[Tensor]:
    """Run a short forward pass without gradients, and return its features.

    `torch.compile` builds a separate graph for such a pass, so `probe_training` does not cover it.
    """
    prompt, first, second = _make_tokens(network, 150, 9, 140)
    with network.autocast_context():
        return [network.features(build_tree([prompt + first, prompt + second])).float()]


def _sketch(x: Tensor) -> Tensor:
    """Reduce a gradient to a vector that is small enough to keep, and depends on every element."""
    mix = torch.arange(x.shape[-1], device=x.device).cos()
    return x if x.dim() == 1 else (x @ mix).flatten()


def probe_project_rows(network: Network) -> list[Tensor]:
    """Run the activation cache's `project_rows` kernel on fixed inputs, and return its results."""
    table = torch.arange(20 * 101.0).cos().square().view(20, 101)
    project, vectors, table = network.kernels.project_rows, table[:8], table.to(network.dtype)
    return [*project(table, vectors, torch.tensor([19, 0, 7, 7])), project(table, vectors)[1]]


def probe_decoding(network: Network) -> list[Tensor]:
    """Run a short prefill and a few decode steps, in which a sequence ends. Returns the logits."""
    long, short = _make_tokens(network, PAGE + 3, 2 * _DECODE_STEPS)
    fed = (long * _DECODE_STEPS)[: _DECODE_STEPS + 1]
    # The first two prompts share a whole KV cache page, and the third copies that page's start.
    cases = [(long, fed[:-2]), (long, fed[1:]), (long[:2] + short, fed[:-1])]
    logits = decode_logits(network, cases)
    return [torch.stack([x[0] for x in logits]), torch.cat([x[1:] for x in logits])]


def probe_sampling(network: Network) -> list[Tensor]:
    """Sample from a few rows of fixed logits. Returns the tokens and their log-probs."""
    logits, rngs = torch.arange(8 * 101.0).cos().view(8, 101), [TokenRng([n]) for n in range(8)]
    sampled = sample_tokens(logits, [Distribution()] * 8, rngs, network.kernels.sample_rows)
    return [x.float() for x in sampled]


@torch.no_grad()
def _with_kernels(network: Network, max_seq_len: int, **kernels: Any) -> Network:
    """Return `network` with these kernels, or raise if they do not support its attention masks.

    The kernels assume that each position attends to one contiguous window that ends at itself. A
    short probe cannot verify this, so the masks are evaluated at the length `max_seq_len`.
    """
    rules: set[AttentionMaskRule] = set()

    class RuleCollector(TreeLayout):
        def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: AttentionSpec) -> Tensor:
            rules.add(layer.rule)
            return super().attend(query, key, value, layer)

    layout = RuleCollector(build_tree([(1, 1)]), network.device)
    network.run_packed(network.ids([1, 1]), layout.positions, layout)
    keys = torch.arange(max_seq_len, device=network.device)
    queries = keys.flip(0)[:: max(1, max_seq_len // _POSITIONS_CHECKED), None]
    for rule in rules:
        window = (rule.earliest(queries, max_seq_len) <= keys) & (keys <= queries)
        if not torch.equal(rule.sees(queries, keys), window):
            raise NotImplementedError("the model's attention has a pattern other than a window")
    return network.with_kernels(**kernels)


def _make_tokens(network: Network, *lengths: int) -> list[TokenIds]:
    """Return fixed token sequences of these `lengths`, scaled down for a short model context.

    No sequence contains token 0. After that token, SmolVLM's gradient is so ill-conditioned that
    rounding the embeddings differently moves plain PyTorch's own result by more than the tolerance.
    """
    vocabulary = network.module.config.get_text_config().vocab_size
    probe_len = lengths[0] + lengths[1]
    context = min(probe_len, context_length(network.module.config) or probe_len)
    return [
        tuple(
            (11 * run + 7 * position + position**2) % vocabulary or 1
            for position in range(length * context // probe_len)
        )
        for run, length in enumerate(lengths)
    ]
