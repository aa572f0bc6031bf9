"""The basis Q of the low-rank codecs. It follows the hidden states by power iteration."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_NEGLIGIBLE = 1e-6
"""A column with no more than this share of its length left is float32's rounding."""


class Basis:
    """Of one boundary. Q, V and `last` change in place, so a checkpoint can be read into them."""

    def __init__(self, seed: int, layer: int, width: int, rank: int, device: torch.device) -> None:
        gaussian = np.random.default_rng((seed, layer)).standard_normal((width, rank))
        self._frame = _factors(torch.from_numpy(gaussian))[0]
        self.q = self._frame.float().contiguous().to(device)
        self.sketch = torch.zeros_like(self.q)
        """V, of all ranks' updates since `last`."""
        self.last = torch.tensor([1])
        """The step in which Q was first used."""
        self._own = torch.zeros_like(self.q)

    def observe(self, rows: Tensor, counts: Tensor) -> None:
        """V += M^T (M Q), where M has each of the `rows` so many times."""
        self._own.addmm_(rows.T, counts[:, None] * (rows @ self.q))

    def forget(self) -> None:
        """What this rank has observed in an update that starts again."""
        self._own.zero_()

    def collect(self, total: Callable[[Tensor], Tensor]) -> None:
        """After an update. V is then the same on all ranks, as a checkpoint needs."""
        if (found := total(self._own)).isfinite().all():
            self.sketch += found
        self.forget()

    def refresh(self) -> bool:
        """Q = orth(V). Whether it changed: a window that saw no token leaves Q as it is."""
        if seen := bool(self.sketch.any()):
            self.q.copy_(orthonormal(self.sketch.cpu().double(), self._frame))
        self.sketch.zero_()
        return seen


def orthonormal(columns: Tensor, frame: Tensor) -> Tensor:
    """The Q factor, after `frame`'s columns have replaced any that depend on earlier ones."""
    lost = _factors(columns)[1] <= _NEGLIGIBLE * columns.norm(dim=0)
    return _factors(torch.where(lost, frame, columns))[0]


def _factors(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Q, and the diagonal of R, which is made non-negative."""
    q, r = torch.linalg.qr(columns)
    return torch.where(r.diagonal() < 0, -q, q), r.diagonal().abs()
