"""The basis Q of the low-rank codecs. It follows the hidden states by power iteration."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_DEPENDENCE_TOLERANCE = 1e-6
"""A column is dependent if orthogonalizing leaves at most this fraction of its norm."""


class Basis:
    """The orthonormal basis Q of one boundary, which tracks the hidden states by power iteration.

    `q`, `sketch` and `last_refresh` change in place, so a checkpoint can be loaded into them.
    """

    def __init__(self, seed: int, layer: int, width: int, rank: int, device: torch.device) -> None:
        gaussian = np.random.default_rng((seed, layer)).standard_normal((width, rank))
        self._initial_q = _qr(torch.from_numpy(gaussian))[0]
        self.q = self._initial_q.float().contiguous().to(device)
        self.sketch = torch.zeros_like(self.q)
        """V, summed over all ranks and all updates since the last refresh."""
        self.last_refresh = torch.tensor([1])
        """The step in which the current Q was first used."""
        self._local_sketch = torch.zeros_like(self.q)

    def observe(self, rows: Tensor, counts: Tensor) -> None:
        """Add M^T (M Q) to this rank's sketch, where M repeats each of `rows` `counts` times."""
        self._local_sketch.addmm_(rows.T, counts[:, None] * (rows @ self.q))

    def discard_local(self) -> None:
        """Discard what this rank has observed in the current update, as before a retry."""
        self._local_sketch.zero_()

    def reduce_sketch(self, all_reduce: Callable[[Tensor], Tensor]) -> None:
        """Add every rank's sketch to V after an update. A checkpoint needs V equal on all ranks."""
        if (total := all_reduce(self._local_sketch)).isfinite().all():
            self.sketch += total
        self.discard_local()

    def refresh(self) -> bool:
        """Set Q = orth(V) and clear V. If no token was observed, keep Q and return False."""
        if seen := bool(self.sketch.any()):
            self.q.copy_(_orthonormalize(self.sketch.cpu().double(), self._initial_q))
        self.sketch.zero_()
        return seen


def _orthonormalize(columns: Tensor, fallback: Tensor) -> Tensor:
    """Orthonormalize `columns`. One that depends on earlier ones is taken from `fallback`."""
    dependent = _qr(columns)[1] <= _DEPENDENCE_TOLERANCE * columns.norm(dim=0)
    return _qr(torch.where(dependent, fallback, columns))[0]


def _qr(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return Q and the diagonal of R of a QR decomposition, with that diagonal non-negative."""
    q, r = torch.linalg.qr(columns)
    return torch.where(r.diagonal() < 0, -q, q), r.diagonal().abs()
