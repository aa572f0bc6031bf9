"""A rank's part in sending the policy's weights to samplers. Every rank helps to gather them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from burnish.errors import first_line
from burnish.learner.stores import Store
from burnish.parallel.buckets import Receipt, checksum, make_bucket, pour
from burnish.parallel.meeting import Link


def send_over(
    links: Mapping[str, Link], store: Store, megabytes: int, device: torch.device
) -> tuple[Receipt, dict[str, str]]:
    """Whatever is trained, so under LoRA the adapter. The second is why any link broke."""
    sums, broken = {}, dict[str, str]()

    def gathered() -> Iterator[Tensor]:
        for name, weight in store.weights.gathered(trained=True):
            if links:
                sums[name] = checksum(weight)
                yield weight.detach()

    def carry(values: Tensor) -> None:
        for name in links.keys() - broken.keys():
            try:
                links[name].carry(values)
            except RuntimeError as error:  # the other ranks still need this one
                broken[name] = first_line(error)

    count = sum(shape.numel() for shape in store.weights.shapes(trained=True).values())
    pour(gathered(), make_bucket(count if links else 0, megabytes, device), carry)
    return Receipt(4 * count, {name: int(x) for name, x in sums.items()}), broken
