"""The scheduler, the block manager and the prefix cache, against a simulated KV cache."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.inference.hybrid_scheduler import HybridScheduler
from burnish.inference.scheduler import Scheduler
from burnish.inference.sequence import SequenceState
from burnish.inference.stats import EngineStats
from burnish.model.kv_cache import PAGE, slot_of
from burnish.model.state_cache import NO_STATE
from burnish.types import Distribution, Request, Sampling


class Simulation:
    """An engine without a model. Each slot of its cache holds the prefix that was run there."""

    def __init__(self, cache_tokens=1000, batch_tokens=64, max_steps=1, seed=0, state_slots=0):
        self.stats, self.rng = EngineStats(), random.Random(seed)
        options = (cache_tokens, batch_tokens, self.stats, max_steps)
        self.scheduler = (
            HybridScheduler(*options, state_slots) if state_slots else Scheduler(*options)
        )
        self.states = {NO_STATE: ()} if state_slots else None
        self.batch_tokens = batch_tokens
        self.slots, self.unfinished, self.finished, self.added = {}, {}, [], 0

    def add(self, prompt, new_tokens, **options):
        request = Request(tuple(prompt), Sampling(Distribution(), 1, new_tokens), (), **options)
        self.unfinished[self.added] = sequence = SequenceState(self.added, request)
        self.scheduler.add(sequence)
        self.added += 1
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(self.unfinished.pop(sequence.id))
        self.finished.append(sequence)

    def step(self):
        batch = self.scheduler.schedule()
        rows = [(span, n) for span in batch.spans for n in range(span.start, span.stop)]
        assert 0 < len(rows) <= self.batch_tokens
        for span, position in rows:
            self.write(span, position)
        self.slots |= {target: self.slots[source] for target, source in batch.copies.items()}
        for span in batch.spans:
            self.assert_cached(span, span.stop)
        for sequence, row in zip(batch.sampled, batch.logit_rows, strict=True):
            span, position = rows[row]
            assert span.tokens[: position + 1] == sequence.tokens
        state_slots = self.run_mixers(batch) if self.states else {}
        for step in range(batch.steps):
            for sequence in batch.sampled:
                if step:
                    self.write(sequence, len(sequence.tokens) - 1)
                    if self.states:
                        self.states[state_slots[sequence.id]] = tuple(sequence.tokens)
                sequence.tokens.append(self.rng.randrange(2))
                sequence.logprobs.append(0.0)
        self.scheduler.finish_pass(batch)
        for sequence in batch.sampled:
            assert sequence.tokens_left >= 0
            if not sequence.tokens_left:
                self.remove(sequence)
        self.check_pages()

    def run(self):
        while self.unfinished:
            self.step()

    def write(self, sequence, position):
        self.slots[slot_of(sequence.pages, position)] = tuple(sequence.tokens[: position + 1])

    def run_mixers(self, batch):
        """Check that each run starts from the right state. Returns each request's last slot."""
        spans, read = {span.request_id: span for span in batch.spans}, set()
        for run in batch.state_runs:
            tokens = tuple(spans[run.request_id].tokens)
            assert self.states[run.source] == tokens[: run.start]
            self.states[run.target] = tokens[: run.stop]
            # The runner reorders the runs of different requests, so none may overwrite a source.
            assert all(reader == run.request_id for reader, slot in read if slot == run.target)
            read.add((run.request_id, run.source))
        self.states |= {target: self.states[source] for source, target in batch.state_copies}
        assert sum(run.stop - run.start for run in batch.state_runs) == sum(
            span.size for span in batch.spans
        )
        assert self.states[NO_STATE] == ()
        assert max(self.states) <= self.scheduler.states.capacity
        return {run.request_id: run.target for run in batch.state_runs}

    def assert_cached(self, sequence, length):
        """Check that no prefix that the sequence would attend to is stale."""
        for n in range(length):
            assert self.slots[slot_of(sequence.pages, n)] == tuple(sequence.tokens[: n + 1])

    def check_pages(self):
        """Check that no page has leaked: each is used, or can be handed out again."""
        blocks = self.scheduler.blocks
        used = {page for sequence in self.scheduler.running for page in sequence.pages}
        cached = {page for page in range(blocks.capacity + 1) if page in blocks.prefix_cache}
        assert (blocks.used, blocks.idle) == (len(used), len(cached - used))
        assert all(1 <= page <= blocks.capacity for page in used | cached)


