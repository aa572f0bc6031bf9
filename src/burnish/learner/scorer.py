"""Splits trajectories into micro-batches, packs each into one row of tokens, and scores them."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import groupby, islice, pairwise, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.distributed.micro_batch import MicroBatch, MicroBatchLoss
from burnish.errors import OutOfMemory
from burnish.learner.forward_backward import ForwardBackward, MicroBatchSize
from burnish.memory.oom_retry import retry_on_oom
from burnish.memory.token_budget import MicroBatchBudget
from burnish.model.mixers import chunk_tokens
from burnish.model.moe import RouterStats, RoutingSpec
from burnish.model.network import Network
from burnish.model.prefix_tree import build_tree, common_prefix
from burnish.types import Distribution, Metrics, Scores, TokenIds, Trajectory

Units = Sequence[Sequence[Trajectory]]
"""Sets of trajectories that must stay in one micro-batch, such as the two sides of a DPO pair."""
TokenKeys = Callable[[Trajectory], TokenIds]

_FILLER = Trajectory.from_tokens((1,), (1,))
"""A dummy trajectory for a rank with no work left, which must still join the collectives."""
_UNSCORED = replace(_FILLER, logprobs=(), observed=frozenset({0}))
"""A dummy sequence without scored tokens, to give all ranks the same number of sequences."""


class LearnerHook:
    """Callbacks that let a feature change a model's passes, and keep state between them.

    The defaults change nothing. All ranks call them in the same order.
    """

    @staticmethod
    def token_keys(trajectory: Trajectory) -> TokenIds:
        """Return the keys by which packing compares a trajectory's tokens: by default, their ids.

        Two sequences share a prefix for as long as their keys are equal. The last token has no key,
        because it predicts nothing and so is not an input to the model.
        """
        return trajectory.prompt_ids + trajectory.response_ids[:-1]

    def prepare_micro_batch(self, batch: MicroBatch, first: Trajectory, weight: float) -> None:
        """Edit a micro-batch after it is packed, and before its forward pass.

        `batch.tree.tokens` holds the results of `token_keys`, so a subclass that overrides that
        method must turn them back into token ids here. `first` is the micro-batch's first
        trajectory, and `weight` is `ForwardBackward.token_weight`.
        """

    def begin_step(self, step: int) -> None:
        """Start a training step, before its first forward pass."""

    def start_update(self) -> None:
        """Prepare for an update's forward and backward passes. Each retry calls this again."""

    def finish_update(self) -> None:
        """Finish an update. This is called once, after the optimizer step and any retries."""

    def metrics(self) -> Metrics:
        """Return this rank's statistics for the step. They are later summed over all ranks."""
        return {}

    def tensors(self) -> dict[str, Tensor]:
        """Return the state to checkpoint. A restore overwrites these tensors in place."""
        return {}


class MicroBatchPlan(NamedTuple):
    """The contents of one micro-batch, before it is packed."""

    indices: list[int]
    """Which units (sets of trajectories) it holds, as indices into the argument of `split`."""
    tokens: int
    """An upper bound on its packed length."""


@dataclass(eq=False)
class TorchScorer:
    """Computes log-probs of trajectories under a frozen model, such as the reference or teacher."""

    forward_backward: ForwardBackward
    distribution: Distribution
    budget: MicroBatchBudget
    _: KW_ONLY
    score_context: Callable[[], AbstractContextManager[object]] = nullcontext
    """A context around `score`, such as one that disables a LoRA adapter."""
    routers: RoutingSpec | None = None
    """The model's MoE routers. If a trajectory recorded its routing, the routers replay it."""
    hook: LearnerHook = field(default_factory=LearnerHook)
    _current_micro_batch: tuple[int, bool] = field(default=(0, False), init=False)
    """The latest micro-batch's token count, and whether it could be split after an OOM."""

    @property
    def network(self) -> Network:
        return self.forward_backward.network

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        """Return the log-prob and entropy at each trajectory's sampled tokens, on the CPU."""
        has_routes = any(trajectory.routes for trajectory in trajectories)
        router_stats = self._new_router_stats() if has_routes else None
        work = partial(self._run_micro_batches, [[x] for x in trajectories], router_stats)
        with self.score_context():
            return retry_on_oom(work, self._reduce_memory, self.network.device)

    def _run_micro_batches(
        self, units: Units, router_stats: RouterStats | None, loss_fn: MicroBatchLoss | None = None
    ) -> list[Scores]:
        """Run the trajectories in `units` forward and, with a `loss_fn`, backward.

        Returns each trajectory's scores, or an empty list unless `forward_backward.is_reporter`.
        Nothing is copied from the device until the end, so the CPU packs the next micro-batch while
        the device computes.
        """
        longest_prompt = max((len(unit[0].prompt_ids) for unit in units), default=0)
        response_tokens = sum(len(trajectory.response_ids) for unit in units for trajectory in unit)
        max_tokens = self.budget.max_tokens(longest_prompt, response_tokens)
        plans = split(units, max_tokens, self.network.packs_sequences, self.hook.token_keys)
        with closing(self._pack_micro_batches(units, plans, router_stats)) as micro_batches:
            results = self.forward_backward.run(micro_batches, loss_fn)
        return _per_trajectory(units, plans, results) if self.forward_backward.is_reporter else []

    def _pack_micro_batches(
        self, units: Units, plans: Sequence[MicroBatchPlan], router_stats: RouterStats | None
    ) -> Generator[MicroBatch, None, None]:
        """Pack micro-batches one at a time, then dummy ones while other ranks still have work."""
        packed, token_weight = self.network.packs_sequences, self.forward_backward.token_weight
        sizes = [MicroBatchSize(sum(len(units[n]) for n in x.indices), x.tokens) for x in plans]
        chunk = chunk_tokens(self.network.module)
        for plan, largest in zip_longest(plans, self.forward_backward.align_sizes(sizes)):
            indices = plan.indices if plan else []
            real = [trajectory for n in indices for trajectory in units[n]]
            members = real or [_FILLER]
            if not packed:  # Each sequence is then a separate pass, which all ranks must join.
                members = members + [_UNSCORED] * (largest.sequences - len(members))
            batch = pack(members, packed, self.hook.token_keys)
            self.hook.prepare_micro_batch(batch, members[0], token_weight)
            tree, batch.distribution, batch.indices = batch.tree, self.distribution, indices
            self._current_micro_batch = len(tree.tokens), len(indices) > 1
            # All ranks must decide alike, since a recomputed layer repeats its collectives.
            # A hybrid model's mixers pad even the shortest response to a whole chunk.
            recompute = self.budget.should_recompute(max(largest.tokens, largest.sequences * chunk))
            batch.recompute = recompute and torch.is_grad_enabled()
            if router_stats:
                batch.layer_context = router_stats.layer_context(
                    tree, [member.routes for member in real]
                )
            around = self.network.hook.around_micro_batch(tree, batch.predictor_rows)
            with around as batch.head_lookup:
                yield batch  # The hook also covers the layers that the backward pass recomputes.

    def _reduce_memory(self) -> str | None:
        """Reduce memory use after an OOM. Returns the equivalent config override, or None."""
        tokens, can_split = self._current_micro_batch
        if not self.forward_backward.can_retry:
            raise OutOfMemory(
                f"A rank ran out of memory on a micro-batch of {tokens} tokens. Restart the same "
                "run with a lower `train.micro_batch_tokens`, with "
                "train.activation_checkpointing=true, with `parallel.offload`, or on more ranks."
            )
        setting = self.network.hook.free_memory()
        if not setting and tokens and (smaller := self.budget.reduce_after_oom(tokens, can_split)):
            self.budget, setting = smaller
        return setting

    def _new_router_stats(self) -> RouterStats | None:
        device, token_weight = self.network.device, self.forward_backward.token_weight
        return RouterStats(self.routers, device, token_weight) if self.routers else None


