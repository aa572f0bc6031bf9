"""A rank's part in sending the policy's weights to samplers. Every rank helps to gather them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from burnish.distributed.rendezvous import WeightChannel
from burnish.errors import first_line
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.weight_sync.buckets import TransferReceipt, checksum, make_bucket, pour


def send_over(
    links: Mapping[str, WeightChannel],
    store: ModelCheckpointer,
    megabytes: int,
    device: torch.device,
) -> tuple[TransferReceipt, dict[str, str]]:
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
    return TransferReceipt(4 * count, {name: int(x) for name, x in sums.items()}), broken
