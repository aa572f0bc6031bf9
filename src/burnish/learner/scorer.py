"""Computes the log-probs of trajectories in micro-batches, and retries after OOM."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from burnish.distributed.micro_batch import BoundaryHook, MicroBatch, MicroBatchLoss, MicroBatchSize
from burnish.errors import OutOfMemory, is_out_of_memory
from burnish.learner.batching import MicroBatchPlan, PackedBatch, pack, split
from burnish.learner.forward_backward import ForwardBackward
from burnish.memory.micro_batch_budget import MicroBatchBudget
from burnish.memory.oom_retry import retry_on_oom
from burnish.model.activation_cache import ActivationCache
from burnish.model.head import HeadLookup
from burnish.model.moe_routing import RouterStats, RoutingSpec
from burnish.model.prefix_tree import PrefixTree
from burnish.types import CodecStamp, Distribution, Scores, Trajectory

T = TypeVar("T")
Units = Sequence[Sequence[Trajectory]]
"""Sets of trajectories that must stay in one micro-batch, such as the two sides of a DPO pair."""

_FILLER = Trajectory((1,), (1,), (0.0,), "", "", "stop", 0)
"""Dummy work for a rank that has finished early, since each pass needs every rank's shards."""
_UNSCORED = replace(_FILLER, logprobs=(), observed=frozenset({0}))
"""A dummy sequence without scored tokens, to give all ranks the same number of sequences."""


class CodecHook(Protocol):
    """How a codec, which compresses hidden states between layers, attaches to a model."""

    def for_micro_batch(
        self, step: int, tree: PrefixTree, samples: list[int], token_weight: float
    ) -> BoundaryHook:
        """Return the hook for one micro-batch. `samples` has each packed token's sample id."""

    def start_update(self) -> None:
        """Called before each attempt at accumulating an update's gradient."""

    def finish_update(self) -> None:
        """Called on all ranks after the gradient is accumulated."""

    def tensors(self) -> dict[str, Tensor]:
        """Return the state to checkpoint. A restore overwrites these tensors in place."""


