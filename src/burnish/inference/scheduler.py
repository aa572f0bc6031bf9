"""The engine's scheduler: continuous batching, with chunked prefill and preemption.

Each pass decodes one token for every running sequence, and fills the rest of its token budget with
prompts. A sequence gets pages as it grows. When none are left, the last sequence in order of
priority and arrival is preempted: it gives up its pages, and later recomputes what has been evicted
since.
"""

import heapq
from bisect import insort
from itertools import accumulate

from burnish.images import ImageToken
from burnish.inference.block_manager import BlockManager
from burnish.inference.sequence import ScheduledBatch, SequenceState
from burnish.inference.stats import EngineStats
from burnish.model.kv_cache import MAX_RUNNING, PAGE, TokenSpan, order_spans, pages_for, slot_of
from burnish.model.state_cache import StateRun
from burnish.types import TokenIds


class BatchPlan:
    """A batch that is being scheduled."""

    def __init__(self, tokens: int) -> None:
        self.tokens_left = tokens
        self.spans: list[TokenSpan] = []
        self.copies: dict[int, int] = {}
        self.state_runs: list[StateRun] = []
        self.state_copies: list[tuple[int, int]] = []
        self.sampled: dict[int, list[SequenceState]] = {}
        """Maps a request's id to the sequences that sample from the logits of its last token.

        These are the request's own sequence, and any sequences with an identical prompt.
        """
        self.completed_prefills: dict[TokenIds, SequenceState] = {}
        """The sequences whose prefill this pass completes, by their tokens."""

    def to_batch(self) -> ScheduledBatch:
        batch = ScheduledBatch(order_spans(self.spans), copies=self.copies)
        batch.state_runs, batch.state_copies = self.state_runs, self.state_copies
        for span, end in zip(batch.spans, accumulate(x.size for x in batch.spans), strict=True):
            sequences = self.sampled.get(span.request_id, [])
            batch.sampled += sequences
            batch.logit_rows += [end - 1] * len(sequences)
        return batch


