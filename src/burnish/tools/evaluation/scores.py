"""From graded groups to the figures that `burnish eval` prints, as plain values."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from burnish.chat.thinking import after_thinking
from burnish.rewards.math.extraction import final_answer, normal_form
from burnish.telemetry.metrics import means
from burnish.tools.evaluation.statistics import estimate, majority_at, paired, pass_at
from burnish.types import Episode, Group

Figures = dict[str, Any]


def score(groups: Sequence[Group], passing: float) -> Figures:
    """Over all the tasks, and for each source. A response that was not judged is left out."""
    sources = {name: _figures(some, passing) for name, some in _by_source(groups).items()}
    every = [{"task": g.task.origin, "source": g.task.source, "rewards": g.rewards} for g in groups]
    return _figures(groups, passing) | {"sources": sources, "by_task": every}


def compare(ours: Sequence[Group], theirs: Sequence[Group]) -> Figures | None:
    """Ours less theirs, on the tasks where each has a judged response."""
    others = {(g.task.source, g.task.origin): fmean(g.judged) for g in theirs if g.judged}
    shared = [g for g in ours if g.judged and (g.task.source, g.task.origin) in others]

    def difference(groups: Sequence[Group]) -> Figures:
        against = [others[g.task.source, g.task.origin] for g in groups]
        return paired([fmean(g.judged) for g in groups], against)._asdict()

    if not shared:
        return None
    sources = {name: difference(some) for name, some in _by_source(shared).items()}
    return difference(shared) | {"sources": sources}


def _by_source(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """A lone source goes by its column `data_source`, if it has that."""
    lone = len({group.task.source for group in groups}) == 1
    found = defaultdict(list)
    for group in groups:
        own = group.task.columns.get("data_source") if lone else None
        found[str(own or group.task.source)].append(group)
    return found


def _figures(groups: Sequence[Group], passing: float) -> Figures:
    episodes = [episode for group in groups for episode in group.episodes]
    judged = [[e for e in group.episodes if e.grade.reward is not None] for group in groups]
    passed = [[reward >= passing - 1e-9 for reward in group.judged] for group in groups]
    samples = len(groups[0].episodes)
    votes = [
        [_vote(e) or "passed" * ok for e, ok in zip(*pair, strict=True)] if samples > 1 else []
        for pair in zip(judged, passed, strict=True)
    ]

    def by_k(least: int, of_task: Callable[[int, int], float]) -> Figures:
        ks = sorted({2**n for n in range(samples.bit_length())} | {samples})
        values = {k: [of_task(k, n) for n, x in enumerate(passed) if len(x) >= k] for k in ks}
        return {str(k): estimate(x)._asdict() for k, x in values.items() if x and k >= least}

    rewards = [fmean(group.judged) for group in groups if group.judged]
    return {
        "tasks": len(groups),
        "responses": len(episodes),
        "not_judged": sum(episode.grade.reward is None for episode in episodes),
        "timed_out": sum(episode.grade.timed_out for episode in episodes),
        "truncated": fmean(episode.finish == "length" for episode in episodes),
        "length": fmean(episode.tokens for episode in episodes),
        "reward": estimate(rewards)._asdict() if rewards else None,
        "pass_at": by_k(1, lambda k, n: pass_at(k, sum(passed[n]), len(passed[n]))),
        "majority_at": by_k(2, lambda k, n: majority_at(k, votes[n], passed[n])),
        "extra": means([dict(episode.grade.metrics) for episode in episodes]),
    }


def _vote(episode: Episode) -> str:
    """The answer that the reward read. If it does not say, the one that `math` would read, or else
    the whole text: only the reward could know that there is none."""
    if episode.grade.extracted is not None or not episode.trajectories:
        return episode.grade.extracted or ""
    last = episode.trajectories[-1]
    text = after_thinking(last.text, last.prompt_text) or ""
    numeric = any(map(str.isdigit, text))
    given = final_answer(text, episode.finish != "stop", numeric) if text else None
    return normal_form(given or "") or repr(text.strip())
