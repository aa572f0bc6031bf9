"""Computes the scores of `burnish eval` from graded responses, and formats them for printing."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from burnish.chat.thinking import after_thinking
from burnish.rewards.math.extraction import final_answer, normal_form
from burnish.telemetry.metrics import means
from burnish.tools.evaluation.statistics import compare_paired, estimate_mean, majority_at, pass_at
from burnish.types import Episode, Group

Scores = dict[str, Any]


def score_groups(groups: Sequence[Group], passing: float) -> Scores:
    """Compute the scores over all tasks and for each source, leaving out unjudged responses.

    A response passes if its reward is at least `passing`.
    """
    sources = {
        name: _compute_scores(source_groups, passing)
        for name, source_groups in _split_by_source(groups).items()
    }
    by_task = [
        {"task": g.task.origin, "source": g.task.source, "rewards": g.rewards} for g in groups
    ]
    return _compute_scores(groups, passing) | {"sources": sources, "by_task": by_task}


def compare_models(groups: Sequence[Group], baseline: Sequence[Group]) -> Scores | None:
    """Compute the paired difference in mean reward, `groups` minus `baseline`.

    Uses the tasks on which both models have a judged response. Returns None if there are none.
    """
    baseline_means = {(g.task.source, g.task.origin): fmean(g.judged) for g in baseline if g.judged}
    shared = [g for g in groups if g.judged and (g.task.source, g.task.origin) in baseline_means]

    def difference(subset: Sequence[Group]) -> Scores:
        against = [baseline_means[g.task.source, g.task.origin] for g in subset]
        return compare_paired([fmean(g.judged) for g in subset], against)._asdict()

    if not shared:
        return None
    sources = {
        name: difference(source_groups) for name, source_groups in _split_by_source(shared).items()
    }
    return difference(shared) | {"sources": sources}


def _split_by_source(groups: Sequence[Group]) -> dict[str, list[Group]]:
    """Split groups by data source. A single source is split by its `data_source` column, if any."""
    is_single_source = len({group.task.source for group in groups}) == 1
    found = defaultdict(list)
    for group in groups:
        data_source = group.task.columns.get("data_source") if is_single_source else None
        found[str(data_source or group.task.source)].append(group)
    return found


def _compute_scores(groups: Sequence[Group], passing: float) -> Scores:
    episodes = [episode for group in groups for episode in group.episodes]
    judged = [[e for e in group.episodes if e.grade.reward is not None] for group in groups]
    passed = [[reward >= passing - 1e-9 for reward in group.judged] for group in groups]
    samples = len(groups[0].episodes)
    votes = [
        [_extract_vote(e) or "passed" * ok for e, ok in zip(*pair, strict=True)]
        if samples > 1
        else []
        for pair in zip(judged, passed, strict=True)
    ]

    def by_k(min_k: int, task_score: Callable[[int, int], float]) -> Scores:
        """Average `task_score(k, task index)` over tasks, for each power of two k and k = n."""
        ks = sorted({2**n for n in range(samples.bit_length())} | {samples})
        values = {k: [task_score(k, n) for n, x in enumerate(passed) if len(x) >= k] for k in ks}
        return {str(k): estimate_mean(x)._asdict() for k, x in values.items() if x and k >= min_k}

    rewards = [fmean(group.judged) for group in groups if group.judged]
    return {
        "tasks": len(groups),
        "responses": len(episodes),
        "not_judged": sum(episode.grade.reward is None for episode in episodes),
        "timed_out": sum(episode.grade.timed_out for episode in episodes),
        "truncated": fmean(episode.finish == "length" for episode in episodes),
        "length": fmean(episode.tokens for episode in episodes),
        "reward": estimate_mean(rewards)._asdict() if rewards else None,
        "pass_at": by_k(1, lambda k, n: pass_at(k, sum(passed[n]), len(passed[n]))),
        "majority_at": by_k(2, lambda k, n: majority_at(k, votes[n], passed[n])),
        "extra": means([dict(episode.grade.metrics) for episode in episodes]),
    }


def _extract_vote(episode: Episode) -> str:
    """Return the answer that a response votes for in majority@k, or "" for no vote.

    This is the answer that the reward extracted. If the reward does not report one, it is the
    answer that the `math` reward would extract, or else the whole text, because only the reward
    could know that a response has no answer.
    """
    if episode.grade.extracted is not None or not episode.trajectories:
        return episode.grade.extracted or ""
    last = episode.trajectories[-1]
    text = after_thinking(last.text, last.prompt_text) or ""
    numeric = any(map(str.isdigit, text))
    answer = final_answer(text, episode.finish != "stop", numeric) if text else None
    return normal_form(answer or "") or repr(text.strip())
