"""Checks that a parallel layout suits a model, and suggests layouts that do."""

import math
from collections.abc import Iterator
from functools import cache, partial
from itertools import product

from transformers import PreTrainedModel

from burnish.config.scale import ParallelConfig
from burnish.distributed import tensor_parallel
from burnish.errors import UserError
from burnish.model import hf_config, hf_layers, mixers, moe

_AXES = ("data", "tensor", "pipeline", "virtual_stages", "context", "expert", "sampler_tensor")
_MAX_SUGGESTIONS = 3


class LayoutConstraints:
    """The limits that a model's layers, heads and experts put on the `parallel` settings."""

    def __init__(self, skeleton: PreTrainedModel) -> None:
        self._layers = len(hf_layers.layer_stack(skeleton))
        self._heads: int = getattr(skeleton.config.get_text_config(), "num_attention_heads", 1)
        self._experts = math.gcd(*(layer.num_experts for layer in moe.expert_modules(skeleton)))
        self._is_hybrid = bool(mixers.find_mixers(skeleton))
        self._tensor_error = cache(partial(tensor_parallel.find_split_error, skeleton))
        self._never_packs = hf_config.compresses_keys(skeleton)

    def find_error(self, layout: ParallelConfig) -> str | None:
        """Return the first reason why the model cannot use `layout`, or None if it can."""
        if self._is_hybrid and (layout.context > 1 or layout.sequence):
            key = "context" if layout.context > 1 else "sequence"
            return (
                f"`parallel.{key}` does not work with a hybrid model, whose recurrent layers need "
                "all of a sequence's tokens on one rank"
            )
        if reason := self._tensor_error(layout.tensor):
            return f"`parallel.tensor` cannot be {layout.tensor}: {reason}"
        if reason := self._sampler_error(layout.sampler_tensor):
            return f"`parallel.sampler_tensor` cannot be {layout.sampler_tensor}: {reason}"
        if self._never_packs and layout.needs_packed_path:
            return (
                "The model's compressed attention runs on the plain tier, where only "
                "`parallel.data` and `parallel.expert` work"
            )
        if (parts := layout.pipeline * layout.virtual_stages) > max(1, self._layers):
            times = " x `parallel.virtual_stages`" if layout.virtual_stages > 1 else ""
            keys = f"`parallel.pipeline`{times}"
            return f"{keys} is {parts}, and the model has only {self._layers} layers"
        if layout.expert > 1 and not self._experts:
            return "`parallel.expert` needs a mixture of experts (MoE) model that Burnish supports"
        if self._experts % layout.expert:
            return f"`parallel.expert` must divide the model's {self._experts} experts"
        return None

    def validate_layout(self, layout: ParallelConfig) -> None:
        """Raise `UserError` if the model cannot use `layout`, and list the nearest valid ones."""
        if reason := self.find_error(layout):
            nearest = sorted(self.alternatives(layout), key=lambda other: _distance(layout, other))
            lines = "".join(f"\n  {x.describe(over=layout)}" for x in nearest[:_MAX_SUGGESTIONS])
            raise UserError(f"{reason}. The nearest layouts on as many ranks that work:{lines}")

    def validate_for_teacher(self, layout: ParallelConfig) -> None:
        """Validate `layout` for a teacher, which is sharded like the policy but never samples."""
        if reason := self.find_error(layout.model_copy(update={"sampler_tensor": 1})):
            raise UserError(
                f"`algorithm.teacher` uses the same parallel layout as the policy, but for the "
                f"teacher {reason}."
            )

    def alternatives(self, layout: ParallelConfig) -> Iterator[ParallelConfig]:
        """Yield every valid layout that has as many ranks as `layout`.

        Settings such as `virtual_stages` and `sampler_tensor` keep their values where possible.
        """
        ranks, sampler = layout.ranks, layout.sampler_tensor
        sampler_tensor = next(n for n in reversed(divisors(sampler)) if not self._sampler_error(n))
        for tensor, stages, context in product(divisors(ranks), repeat=3):
            data, remainder = divmod(ranks, tensor * stages * context)
            shards = math.gcd(data, layout.shards or data)
            virtual = max(1, min(layout.virtual_stages, self._layers // stages))
            virtual = virtual if stages > 1 else 1
            for expert in () if remainder else divisors(shards):
                sizes = (data, tensor, stages, virtual, context, expert, sampler_tensor)
                changes = {
                    "shards": shards if shards < data else None,
                    "sequence": layout.sequence and tensor > 1 and not self._is_hybrid,
                }
                other = layout.model_copy(update=dict(zip(_AXES, sizes, strict=True)) | changes)
                if not self.find_error(other):
                    yield other

    def max_sampler_ranks(self) -> int:
        """Return the largest `parallel.sampler_tensor` that the model allows."""
        return max(n for n in divisors(self._heads) if not self._sampler_error(n))

    def _sampler_error(self, ranks: int) -> str | None:
        uneven = f"it must divide the model's {self._experts} experts"
        return self._tensor_error(ranks) or (uneven if self._experts % ranks else None)


def divisors(number: int) -> list[int]:
    """List the divisors of `number` in increasing order."""
    return [n for n in range(1, number + 1) if number % n == 0]


def _distance(first: ParallelConfig, second: ParallelConfig) -> tuple[float, int]:
    """A sort key for how different two layouts are. Ties go to more data parallelism."""
    ratios = (getattr(first, axis) / getattr(second, axis) for axis in _AXES)
    return round(sum(abs(math.log(ratio)) for ratio in ratios), 6), -second.data