@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.integers(1, 400),
    st.integers(4, 90),
    st.sampled_from([1, 5]),
    st.sampled_from([0, 0, 4, 30]),
)
def test_random_arrivals_aborts_and_evictions(seed, cache_tokens, batch_tokens, max_steps, states):
    engine = Simulation(cache_tokens, batch_tokens, max_steps, seed, states)
    rng, known = random.Random(seed), [[0]]
    for _ in range(60):
        if rng.random() < 0.25:  # A group arrives. It may continue or fork any earlier sequence.
            earlier = rng.choice(known)
            start = earlier[: rng.choice([80, rng.randrange(80)])]
            prompt = start + [rng.randrange(2) for _ in range(rng.randint(not start, 20))]
            options = {"priority": rng.randrange(3), "concurrent_episodes": rng.choice([0, 9])}
            for _ in range(rng.randint(1, 4)):
                known.append(engine.add(prompt, rng.randint(1, 40), **options).tokens)
        if engine.unfinished and rng.random() < 0.1:
            engine.remove(rng.choice(list(engine.unfinished.values())))
        if rng.random() < 0.05:
            engine.scheduler.blocks.trim(idle=rng.randrange(4))
        if engine.unfinished:
            engine.step()

    # No request starves, although new ones keep arriving faster than they can be served.
    earlier = set(engine.unfinished)
    passes = sum(x.tokens_left + len(x.tokens) for x in engine.unfinished.values()) + 100
    while earlier & engine.unfinished.keys():
        engine.add([1, 0], 2, priority=2)
        engine.step()
        assert (passes := passes - 1) > 0

    for sequence in list(engine.unfinished.values()):
        engine.remove(sequence)
    blocks = engine.scheduler.blocks
    assert sorted(blocks.allocate(blocks.capacity)) == list(range(1, blocks.capacity + 1))
    slots = [engine.scheduler.states.allocate() for _ in range(states)]
    assert sorted(slots) == list(range(1, states + 1))


def test_a_group_shares_its_prompts_pages_and_takes_more_as_it_grows():
    engine = Simulation(batch_tokens=200)
    for _ in range(4):
        engine.add(range(5 * PAGE + 3), 4000)
    engine.step()
    assert (engine.stats.prefilled_tokens, engine.scheduler.blocks.used) == (5 * PAGE + 3, 5 + 4)
    for _ in range(PAGE):
        engine.step()
    assert engine.scheduler.blocks.used == 5 + 2 * 4


def test_a_later_turn_prefills_only_what_is_new():
    engine = Simulation()
    first = engine.add(range(40), 21, concurrent_episodes=1)
    engine.run()
    engine.add([*first.tokens, 7, 8, 9], 1, concurrent_episodes=1)
    engine.run()
    assert engine.stats.prefilled_tokens == 40 + 1 + 3  # The first turn's last token never ran.


@pytest.mark.parametrize("episodes", [0, 4])
def test_a_long_evaluation_does_not_grow_the_cache(episodes):
    engine = Simulation(cache_tokens=10**6)
    for n in range(100):
        engine.add([n] * 30, 2, concurrent_episodes=episodes)
        engine.run()
    assert engine.scheduler.blocks.highest_page <= 2 * max(episodes, 1) + 2


def test_decoding_goes_on_while_a_long_prompt_is_prefilled():
    engine = Simulation(batch_tokens=11)
    short = engine.add([1], 50)
    engine.step()
    long = engine.add(range(100, 200), 5)
    for _ in range(10):
        engine.step()
    assert (len(short.logprobs), len(long.logprobs)) == (11, 1)


def test_an_earlier_steps_request_is_preempted_last():
    engine = Simulation(cache_tokens=5 * PAGE)
    later, earlier = (engine.add([n], 3 * PAGE, priority=n) for n in (2, 1))
    engine.run()
    assert (engine.finished, engine.stats.preemptions) == ([earlier, later], 1)
