"""The scheduler for a hybrid model, which has recurrent layers (mixers) as well as attention.

Each sequence has a recurrent state in addition to its KV cache pages. A sequence starts from the
longest prefix that has both cached pages and a snapshot (a saved copy) of that state.
Snapshots are taken where a later request is likely to start:

- where a prompt branches off from a waiting or a cached one, as after a system prompt;
- before a prompt's last token, for the rest of its group;
- where a sequence is preempted, or ends one turn of an episode.
"""

from dataclasses import dataclass

from burnish.inference.scheduler import BatchPlan, Scheduler
from burnish.inference.sequence import ScheduledBatch, SequenceState
from burnish.inference.state_manager import StateManager
from burnish.inference.stats import EngineStats
from burnish.memory.cache_size import max_running_states
from burnish.model.prefix_tree import common_prefix
from burnish.model.state_cache import NO_STATE, StateRun
from burnish.model.tree_mixers import MIN_SHARED_TOKENS

_LOOKAHEAD = 64
"""How many waiting requests are searched for prefixes that they share with a new one."""
_SNAPSHOTS_PER_EPISODE = 3
"""The number of recurrent-state snapshots to keep for each episode.

One turn saves at most three: where its prompt branches off from other prompts, at the end of its
prompt, and at the end of its response.
"""


@dataclass
class _RunningState:
    """The bookkeeping for a running sequence's recurrent state: its slot and its progress."""

    slot: int
    position: int
    """How many tokens the state has seen."""
    snapshot_positions: list[int]


class HybridScheduler(Scheduler):
    """A `Scheduler` that also plans which recurrent states each pass reads and writes."""

    def __init__(
        self, cache_tokens: int, batch_tokens: int, stats: EngineStats, max_steps: int, slots: int
    ) -> None:
        super().__init__(cache_tokens, batch_tokens, stats, max_steps)
        self.states = StateManager(slots)
        self._running_states: dict[int, _RunningState] = {}
        self._peak_running = 0

    def remove(self, sequence: SequenceState) -> None:
        super().remove(sequence)
        for_episodes = _SNAPSHOTS_PER_EPISODE * sequence.request.concurrent_episodes
        self.states.trim(max(self._peak_running, for_episodes, _SNAPSHOTS_PER_EPISODE))

    def finish_pass(self, batch: ScheduledBatch) -> None:
        super().finish_pass(batch)
        self.states.unpin()
        self._peak_running = max(self._peak_running, len(self.running))
        for span in batch.spans:
            self._running_states[span.request_id].position = span.stop + batch.steps - 1

    def _release(self, sequence: SequenceState, keep: int) -> None:
        state = self._running_states.pop(sequence.id)
        # The state is past `keep` if the response ended partway through a multi-step decode.
        if state.position == keep:
            self.states.add_snapshot(state.slot, sequence.tokens[:keep])
        else:
            self.states.free(state.slot)
        super()._release(sequence, keep)

    def _match(self, tokens: list[int]) -> tuple[int, list[int]]:
        cached, _ = super()._match(tokens)
        return super()._match(tokens[: self.states.match(tokens[:cached])[0]])

    def _admit(self, sequence: SequenceState, plan: BatchPlan) -> bool:
        # A new sequence needs two slots: one for its own state, and maybe a snapshot that it pins.
        is_full = len(self.running) >= max_running_states(self.states.capacity)
        if is_full or self.states.available < 2:
            return False
        same_prompt = plan.completed_prefills.get(tuple(sequence.tokens))
        if not super()._admit(sequence, plan):
            return False
        if same_prompt:
            slot = self.states.allocate()
            self._running_states[sequence.id] = _RunningState(slot, sequence.computed, [])
            plan.state_copies.append((self._running_states[same_prompt.id].slot, slot))
        return True

    def _schedule_tokens(self, sequence: SequenceState, plan: BatchPlan) -> None:
        start = sequence.computed
        if state := self._running_states.get(sequence.id):
            source = state.slot
        else:
            length, source = self.states.match(sequence.tokens[:start])
            assert length == start, "a sequence can start only at a snapshot"
            if source != NO_STATE:
                self.states.pin(source)
            state = _RunningState(self.states.allocate(), start, self._plan_snapshots(sequence))
            self._running_states[sequence.id] = state
        super()._schedule_tokens(sequence, plan)
        stop = sequence.computed
        for position in state.snapshot_positions:
            if start < position <= stop and self.states.available:
                snapshot = self.states.allocate()
                self.states.add_snapshot(snapshot, sequence.tokens[:position])
                self.states.pin(snapshot)
                plan.state_runs.append(StateRun(sequence.id, start, position, source, snapshot))
                start, source = position, snapshot
        if start < stop:
            plan.state_runs.append(StateRun(sequence.id, start, stop, source, state.slot))
        elif source != state.slot:  # The chunk ends at a snapshot.
            plan.state_copies.append((source, state.slot))

    def _plan_snapshots(self, sequence: SequenceState) -> list[int]:
        """Return the positions at which to save a starting sequence's state during its prefill."""
        tokens, start = sequence.tokens, sequence.computed
        last, done = len(sequence.request.prompt_ids) - 1, tokens[:start]
        branches = {last, self.blocks.prefix_cache.match(tokens)[0]}
        for other in self._waiting[:_LOOKAHEAD]:
            if other.tokens != tokens and other.tokens[:start] == done:
                branches.add(common_prefix(tokens, other.tokens, start))
        positions = [start]
        for position in sorted(branches):
            if positions[-1] + MIN_SHARED_TOKENS <= position <= last:
                positions.append(position)
        return positions[1:]
