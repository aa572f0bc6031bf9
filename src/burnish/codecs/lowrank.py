"""The `powersgd` and `frlr` codecs, which project hidden states onto a low-rank basis Q."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from burnish.codecs.mask import Mask
from burnish.distributed.pipeline_transfer import BoundaryCodec, Direction, as_bytes

_EPSILON = 1e-8
_DEPENDENCE_TOLERANCE = 1e-6
"""The relative threshold for treating a column as linearly dependent on the earlier columns.

A column is dependent if orthogonalizing it leaves at most this fraction of its norm.
"""


class PowerSgdCodec(BoundaryCodec):
    """Projects onto the basis Q: hidden states h arrive as h Q Q^T, and gradients G as G Q Q^T."""

    def __init__(self, rows: int, q: Tensor) -> None:
        super().__init__(rows, len(q))
        self._q = q

    def size(self, direction: Direction) -> int:
        return 4 * self.rows * self._q.shape[1]

    def encode(self, values: Tensor, direction: Direction) -> Tensor:
        return as_bytes(values @ self._q)

    def decode(self, payload: Tensor, direction: Direction) -> Tensor:
        return payload.view(torch.float32).view(self.rows, self._q.shape[1]) @ self._q.T


class FrlrCodec(BoundaryCodec):
    """Sends the projection onto the basis Q, plus k random channels of the residual.

    With P = Q Q^T, the residual e = h - h P and the mask m, hidden states h arrive as
    h P + gamma (m * e), and gradients G as G P + gamma (G * m)(I - P). For hidden size H, gamma is
    H/k if `unbiased`. Otherwise it is min(H/k, |e| / |m * e|), and is sent forward too.
    """

    def __init__(self, mask: Mask, q: Tensor, unbiased: bool) -> None:
        super().__init__(mask.rows, mask.width)
        self._mask, self._q, self._unbiased = mask, q, unbiased
        self._k = len(mask) // self.rows if self.rows else 1
        self._max_gamma = self.width / self._k
        self._gamma: Tensor | float = self._max_gamma

    def size(self, direction: Direction) -> int:
        return 4 * sum(self._lengths(direction))

    def encode(self, values: Tensor, direction: Direction) -> Tensor:
        coordinates = values @ self._q
        if direction == "backward":
            return as_bytes(coordinates, self._mask.gather(values))
        residual = values.addmm(coordinates, self._q.T, alpha=-1)
        kept = self._mask.gather(residual).view(self.rows, self._k)
        if self._unbiased:
            return as_bytes(coordinates, kept)
        full_norm, kept_norm = (x.norm(dim=1, keepdim=True) for x in (residual, kept))
        self._gamma = gamma = (full_norm / kept_norm.clamp_min(_EPSILON)).clamp_max(self._max_gamma)
        return as_bytes(coordinates, kept, gamma)

    def decode(self, payload: Tensor, direction: Direction) -> Tensor:
        coordinates, kept, gammas = payload.view(torch.float32).split(self._lengths(direction))
        if len(gammas):
            self._gamma = gammas[:, None]
        coordinates = coordinates.view(self.rows, self._q.shape[1])
        sparse = self._mask.scatter(kept)
        sparse *= self._gamma
        if direction == "backward":
            coordinates = coordinates - sparse @ self._q
        return sparse.addmm_(coordinates, self._q.T)

    def _lengths(self, direction: Direction) -> list[int]:
        """Return the payload's counts of basis coordinates, residual channels and scale factors."""
        gammas = self.rows * (direction == "forward" and not self._unbiased)
        return [self.rows * self._q.shape[1], len(self._mask), gammas]


class Basis:
    """An orthonormal basis Q that follows the hidden states' top directions, by power iteration.

    `q`, `sketch` and `last_refresh` change in place, so a checkpoint can be loaded into them.
    """

    def __init__(self, seed: int, layer: int, width: int, rank: int, device: torch.device) -> None:
        gaussian = np.random.default_rng((seed, layer)).standard_normal((width, rank))
        self._initial_q = _qr(torch.from_numpy(gaussian))[0]
        self.q = self._initial_q.float().contiguous().to(device)
        self.sketch = torch.zeros_like(self.q)
        """H^T H Q for hidden states H, summed over all ranks and updates since the last refresh."""
        self.last_refresh = torch.tensor([1])
        """The step in which the current Q was first used."""
        self._local_sketch = torch.zeros_like(self.q)

    def observe(self, rows: Tensor, counts: Tensor) -> None:
        """Accumulate H^T H Q for the power iteration. H is `rows`, weighted by `counts`."""
        self._local_sketch.addmm_(rows.T, counts[:, None] * (rows @ self.q))

    def discard_local(self) -> None:
        """Discard the sum that `observe` has accumulated on this rank, such as before a retry."""
        self._local_sketch.zero_()

    def reduce_sketch(self, all_reduce: Callable[[Tensor], Tensor]) -> None:
        """Sum what `observe` has accumulated over all ranks, and add the total to `sketch`.

        This keeps `sketch` equal on all ranks. A total that is not finite is dropped.
        """
        if (total := all_reduce(self._local_sketch)).isfinite().all():
            self.sketch += total
        self.discard_local()

    def refresh(self) -> bool:
        """Set the basis to the orthonormalized `sketch`, and reset the sketch.

        If the sketch is zero, this keeps the basis and returns False.
        """
        if seen := bool(self.sketch.any()):
            self.q.copy_(_orthonormalize(self.sketch.cpu().double(), self._initial_q))
        self.sketch.zero_()
        return seen


def _orthonormalize(columns: Tensor, fallback: Tensor) -> Tensor:
    """Orthonormalize `columns`, replacing any linearly dependent column with `fallback`'s."""
    dependent = _qr(columns)[1] <= _DEPENDENCE_TOLERANCE * columns.norm(dim=0)
    return _qr(torch.where(dependent, fallback, columns))[0]


def _qr(columns: Tensor) -> tuple[Tensor, Tensor]:
    """Return Q and the diagonal of R of a QR decomposition, with that diagonal non-negative."""
    q, r = torch.linalg.qr(columns)
    return torch.where(r.diagonal() < 0, -q, q), r.diagonal().abs()
