"""Which layouts a model can have."""

import math
from collections.abc import Iterator
from itertools import product

from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.distributed import tensor_parallel
from burnish.errors import UserError
from burnish.model import hf_internals, moe_experts

_AXES = ("data", "tensor", "pipeline", "virtual_stages", "context", "expert", "sampler_tensor")
_SUGGESTED = 3


class LayoutConstraints:
    def __init__(self, skeleton: PreTrainedModel) -> None:
        self._skeleton = skeleton
        self._layers = len(hf_internals.layer_stack(skeleton))
        self._experts = math.gcd(*(bank.num_experts for bank in moe_experts.banks(skeleton)))
        self._obstacles: dict[int, str | None] = {1: None}

    def obstacle(self, layout: ParallelConfig) -> str | None:
        return next(self._all_obstacles(layout), None)

    def refuse_if_impossible(self, layout: ParallelConfig) -> None:
        if why := self.obstacle(layout):
            nearest = sorted(self.like(layout), key=lambda other: _distance(layout, other))
            lines = "".join(f"\n  {other.describe(over=layout)}" for other in nearest[:_SUGGESTED])
            raise UserError(f"{why}. The nearest layouts on as many ranks that work:{lines}")

    def refuse_for_teacher(self, layout: ParallelConfig) -> None:
        """If this is a teacher's. It is cut as the policy is, but never samples."""
        if why := self.obstacle(layout.model_copy(update={"sampler_tensor": 1})):
            raise UserError(f"`algorithm.teacher` is cut as the model is, and for it {why}.")

    def like(self, layout: ParallelConfig) -> Iterator[ParallelConfig]:
        """All that work on as many ranks, with its other settings where those still can be."""
        ranks, sampler = layout.ranks, layout.sampler_tensor
        peers = next(n for n in reversed(divisors(sampler)) if not self._of_sampler(n))
        for cut, stages, context in product(divisors(ranks), repeat=3):
            data, rest = divmod(ranks, cut * stages * context)
            shards = math.gcd(data, layout.shards or data)
            virtual = (
                max(1, min(layout.virtual_stages, self._layers // stages)) if stages > 1 else 1
            )
            for expert in () if rest else divisors(shards):
                sizes = (data, cut, stages, virtual, context, expert, peers)
                changes = {
                    "shards": shards if shards < data else None,
                    "sequence": layout.sequence and cut > 1,
                }
                other = layout.model_copy(update=dict(zip(_AXES, sizes, strict=True)) | changes)
                if not self.obstacle(other):
                    yield other

    def _all_obstacles(self, layout: ParallelConfig) -> Iterator[str]:
        if why := self._of_tensor(layout.tensor):
            yield f"`parallel.tensor` cannot be {layout.tensor}: {why}"
        if why := self._of_sampler(layout.sampler_tensor):
            yield f"`parallel.sampler_tensor` cannot be {layout.sampler_tensor}: {why}"
        if (parts := layout.pipeline * layout.virtual_stages) > max(1, self._layers):
            keys = "`parallel.pipeline`" + " x `parallel.virtual_stages`" * (
                parts > layout.pipeline
            )
            yield f"{keys} is {parts}, and the model has only {self._layers} layers"
        if layout.expert > 1 and not self._experts:
            yield "`parallel.expert` needs a mixture of experts, in a form that Burnish knows"
        if self._experts % layout.expert:
            yield f"`parallel.expert` must divide the model's {self._experts} experts"

    def _of_tensor(self, ranks: int) -> str | None:
        if ranks not in self._obstacles:
            self._obstacles[ranks] = next(tensor_parallel.obstacles(self._skeleton, ranks), None)
        return self._obstacles[ranks]

    def _of_sampler(self, ranks: int) -> str | None:
        uneven = f"it must divide the model's {self._experts} experts"
        return self._of_tensor(ranks) or (uneven if self._experts % ranks else None)


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _distance(first: ParallelConfig, second: ParallelConfig) -> tuple[float, int]:
    """Among equals, the plainest is the nearer."""
    ratios = (getattr(first, axis) / getattr(second, axis) for axis in _AXES)
    return round(sum(abs(math.log(ratio)) for ratio in ratios), 6), -second.data
