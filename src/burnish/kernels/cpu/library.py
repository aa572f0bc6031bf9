"""Compiles and loads the C kernels, and declares their structs for `ctypes`."""

import ctypes
import platform
import shutil
import subprocess
import tempfile
from ctypes import POINTER, Structure, c_float, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.model.kv_cache import PAGE

FLAGS = (
    *("-O3", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-trapping-math"),
    # Otherwise gcc leaves some multiply-adds unfused on AMD CPUs, depending on a tile's height,
    # and a row's last bits would depend on the batch.
    "--param=avoid-fma-max-bits=0",
)
DTYPE_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}
"""The compute dtypes that the kernels support, with the compiler flags that select them."""


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class CLinear(Structure):
    """Mirrors `Linear` in product.h."""

    _fields_ = _fields(c_void_p, "panels bias") + _fields(c_int64, "depth width")


class CBatch(Structure):
    """Mirrors `Batch` in paged.h."""

    _fields_ = (
        *_fields(c_void_p, "positions sequences page_tables copies"),
        *_fields(c_int64, "rows table_width copy_count threads"),
    )


class CAttention(Structure):
    """Mirrors `Attention` in paged.h."""

    _fields_ = (
        *_fields(c_void_p, "keys values sinks earliest"),
        *_fields(c_int64, "heads kv_heads size dim value_dim"),
        *_fields(c_float, "scale softcap"),
    )


class CNorm(Structure):
    """Mirrors `Norm` in layer.h."""

    _fields_ = (("gain", c_void_p), ("eps", c_float))


class CLayerWeights(Structure):
    """Mirrors `Weights` in layer.h."""

    _fields_ = (("linears", CLinear * 7), ("norms", CNorm * 4), ("saved", c_void_p * 7))


class CDecoder(Structure):
    """Mirrors `Decoder` in layer.h."""

    _fields_ = (
        ("layers", POINTER(CLayerWeights)),
        ("frequencies", c_void_p),
        ("layer_count", c_int64),
        ("rope_scale", c_float),
        ("final_norm", CNorm),
    )


class CTree(Structure):
    """Mirrors `Tree` in tree.h."""

    _fields_ = (
        *_fields(c_void_p, "query key value sinks out lse positions reach earliest"),
        *_fields(c_int64, "tokens heads kv_heads dim value_dim threads"),
        ("scale", c_float),
    )


def can_build() -> bool:
    """Return whether the C kernels can be compiled, which needs Linux with gcc.

    There, gcc and PyTorch use the same OpenMP runtime. Another compiler would add a second thread
    pool that competes with PyTorch's.
    """
    return platform.system() == "Linux" and shutil.which("gcc") is not None


def library(dtype: torch.dtype = torch.float32) -> ctypes.CDLL:
    """Return the kernels for the compute dtype `dtype`, building them on the first call."""
    return _build(FLAGS + DTYPE_FLAGS[dtype])


def panel_width() -> int:
    """Return how many output columns the C matmul computes at once, given the SIMD width."""
    return c_int64.in_dll(library(), "panel_width").value


@cache
def _build(flags: tuple[str, ...]) -> ctypes.CDLL:
    """Compile and load the library.

    Each process spends a few seconds on this, so that it never loads a stale build, or one made for
    another CPU.
    """
    source = str(Path(__file__).with_name("library.c"))
    with tempfile.TemporaryDirectory() as folder:
        target = str(Path(folder, "kernels.so"))
        command = ["gcc", *flags, f"-DPAGE={PAGE}", "-shared", "-fPIC", source, "-lm", "-o", target]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise RuntimeError(f"gcc failed: {' '.join(result.stderr.split())[:200]}")
        built = ctypes.CDLL(target)
    signatures: dict[str, list[Any]] = {
        "product": [POINTER(CLinear), c_void_p, c_void_p, c_int64, c_int64],
        "write_cache": [POINTER(CBatch), POINTER(CAttention), c_void_p, c_void_p],
        "attend": [POINTER(CBatch), POINTER(CAttention), c_void_p, c_void_p],
        "layer": [POINTER(CLayerWeights), POINTER(CBatch), POINTER(CAttention), *[c_void_p] * 6],
        "decoder": [POINTER(CDecoder), POINTER(CBatch), POINTER(CAttention), *[c_void_p] * 5],
        "sample": [*[c_void_p] * 4, *[c_int64] * 4],
        "tree_forward": [POINTER(CTree)],
        "tree_backward": [POINTER(CTree), c_int64, *[c_void_p] * 5],
        "project_rows": [*[c_void_p] * 5, *[c_int64] * 3],
        "rms_norm_forward": [*[c_void_p] * 4, c_float, *[c_int64] * 3],
        "rms_norm_backward": [*[c_void_p] * 6, *[c_int64] * 4],
        "swiglu_forward": [*[c_void_p] * 3, *[c_int64] * 2],
        "swiglu_backward": [*[c_void_p] * 5, *[c_int64] * 2],
        "rope": [*[c_void_p] * 4, *[c_int64] * 5],
        "softmax_forward": [*[c_void_p] * 4, c_float, *[c_int64] * 3],
        "softmax_backward": [*[c_void_p] * 6, c_float, c_float, *[c_int64] * 3],
    }
    for name, arguments in signatures.items():
        if hasattr(built, name):  # Some kernels are only in the float32 build.
            getattr(built, name).argtypes = arguments
    return built


def address(x: Tensor | None, dtype: torch.dtype = torch.float32) -> int | None:
    """Return a tensor's data pointer for C. The caller must keep the tensor alive.

    It must be a contiguous CPU tensor of `dtype`. C would misread any other tensor, or overrun it.
    """
    if x is None:
        return None
    if x.dtype is not dtype or not x.is_cpu or not x.is_contiguous():
        raise TypeError(f"this C kernel takes only contiguous {dtype} tensors on the CPU")
    return x.data_ptr()


def addresses(dtype: torch.dtype, *tensors: Tensor) -> list[int | None]:
    """Return the `address` of each of `tensors`, which must all be of `dtype`."""
    return [address(x, dtype) for x in tensors]