class Scheduler:
    """Decides which tokens each forward pass runs. Call `finish_pass` after each `schedule`."""

    def __init__(
        self, cache_tokens: int, batch_tokens: int, stats: EngineStats, max_steps: int = 1
    ) -> None:
        """Create a scheduler with a budget of `batch_tokens` tokens for each forward pass.

        `max_steps` is the largest number of decode steps that one batch may run.
        """
        self.blocks = BlockManager(pages_for(cache_tokens))
        self.running: list[SequenceState] = []
        """The running sequences, in order of priority and then of arrival."""
        self._waiting: list[SequenceState] = []
        """A heap of the waiting sequences.

        An aborted sequence stays in the heap, and is removed only from `_waiting_ids`.
        """
        self._waiting_ids: set[int] = set()
        self._batch_tokens, self._max_steps, self._stats = batch_tokens, max_steps, stats
        self._copied_pages: list[int] = []
        self._peak_used = self._max_pages = 0
        """The peak number of pages in use: by all running sequences together, and by a single
        one."""

    def add(self, sequence: SequenceState) -> None:
        # Any one sequence must fit in the cache. It may need one extra page, from which it copies
        # the partly filled last page of a cached prefix.
        pages = pages_for(len(sequence.tokens) + sequence.tokens_left) + 1
        self.blocks.capacity = max(self.blocks.capacity, pages)
        sequence.pages, sequence.computed = [], 0
        heapq.heappush(self._waiting, sequence)
        self._waiting_ids.add(sequence.id)

    def remove(self, sequence: SequenceState) -> None:
        """Drop a sequence that has finished or is aborted."""
        if sequence.id in self._waiting_ids:
            self._waiting_ids.remove(sequence.id)
            return
        self.running.remove(sequence)
        request, self._max_pages = sequence.request, max(self._max_pages, len(sequence.pages))
        # Without later turns, only the prompt can be needed again.
        reusable = len(sequence.tokens if request.concurrent_episodes else request.prompt_ids)
        self._release(sequence, min(sequence.computed, reusable))
        # Limit the idle pages, so that a long evaluation does not fill all the memory of the cache.
        self.blocks.trim(idle=max(self._peak_used, request.concurrent_episodes * self._max_pages))

    def schedule(self) -> ScheduledBatch:
        """Plan the next pass. At least one sequence must be running or waiting."""
        self._grow_or_preempt()
        plan = BatchPlan(self._batch_tokens)
        # At most one running sequence is still being prefilled. It goes last, and gets the rest of
        # the token budget.
        for sequence in sorted(self.running, key=lambda x: len(x.tokens) - x.computed):
            self._schedule_tokens(sequence, plan)
        while self._waiting and len(self.running) < min(MAX_RUNNING, self._batch_tokens):
            if self._waiting[0].id in self._waiting_ids and not self._admit(self._waiting[0], plan):
                break
            self._waiting_ids.discard(heapq.heappop(self._waiting).id)
        batch = plan.to_batch()
        if self._max_steps > 1 and batch.only_decodes:
            batch.steps = self._reserve_steps()
        self._peak_used = max(self._peak_used, self.blocks.used)
        usage = self.blocks.used / self.blocks.capacity
        self._stats.cache_usage = max(self._stats.cache_usage, usage)
        self._stats.count_passes(batch.steps, len(self.running))
        return batch

    def finish_pass(self, batch: ScheduledBatch) -> None:
        """Record that the pass has run, and that its samples were appended to their sequences."""
        self.blocks.release(self._copied_pages)
        self._copied_pages = []
        for sequence in batch.sampled:
            sequence.computed = len(sequence.tokens) - 1

    def _grow_or_preempt(self) -> None:
        """Give each running sequence a slot for its newest token, preempting others if needed."""
        for sequence in self.running:  # Preemption shortens the list from its end.
            if len(sequence.pages) < pages_for(len(sequence.tokens)):
                # The sequence has no pages left if it has had to preempt itself.
                while sequence.pages and not self.blocks.available:
                    self._preempt(self.running.pop())
                if sequence.pages:
                    sequence.pages += self.blocks.allocate(1)

    def _preempt(self, sequence: SequenceState) -> None:
        self._stats.preemptions += 1
        self._release(sequence, sequence.computed)
        self.add(sequence)

    def _release(self, sequence: SequenceState, keep: int) -> None:
        """Release a sequence's pages, and leave its first `keep` tokens in the prefix cache."""
        self.blocks.prefix_cache.insert(sequence.tokens[:keep], sequence.pages)
        self.blocks.release(sequence.pages)
        sequence.pages = []

    def _match(self, tokens: list[int]) -> tuple[int, list[int]]:
        """Return the length of the longest prefix that can be reused, and its page table."""
        return self.blocks.prefix_cache.match(tokens)

    def _admit(self, sequence: SequenceState, plan: BatchPlan) -> bool:
        """Start a waiting sequence from its longest cached prefix.

        Returns False if the pass's token budget or the KV cache has no room for the sequence.
        """
        tokens = sequence.tokens
        if same_prompt := plan.completed_prefills.get(tuple(tokens)):
            cached, pages = len(tokens), same_prompt.pages
        elif plan.tokens_left:  # The last token always runs, because its logits are needed.
            cached, pages = self._match(tokens[:-1])
        else:
            return False
        whole_pages = cached // PAGE
        new_pages = pages_for(len(tokens)) - whole_pages
        # Leave a page for each running sequence, or the next pass might preempt this one again.
        if new_pages + self.blocks.count_idle(pages) + len(self.running) > self.blocks.available:
            return False
        self.blocks.retain(pages)
        sequence.pages = pages[:whole_pages] + self.blocks.allocate(new_pages)
        # A partly filled page cannot be shared, because each sequence continues it differently.
        self._copied_pages += pages[whole_pages:]
        for position in range(whole_pages * PAGE, cached):
            source = slot_of(pages, position)
            plan.copies[slot_of(sequence.pages, position)] = plan.copies.get(source, source)
        sequence.computed = cached
        insort(self.running, sequence)
        if same_prompt:
            plan.sampled[same_prompt.id].append(sequence)
        else:
            self._schedule_tokens(sequence, plan)
        return True

    def _schedule_tokens(self, sequence: SequenceState, plan: BatchPlan) -> None:
        """Add as many of a sequence's remaining tokens to the pass as its budget allows."""
        tokens, start = sequence.tokens, sequence.computed
        stop = min(len(tokens), start + plan.tokens_left)
        # An image's tokens may attend to each other in both directions, so a chunk takes them all.
        while stop < len(tokens) and isinstance(tokens[stop], ImageToken):
            stop += 1
        sequence.computed, plan.tokens_left = stop, max(0, plan.tokens_left - (stop - start))
        span = TokenSpan(sequence.id, tokens, sequence.pages, start, stop, sequence.image_ends)
        plan.spans.append(span)
        if stop == len(tokens):
            plan.sampled[sequence.id] = [sequence]
        if start < (prompt_length := len(sequence.request.prompt_ids)):
            self._stats.prefilled_tokens += min(stop, prompt_length) - start
            # Each layer caches a pass's tokens before it attends. So sequences that are admitted
            # later in this same pass can already share these.
            self.blocks.prefix_cache.insert(tokens[:stop], sequence.pages)
            if stop == len(tokens):
                plan.completed_prefills[tuple(tokens)] = sequence

    def _reserve_steps(self) -> int:
        """Allocate the pages for several decode steps, and return the number of steps.

        Returns 1 if too few pages are available.
        """
        steps = min(self._max_steps, *(sequence.tokens_left for sequence in self.running))
        missing = [
            max(0, pages_for(len(x.tokens) + steps - 1) - len(x.pages)) for x in self.running
        ]
        if sum(missing) > self.blocks.available:
            return 1
        for sequence, count in zip(self.running, missing, strict=True):
            sequence.pages += self.blocks.allocate(count)
        return steps
