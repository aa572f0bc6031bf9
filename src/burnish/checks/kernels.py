"""The kernel check: a fast kernel is enabled only if it matches plain PyTorch on this model."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.checks import probes
from burnish.checks.harness import TOLERANCE, distance, in_full_precision, require_small_error
from burnish.errors import first_line
from burnish.kernels.cpu.library import can_build
from burnish.kernels.cpu.llama import fused_layers
from burnish.kernels.cpu.operators import CpuDecodeLayout, PanelMatmul
from burnish.kernels.cpu.tree import CpuTreeLayout
from burnish.model.cuda_graphs import Capture, CudaCapture, forbid_host_sync
from burnish.model.network import Kernels, Network

log = logging.getLogger(__name__)

Probe = Callable[[Network], list[Tensor]]
"""Runs a network on a short fixed input, and returns the tensors to compare."""

_ROUNDING_MARGIN = 3
"""In bfloat16, a kernel's error against float32 may be this many times that of plain PyTorch."""


class KernelCandidate(NamedTuple):
    """A fast kernel to try: its name, a function that enables it, and the probes that test it."""

    name: str
    enable: Callable[[Network], Network]
    probes: tuple[Probe, ...]


def choose_kernels(network: Network, longest: int, compiling: bool) -> Network:
    """Return `network` with each fast kernel of its device that passes its check.

    `longest` is the run's maximum sequence length. `compiling` says whether to try `torch.compile`.
    """
    if network.device.type == "cuda":
        return enable_passing(network, list(gpu_candidates(network, longest, compiling)))
    if not (network.packs_sequences and network.float32_on_cpu):
        return network
    if not can_build():
        log.info("Running on PyTorch's kernels. On Linux with gcc, there are faster ones.")
        return network
    return enable_passing(network, list(cpu_candidates(longest)))


def cpu_candidates(longest: int) -> Iterator[KernelCandidate]:
    """Yield the C kernels, in the order in which they are tried."""

    def tree_attention(network: Network) -> Network:
        probes.require_contiguous_windows(network, longest)
        return _with_kernels(network, tree_layout=CpuTreeLayout)

    def decoding(network: Network) -> Network:
        probes.require_contiguous_windows(network, longest)
        return _with_kernels(
            network, prepack=PanelMatmul, decode_layout=CpuDecodeLayout, fuse=fused_layers
        )

    yield KernelCandidate("tree attention", tree_attention, (probes.training,))
    yield KernelCandidate("decoding", decoding, (probes.decoding,))


def gpu_candidates(
    network: Network,
    longest: int,
    compiling: bool,
    capture: Callable[[], Capture] = CudaCapture,
) -> Iterator[KernelCandidate]:
    """Yield the GPU kernels, in the order in which they are tried.

    Each imports Triton only when it is enabled, because some builds of PyTorch lack Triton.
    """

    def tree_attention(network: Network) -> Network:
        from burnish.kernels.gpu.tree import TritonTreeLayout

        probes.require_contiguous_windows(network, longest)
        return _with_kernels(network, tree_layout=TritonTreeLayout)

    def paged_attention(network: Network) -> Network:
        from burnish.kernels.gpu.paged import TritonDecodeLayout

        probes.require_contiguous_windows(network, longest)
        return _with_kernels(network, decode_layout=TritonDecodeLayout)

    def head(network: Network) -> Network:
        from burnish.kernels.gpu.head import FusedHead

        return replace(network, head=FusedHead(**vars(network.head)))

    def graphs(network: Network) -> Network:
        if network.kernels.decode_layout is Kernels.decode_layout:
            raise NotImplementedError("it needs the paged attention kernel")
        if network.device.type == "cuda":
            probes.decoding(_with_kernels(network, capture=lambda: forbid_host_sync))
        return _with_kernels(network, capture=capture)

    both = (probes.training, probes.decoding)
    if network.head.weight is not None:
        yield KernelCandidate("fused head", head, both)
    if network.packs_sequences:
        yield KernelCandidate("tree attention", tree_attention, both)
        yield KernelCandidate("paged attention", paged_attention, (probes.decoding,))
        if compiling:
            yield KernelCandidate("torch.compile", lambda n: _with_kernels(n, compiled=True), both)
        yield KernelCandidate("CUDA graphs", graphs, (probes.decoding,))


def enable_passing(plain: Network, candidates: list[KernelCandidate]) -> Network:
    """Enable the candidates one after another, keeping each that passes and warning of the rest."""

    @cache
    def reference(probe: Probe) -> list[tuple[Tensor, float]]:
        """Return the probe's results in float32, each with the error that a kernel may have."""
        with in_full_precision():
            exact = probe(replace(plain, dtype=torch.float32))
        rounded = exact if plain.float32_on_cpu else probe(plain)
        gaps = (distance(actual, expected) for actual, expected in zip(rounded, exact, strict=True))
        return [(x, TOLERANCE + _ROUNDING_MARGIN * gap) for x, gap in zip(exact, gaps, strict=True)]

    network, passed = plain, []
    for candidate in candidates:
        try:
            faster = candidate.enable(network)
            for probe in candidate.probes:
                for result, (exact, allowed) in zip(probe(faster), reference(probe), strict=True):
                    what = f"results in {probe.__name__}"
                    require_small_error(what, distance(result, exact), allowed)
        except Exception as error:  # Compilers and drivers can raise any kind of error.
            log.warning(
                "The fast path `%s` failed its check, so the slower plain one runs: %s",
                candidate.name,
                first_line(error),
            )
        else:
            network = faster
            passed.append(candidate.name)
    if passed:
        log.info("Fast paths that passed their checks: %s.", ", ".join(passed))
    return network


def _with_kernels(network: Network, **kernels: Any) -> Network:
    return replace(network, kernels=replace(network.kernels, **kernels))
