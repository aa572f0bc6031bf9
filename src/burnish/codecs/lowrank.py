"""`powersgd` and `frlr`: a token crosses as its coordinates in a basis Q that both ends have."""

import torch
from torch import Tensor

from burnish.codecs.mask import Mask
from burnish.distributed.pipeline_transfer import BoundaryCodec, Direction, as_bytes

_EPSILON = 1e-8


class PowerSgdCodec(BoundaryCodec):
    """Forward: h Q Q^T. Backward: G Q Q^T."""

    def __init__(self, rows: int, q: Tensor) -> None:
        super().__init__(rows, len(q))
        self._q = q

    def size(self, way: Direction) -> int:
        return 4 * self.rows * self._q.shape[1]

    def encode(self, values: Tensor, way: Direction) -> Tensor:
        return as_bytes(values @ self._q)

    def decode(self, payload: Tensor, way: Direction) -> Tensor:
        return payload.view(torch.float32).view(self.rows, -1) @ self._q.T


class FrlrCodec(BoundaryCodec):
    """Forward: h P + gamma (m * e), where P = Q Q^T and e = h - h P.

    Backward: G P + gamma (G * m)(I - P). With k channels kept, gamma is H/k if `unbiased`, and
    otherwise min(H/k, |e| / |m * e|), which then crosses too.
    """

    def __init__(self, mask: Mask, q: Tensor, unbiased: bool) -> None:
        super().__init__(mask.rows, mask.width)
        self._mask, self._q, self._unbiased = mask, q, unbiased
        self._cap = self.rows * self.width / len(mask)
        self._gamma: Tensor | float = self._cap

    def size(self, way: Direction) -> int:
        return 4 * sum(self._lengths(way))

    def encode(self, values: Tensor, way: Direction) -> Tensor:
        coordinates = values @ self._q
        if way == "backward":
            return as_bytes(coordinates, self._mask.take(values))
        residual = values.addmm(coordinates, self._q.T, alpha=-1)
        kept = self._mask.take(residual).view(self.rows, -1)
        if self._unbiased:
            return as_bytes(coordinates, kept)
        whole, part = (x.norm(dim=1, keepdim=True) for x in (residual, kept))
        self._gamma = gamma = (whole / part.clamp_min(_EPSILON)).clamp_max(self._cap)
        return as_bytes(coordinates, kept, gamma)

    def decode(self, payload: Tensor, way: Direction) -> Tensor:
        coordinates, kept, gammas = payload.view(torch.float32).split(self._lengths(way))
        if len(gammas):
            self._gamma = gammas[:, None]
        coordinates, sparse = coordinates.view(self.rows, -1), self._mask.put(kept)
        sparse *= self._gamma
        if way == "backward":
            coordinates = coordinates - sparse @ self._q
        return sparse.addmm_(coordinates, self._q.T)

    def _lengths(self, way: Direction) -> list[int]:
        gammas = self.rows * (way == "forward" and not self._unbiased)
        return [self.rows * self._q.shape[1], len(self._mask), gammas]
