"""Many episodes at once, in rounds of one turn each.

Rounds make the batches, and so a run, the same however long each environment takes. An environment
starts on a reply as soon as that ends, while the round's other replies are still being sampled.
"""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count

from burnish.rewards.grading import GradingBatch, SampleKey
from burnish.rollout.episode import EpisodeContext, EpisodeRunner
from burnish.types import Request, Round, Task, TokenIds, Trajectory


def run_episodes(
    stage: EpisodeContext,
    tasks: Mapping[SampleKey, Task],
    sample: Round,
    stream: tuple[int, ...],
    batch: GradingBatch,
) -> dict[SampleKey, EpisodeRunner]:
    """Each goes to `batch` when it ends."""
    plays: dict[SampleKey, EpisodeRunner] = {}
    keys, width = list(tasks), stage.setting.config.concurrency
    for start in range(0, len(keys), width):
        with ExitStack() as stack:
            wave = {}
            for key in keys[start : start + width]:
                wave[key] = EpisodeRunner(stage, tasks[key])
                stack.callback(wave[key].close)
            _play(wave, sample, stream, batch)
        for play in wave.values():
            play.wait_until_closed()
        plays |= wave
    return plays


def _play(
    live: dict[SampleKey, EpisodeRunner],
    sample: Round,
    stream: tuple[int, ...],
    batch: GradingBatch,
) -> None:
    for turn in count():
        for key, play in live.items():
            play.advance()
            if attempt := play.attempt():
                batch.add(key, attempt)
        live = {key: play for key, play in live.items() if not play.finish}
        if not live:
            return
        _round(live, sample, stream, turn)


def _round(
    live: dict[SampleKey, EpisodeRunner], sample: Round, stream: tuple[int, ...], turn: int
) -> None:
    """Episodes of a group that are at the same context share one request, and so one prefill."""
    alike: defaultdict[tuple[int, TokenIds, int, int], list[int]] = defaultdict(list)
    for (group, number), play in live.items():
        assert play.transcript
        alike[group, play.transcript.context, play.transcript.continues, play.room].append(number)
    groups = [group for group, *_ in alike]
    later = (turn,) if turn else ()  # a first turn draws what a lone response would
    requests = [
        Request(context, (*stream, group, *later), tuple(numbers), room, continues)
        for (group, context, continues, room), numbers in alike.items()
    ]

    def deliver(place: int, number: int, reply: Trajectory) -> None:
        live[groups[place], number].reply(reply)

    sample(requests, deliver)