class TorchScorer:
    """Scores trajectories with a model that is only read, such as the reference or the teacher."""

    def __init__(
        self,
        forward_backward: ForwardBackward,
        distribution: Distribution,
        budget: MicroBatchBudget,
        activation_cache: ActivationCache | None = None,
        score_context: Callable[[], AbstractContextManager[object]] = nullcontext,
        routers: RoutingSpec | None = None,
        codec: CodecHook | None = None,
    ) -> None:
        """Set up scoring on the model that `forward_backward` runs.

        Args:
            activation_cache: Results from sampling that the forward pass can reuse.
            score_context: A context around `score`, such as one that disables a LoRA adapter.
            routers: The MoE routers. Tokens go to the experts that their trajectory recorded.
            codec: Compresses hidden states in passes over trajectories that have a `stamp`.
        """
        self._score_context, self._routers, self._codec = score_context, routers, codec
        self._forward_backward = forward_backward
        self._network = forward_backward.network
        self._distribution = distribution
        self._budget = budget
        self._activation_cache = activation_cache or ActivationCache(0)
        self._current_batch: PackedBatch | None = None

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        """Return the log-prob and entropy at each trajectory's sampled tokens, on the CPU."""
        units = [[trajectory] for trajectory in trajectories]
        has_routes = any(trajectory.routes for trajectory in trajectories)
        router_stats = self._new_router_stats() if has_routes else None
        with self._score_context():
            return self._with_oom_retry(lambda: self._run_micro_batches(units, router_stats))

    def _with_oom_retry(self, work: Callable[[], T]) -> T:
        """Run `work`, retrying with less memory after OOM. Sharded ranks can only report it."""
        if self._forward_backward.can_retry:
            return retry_on_oom(work, self._reduce_memory, self._network.device)
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            size = len(self._current_batch.tree.tokens) if self._current_batch else 0
            raise OutOfMemory(
                f"A rank ran out of memory on a micro-batch of {size} tokens. Restart the same run "
                "with a lower `train.micro_batch_tokens`, with "
                "train.activation_checkpointing=true, with `parallel.offload`, or on more ranks."
            ) from error

    def _reduce_memory(self) -> str | None:
        """Make the next attempt need less memory. Returns the equivalent setting, or None."""
        self._network.module.zero_grad()
        if self._activation_cache.disable_to_free_memory():
            return "rollout.reuse_tokens=0"
        if (failed := self._current_batch) is None:
            return None
        smaller = self._budget.reduce_after_oom(len(failed.tree.tokens), failed.can_split)
        if smaller is None:
            return None
        self._budget, setting = smaller
        return setting

    def _new_router_stats(self) -> RouterStats | None:
        device, token_weight = self._network.device, self._forward_backward.token_weight
        return RouterStats(self._routers, device, token_weight) if self._routers else None

    def _run_micro_batches(
        self, units: Units, router_stats: RouterStats | None, loss_fn: MicroBatchLoss | None = None
    ) -> list[Scores]:
        """Run all units forward and, with a `loss_fn`, backward.

        Returns each trajectory's scores, on a reporting rank. Nothing is copied from the device
        until the end, so the CPU packs the next micro-batch while the device computes.
        """
        longest_prompt = max((len(unit[0].prompt_ids) for unit in units), default=0)
        response_tokens = sum(len(trajectory.response_ids) for unit in units for trajectory in unit)
        max_tokens = self._budget.max_tokens(longest_prompt, response_tokens)
        plans = split(units, max_tokens, self._network.packs_sequences)
        with closing(self._pack_micro_batches(units, plans, router_stats)) as micro_batches:
            results = self._forward_backward.run(micro_batches, loss_fn)
        return _per_trajectory(units, plans, results) if self._forward_backward.is_reporter else []

    def _pack_micro_batches(
        self, units: Units, plans: Sequence[MicroBatchPlan], router_stats: RouterStats | None
    ) -> Generator[MicroBatch, None, None]:
        """Pack micro-batches one at a time, then dummy ones while other ranks still have work."""
        packed = self._network.packs_sequences
        sizes = [MicroBatchSize(sum(len(units[n]) for n in x.numbers), x.tokens) for x in plans]
        for plan, largest in zip_longest(plans, self._forward_backward.align_sizes(sizes)):
            indices = plan.numbers if plan else []
            real = [trajectory for n in indices for trajectory in units[n]]
            members = real or [_FILLER]
            if not packed:  # Each sequence is then a separate pass, which all ranks must join.
                members = members + [_UNSCORED] * (largest.sequences - len(members))
            self._current_batch = batch = replace(pack(members, packed), divisible=len(indices) > 1)
            routes = [trajectory.routes for trajectory in real]
            with self._reusing_activations(batch) as recall:  # This also covers recomputed layers.
                yield MicroBatch(
                    batch.tree,
                    batch.sources,
                    batch.targets,
                    self._distribution,
                    # All ranks must decide alike, since a recomputed layer repeats its collectives.
                    torch.is_grad_enabled() and self._budget.should_recompute(largest.tokens),
                    indices,
                    recall,
                    router_stats.watch(batch.tree, routes) if router_stats else None,
                    self._boundary_hook(batch, members[0].stamp),
                )

    def _boundary_hook(self, batch: PackedBatch, stamp: CodecStamp | None) -> BoundaryHook | None:
        if not (self._codec and stamp and batch.samples):
            return None
        token_weight = self._forward_backward.token_weight
        return self._codec.for_micro_batch(stamp.step, batch.tree, batch.samples, token_weight)

    def _reusing_activations(self, batch: PackedBatch) -> AbstractContextManager[HeadLookup | None]:
        recording = self._activation_cache.recording
        return recording.replaying(batch.tree, batch.sources) if recording else nullcontext()


def _per_trajectory(
    units: Units, plans: Sequence[MicroBatchPlan], results: Sequence[Scores]
) -> list[Scores]:
    """Split each micro-batch's scores by trajectory, on the CPU, in the order of `units`."""
    by_unit: dict[int, list[Scores]] = {}
    for plan, scores in zip(plans, results, strict=False):  # Any further results are of dummies.
        lengths = [len(trajectory.sampled) for n in plan.numbers for trajectory in units[n]]
        pieces = map(Scores, *(column.cpu().split(lengths) for column in scores))
        by_unit |= {n: list(islice(pieces, len(units[n]))) for n in plan.numbers}
    return [scores for n in range(len(units)) for scores in by_unit[n]]