def pack(
    trajectories: Sequence[Trajectory], share: bool, keys: TokenKeys = LearnerHook.token_keys
) -> MicroBatch:
    """Pack trajectories into one micro-batch. With `share`, a common prefix is stored once."""
    tree = build_tree([keys(x) for x in trajectories], share)
    scored = [(t, path, t.sampled) for t, path in zip(trajectories, tree.paths, strict=True)]
    predictor_rows = [
        path[len(t.prompt_ids) - 1 + i] for t, path, indices in scored for i in indices
    ]
    targets = [t.response_ids[i] for t, _, indices in scored for i in indices]
    return MicroBatch(tree, predictor_rows, targets)


def split(
    units: Units, budget: int, share: bool, keys: TokenKeys = LearnerHook.token_keys
) -> list[MicroBatchPlan]:
    """Divide `units` (sets of trajectories) into micro-batches of at most `budget` tokens.

    A unit that is over the budget gets a micro-batch of its own. Units with the same prompt stay
    together if they fit in one micro-batch. The largest micro-batch comes first, so that the others
    can reuse its memory, and so that an OOM happens early.
    """
    inputs = [sorted(map(keys, unit)) for unit in units]
    batches: list[list[int]] = [[]]
    sizes = [0]

    def count_added_tokens(numbers: Iterable[int]) -> int:
        """Count the tokens that these units would add to the last micro-batch.

        In sorted order, a sequence shares its longest prefix with the one just before it.
        """
        last = inputs[batches[-1][-1]][-1] if batches[-1] else ()
        pairs = pairwise([last, *(tokens for n in numbers for tokens in inputs[n])])
        return sum(len(b) - (common_prefix(a, b) if share else 0) for a, b in pairs)

    order = sorted(range(len(inputs)), key=lambda n: (units[n][0].prompt_ids, inputs[n]))
    for _, members in groupby(order, lambda n: units[n][0].prompt_ids):
        group = list(members)
        for number in group:
            needed = group if number == group[0] else [number]
            if batches[-1] and sizes[-1] + count_added_tokens(needed) > budget:
                batches.append([])
                sizes.append(0)
            sizes[-1] += count_added_tokens([number])
            batches[-1].append(number)
    largest_first = sorted(zip(sizes, batches, strict=True), reverse=True)
    return [MicroBatchPlan(numbers, size) for size, numbers in largest_first if numbers]


def _per_trajectory(
    units: Units, plans: Sequence[MicroBatchPlan], results: Sequence[Scores]
) -> list[Scores]:
    """Split each micro-batch's scores by trajectory, on the CPU, in the order of `units`."""
    by_unit: dict[int, list[Scores]] = {}
    for plan, scores in zip(plans, results, strict=False):  # Ignore the dummy micro-batches.
        lengths = [len(trajectory.sampled) for n in plan.indices for trajectory in units[n]]
        pieces = map(Scores, *(column.cpu().split(lengths) for column in scores))
        by_unit |= {n: list(islice(pieces, len(units[n]))) for n in plan.indices}
    return [scores for n in range(len(units)) for scores in by_unit[n]]
