"""Running trajectories through a model in micro-batches: all of it, or one rank's part."""

from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from typing import TypeVar

import torch
from torch import Tensor

from burnish.codecs.coder import CodecState
from burnish.codecs.coding import MicroBatchCodecs
from burnish.distributed.micro_batch import MicroBatch, MicroBatchSize
from burnish.errors import OutOfMemory, is_shortage
from burnish.learner.batching import MicroBatchBudget, PackedBatch, pack, split
from burnish.learner.forward_backward import ForwardBackward
from burnish.memory.oom_retry import retry_on_oom
from burnish.model.activation_cache import ActivationCache
from burnish.model.head import Recall
from burnish.model.moe_routing import Routers, RouterStats
from burnish.types import CodecStamp, Distribution, Scores, Trajectory

T = TypeVar("T")
Units = Sequence[Sequence[Trajectory]]
"""The trajectories of a unit stay in one micro-batch."""
Use = Callable[[list[int], Scores], Tensor | None]
"""From the numbers of a micro-batch's units, and its scores, to its loss."""

_FILLER = Trajectory((1,), (1,), (0.0,), "", "", "stop", 0)
"""What a rank runs while others still have work, since each pass needs every rank's shards."""
_UNSCORED = replace(_FILLER, logprobs=(), observed=frozenset({0}))


class TorchScorer:
    def __init__(
        self,
        passes: ForwardBackward,
        distribution: Distribution,
        budget: MicroBatchBudget,
        tape: ActivationCache | None = None,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
        routers: Routers | None = None,
        coder: CodecState | None = None,
    ) -> None:
        """Scoring is done `within` a context, such as one that switches an adapter off. With
        `routers`, tokens follow the routes that their trajectories have. With a `coder`, passes
        over stamped trajectories are coded."""
        self._within, self._routers, self.coder = within, routers, coder
        self._passes = passes
        self._network = passes.network
        self._distribution = distribution
        self._budget = budget
        self._tape = tape or ActivationCache(0)
        self._running: PackedBatch | None = None

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        units = [[trajectory] for trajectory in trajectories]
        load = self._new_load() if any(trajectory.routes for trajectory in trajectories) else None
        with self._within():
            return self._patiently(lambda: self._run(units, lambda numbers, scores: None, load))

    def _patiently(self, work: Callable[[], T]) -> T:
        if self._passes.may_repeat:
            return retry_on_oom(work, self._shrink, self._network.device)
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_shortage(error):
                raise
            size = len(self._running.tree.tokens) if self._running else 0
            raise OutOfMemory(
                f"A rank ran out of memory, in a pass of {size} tokens. Start the same run again "
                "with a lower `train.micro_batch_tokens`, train.activation_checkpointing=true, a "
                "`parallel.offload`, or more ranks."
            ) from error

    def _shrink(self) -> str | None:
        self._network.module.zero_grad()
        if self._tape.give_up():
            return "rollout.reuse_tokens=0"
        if self._running is None or (smaller := self._budget.below(self._running)) is None:
            return None
        self._budget, setting = smaller
        return setting

    def _new_load(self) -> RouterStats | None:
        device, share = self._network.device, self._passes.token_share
        return RouterStats(self._routers, device, share) if self._routers else None

    def _run(self, units: Units, use: Use, load: RouterStats | None) -> list[Scores]:
        """Each trajectory's scores, if this rank reports them.

        Nothing is read from the device until the end, so the host packs while it computes.
        """
        done = []

        def finish(numbers: list[int], lengths: list[int], scores: Scores) -> Tensor | None:
            done.append((numbers, lengths, [column.detach() for column in scores]))
            return use(numbers, scores)

        with closing(self._micro_batches(units, finish, load)) as micro_batches:
            self._passes.run(micro_batches)
        if not self._passes.reports:
            return []
        found: dict[int, list[Scores]] = {}
        for numbers, lengths, columns in done:
            each = map(Scores, *(column.cpu().split(lengths) for column in columns))
            found |= {number: list(islice(each, len(units[number]))) for number in numbers}
        return [scores for number in range(len(units)) for scores in found[number]]

    def _micro_batches(
        self, units: Units, finish: Callable[..., Tensor | None], load: RouterStats | None
    ) -> Generator[MicroBatch, None, None]:
        shared = self._network.shared
        longest = max((len(unit[0].prompt_ids) for unit in units), default=0)
        total = sum(len(trajectory.response_ids) for unit in units for trajectory in unit)
        shares = split(units, self._budget.tokens(longest, total), shared)
        sizes = [MicroBatchSize(sum(len(units[n]) for n in x.numbers), x.tokens) for x in shares]
        for share, most in zip_longest(shares, self._passes.agree(sizes)):
            numbers = share.numbers if share else []
            own = [trajectory for n in numbers for trajectory in units[n]]
            members = own or [_FILLER]
            if not shared:  # each sequence then goes through the layers on its own
                members = members + [_UNSCORED] * (most.sequences - len(members))
            self._running = batch = replace(pack(members, shared), divisible=len(numbers) > 1)
            routes = [trajectory.routes for trajectory in own]
            with self._replaying(batch) as recall:  # a recomputed layer is replayed too
                yield MicroBatch(
                    batch.tree,
                    batch.sources,
                    batch.targets,
                    self._distribution,
                    # On all ranks or none, since a recomputed layer talks to the others again.
                    torch.is_grad_enabled() and self._budget.recomputes(most.tokens),
                    partial(finish, numbers, batch.lengths),
                    recall,
                    load.watch(batch.tree, routes) if load else None,
                    self._coding(batch, members[0].stamp),
                )

    def _coding(self, batch: PackedBatch, stamp: CodecStamp | None) -> MicroBatchCodecs | None:
        if not (self.coder and stamp and batch.samples):
            return None
        tree, counts = batch.tree, None
        if torch.is_grad_enabled():  # a shared token counts for each sequence, as if none were
            times = Counter(chain.from_iterable(tree.paths))
            counts = [times[place] * self._passes.token_share for place in range(len(tree.tokens))]
        return MicroBatchCodecs(self.coder, stamp.step, batch.samples, tree.positions, counts)

    def _replaying(self, batch: PackedBatch) -> AbstractContextManager[Recall | None]:
        recording = self._tape.recording
        return recording.replaying(batch.tree, batch.sources) if recording else nullcontext()
