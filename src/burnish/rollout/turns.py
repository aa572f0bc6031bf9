"""Runs many multi-turn episodes together, in rounds of one turn each.

Rounds keep the batches, and so the run, independent of how long each environment takes. An
environment starts on a reply as soon as it ends, while the round's other replies are being sampled.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count

from burnish.rewards.grading import GradingBatch, SampleKey
from burnish.rollout.episode import EpisodeContext, EpisodeRunner
from burnish.types import Request, SampleFunction, Task, TokenIds, Trajectory


def run_episodes(
    shared: EpisodeContext,
    tasks: Mapping[SampleKey, Task],
    sample: SampleFunction,
    stream: tuple[int, ...],
    batch: GradingBatch,
) -> dict[SampleKey, EpisodeRunner]:
    """Run one episode for each of `tasks`, and submit each to `batch` for grading when it ends."""
    runners: dict[SampleKey, EpisodeRunner] = {}
    keys, width = list(tasks), shared.env_spec.config.concurrency
    for start in range(0, len(keys), width):
        with ExitStack() as stack:
            wave = {}
            for key in keys[start : start + width]:
                wave[key] = EpisodeRunner(shared, tasks[key])
                stack.callback(wave[key].close)
            _run_turns(wave, sample, stream, batch)
        for runner in wave.values():
            runner.wait_until_closed()
        runners |= wave
    return runners


def _run_turns(
    live: dict[SampleKey, EpisodeRunner],
    sample: SampleFunction,
    stream: tuple[int, ...],
    batch: GradingBatch,
) -> None:
    for turn in count():
        for key, runner in live.items():
            runner.advance()
            if attempt := runner.attempt():
                batch.add(key, attempt)
        live = {key: runner for key, runner in live.items() if not runner.finish}
        if not live:
            return
        _sample_turn(live, sample, stream, turn)


def _sample_turn(
    live: dict[SampleKey, EpisodeRunner], sample: SampleFunction, stream: tuple[int, ...], turn: int
) -> None:
    """Episodes of a group that are at the same context share one request, and so one prefill."""
    alike: defaultdict[tuple[int, TokenIds, int, int], list[int]] = defaultdict(list)
    for (group, number), runner in live.items():
        transcript = runner.transcript
        assert transcript
        alike[group, transcript.context, transcript.continues, runner.tokens_left].append(number)
    groups = [group for group, *_ in alike]
    later = (turn,) if turn else ()  # The first turn is seeded like a single-turn response.
    requests = [
        Request(context, (*stream, group, *later), tuple(numbers), tokens_left, continues)
        for (group, context, continues, tokens_left), numbers in alike.items()
    ]

    def deliver(place: int, number: int, reply: Trajectory) -> None:
        live[groups[place], number].reply(reply)

    sample(requests, deliver)
