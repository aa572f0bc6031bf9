"""The check at start-up: a fast kernel is used only if it gives what the plain path gives."""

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
from burnish.kernels.cpu.operators import CpuDecodeLayout, Panels
from burnish.kernels.cpu.tree import CpuTreeLayout
from burnish.model.cuda_graphs import Capture, CudaCapture, never_waiting
from burnish.model.network import Kernels, Network

log = logging.getLogger(__name__)

Trial = Callable[[Network], list[Tensor]]

_ROUNDING_MARGIN = 3
"""In bfloat16, a kernel may be this many times as far from float32 as the plain path is."""


class KernelCandidate(NamedTuple):
    name: str
    switch_on: Callable[[Network], Network]
    trials: tuple[Trial, ...]


def choose_kernels(network: Network, longest: int, compiling: bool) -> Network:
    """`network` with each of its device's kernels that passes, for up to `longest` tokens."""
    if network.device.type == "cuda":
        return admit(network, list(gpu_candidates(network, longest, compiling)))
    if not (network.shared and network.float32_on_cpu):
        return network
    if not can_build():
        log.info("Running on PyTorch's kernels. On Linux with gcc, there are faster ones.")
        return network
    return admit(network, list(cpu_candidates(longest)))


def cpu_candidates(longest: int) -> Iterator[KernelCandidate]:
    def tree_attention(network: Network) -> Network:
        probes.require_unbroken_windows(network, longest)
        return _with(network, tree_layout=CpuTreeLayout)

    def decoding(network: Network) -> Network:
        probes.require_unbroken_windows(network, longest)
        return _with(network, rearrange=Panels, decode_layout=CpuDecodeLayout, fuse=fused_layers)

    yield KernelCandidate("tree attention", tree_attention, (probes.training,))
    yield KernelCandidate("decoding", decoding, (probes.decoding,))


def gpu_candidates(
    network: Network,
    longest: int,
    compiling: bool,
    capture: Callable[[], Capture] = CudaCapture,
) -> Iterator[KernelCandidate]:
    """Triton is imported only as each is tried: a build of torch may come without it."""

    def tree_attention(network: Network) -> Network:
        from burnish.kernels.gpu.tree import TritonTreeLayout

        probes.require_unbroken_windows(network, longest)
        return _with(network, tree_layout=TritonTreeLayout)

    def paged_attention(network: Network) -> Network:
        from burnish.kernels.gpu.paged import TritonDecodeLayout

        probes.require_unbroken_windows(network, longest)
        return _with(network, decode_layout=TritonDecodeLayout)

    def head(network: Network) -> Network:
        from burnish.kernels.gpu.head import FusedHead

        return replace(network, head=FusedHead(**vars(network.head)))

    def graphs(network: Network) -> Network:
        if network.kernels.decode_layout is Kernels.decode_layout:
            raise NotImplementedError("it needs the paged attention kernel")
        if network.device.type == "cuda":
            probes.decoding(_with(network, capture=lambda: never_waiting))
        return _with(network, capture=capture)

    both = (probes.training, probes.decoding)
    if network.head.weight is not None:
        yield KernelCandidate("fused head", head, both)
    if network.shared:
        yield KernelCandidate("tree attention", tree_attention, both)
        yield KernelCandidate("paged attention", paged_attention, (probes.decoding,))
        if compiling:
            yield KernelCandidate("torch.compile", lambda n: _with(n, compiled=True), both)
        yield KernelCandidate("CUDA graphs", graphs, (probes.decoding,))


def admit(plain: Network, candidates: list[KernelCandidate]) -> Network:
    """Switch the candidates on in turn, each on top of those that passed."""

    @cache
    def standard(trial: Trial) -> list[tuple[Tensor, float]]:
        """The float32 results, each with how far from it another may be."""
        with in_full_precision():
            exact = trial(replace(plain, dtype=torch.float32))
        usual = exact if plain.float32_on_cpu else trial(plain)
        gaps = (distance(ours, theirs) for ours, theirs in zip(usual, exact, strict=True))
        return [(x, TOLERANCE + _ROUNDING_MARGIN * gap) for x, gap in zip(exact, gaps, strict=True)]

    network, passed = plain, []
    for candidate in candidates:
        try:
            faster = candidate.switch_on(network)
            for trial in candidate.trials:
                for result, (exact, allowed) in zip(trial(faster), standard(trial), strict=True):
                    what = f"results in {trial.__name__}"
                    require_small_error(what, distance(result, exact), allowed)
        except Exception as error:  # compilers and drivers fail in any way at all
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


def _with(network: Network, **kernels: Any) -> Network:
    return replace(network, kernels=replace(network.kernels, **kernels))
