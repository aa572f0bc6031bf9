"""CPU offloading for Megatron's parameter, gradient and optimizer buffers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from burnish.model.device import release_memory


class CpuOffloader:
    """Keeps tensors in host memory while they are not in use.

    It resizes their storage to zero and refills it later, so Megatron's views into a buffer stay
    valid.
    """

    def __init__(self, tensors: Iterable[Tensor] = (), keep_values: bool = True) -> None:
        """Offload `tensors` now. Without `keep_values`, their contents are discarded."""
        found = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors}
        self._storages = [(storage, storage.nbytes()) for storage in found.values()]
        self._copies = [
            torch.empty(size, dtype=torch.uint8, pin_memory=x.device.type == "cuda")
            for x, size in (self._storages if keep_values else ())
        ]
        self._users = 0
        self._offload(changed=True)

    @contextmanager
    def using(self, changing: bool = False) -> Iterator[None]:
        """Keep the tensors on the device inside this context. Set `changing` to save writes.

        A nested call does nothing, so the outermost call must set `changing`.
        """
        if not self._users:
            for storage, size in self._storages:
                storage.resize_(size)
            for (storage, _), copy in zip(self._storages, self._copies, strict=False):
                storage.copy_(copy.untyped_storage())
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._offload(changing)

    def _offload(self, changed: bool) -> None:
        for (storage, _), copy in zip(
            self._storages, self._copies if changed else (), strict=False
        ):
            copy.untyped_storage().copy_(storage)
        for storage, _ in self._storages:
            storage.resize_(0)
        if self._storages:
            release_memory(self._storages[0][0].device)
