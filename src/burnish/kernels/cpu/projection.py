"""The lookup of the activation cache in C (projection.h)."""

import torch
from torch import Tensor

from burnish.kernels.cpu.library import address, addresses, library

_DIRECTIONS = 8
"""The number of random vectors with which a cached activation is verified (Freivalds' check). It
equals `DIRECTIONS` in projection.h."""


def project_rows(
    x: Tensor, vectors: Tensor, rows: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Select `rows` of `x` in C. Returns them, and their dot products with eight `vectors`.

    It takes the same arguments as `project_rows` in `model/matmul.py`.
    """
    x, width, indices = x.contiguous(), x.shape[1], None
    if vectors.shape != (_DIRECTIONS, width):
        raise ValueError(f"the vectors must be {[_DIRECTIONS, width]}, not {[*vectors.shape]}")
    if rows is None:
        out = x
    else:
        rows = rows.long().contiguous()
        out = x.new_empty(len(rows), width) if out is None else out
        if out.shape != (len(rows), width) or ((rows < 0) | (rows >= len(x))).any():
            raise IndexError(f"cannot select these rows of {[*x.shape]} into {[*out.shape]}")
        indices = rows.data_ptr()
    projected = vectors.new_empty(len(out), _DIRECTIONS)
    tensors = (address(projected), *addresses(x.dtype, out, x), indices, address(vectors))
    library(x.dtype).project_rows(*tensors, len(out), width, torch.get_num_threads())
    return out, projected
