"""Computes the scores of `burnish eval` from graded responses, and formats them for printing."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

from burnish.chat.thinking import after_thinking
from burnish.rewards.math.extraction import final_answer, normal_form
from burnish.tools.evaluation.statistics import compare_paired, estimate_mean, majority_at, pass_at
from burnish.types import Episode, Group

ScoreSummary = dict[str, Any]


def score_groups(groups: Sequence[Group], passing: float) -> ScoreSummary:
    """Compute mean reward, pass@k and majority@k of graded responses, overall and by source.

    A response passes if its reward is at least `passing`.
    """
    sources = _by_source(groups, lambda subset: _compute_scores(subset, passing))
    by_task = [
        {"task": g.task.origin, "source": g.task.source, "rewards": g.rewards} for g in groups
    ]
    return _compute_scores(groups, passing) | {"sources": sources, "by_task": by_task}


def compare_models(groups: Sequence[Group], baseline: Sequence[Group]) -> ScoreSummary | None:
    """Compute the paired difference in mean reward, `groups` minus `baseline`.

    Uses the tasks on which both models have a graded response. Returns None if there are none.
    """
    baseline_means = {
        (g.task.source, g.task.origin): fmean(g.graded_rewards)
        for g in baseline
        if g.graded_rewards
    }
    shared = [
        g for g in groups if g.graded_rewards and (g.task.source, g.task.origin) in baseline_means
    ]

    def difference(subset: Sequence[Group]) -> ScoreSummary:
        against = [baseline_means[g.task.source, g.task.origin] for g in subset]
        return compare_paired([fmean(g.graded_rewards) for g in subset], against)._asdict()

    return difference(shared) | {"sources": _by_source(shared, difference)} if shared else None


def _by_source(
    groups: Sequence[Group], score: Callable[[Sequence[Group]], ScoreSummary]
) -> ScoreSummary:
    """Apply `score` to each data source's groups, and return the results by source name.

    If there is only one source and it has a `data_source` column, that column's values are used as
    the sources.
    """
    is_single_source = len({group.task.source for group in groups}) == 1
    found = defaultdict(list)
    for group in groups:
        data_source = group.task.columns.get("data_source") if is_single_source else None
        found[str(data_source or group.task.source)].append(group)
    return {name: score(subset) for name, subset in found.items()}


def _compute_scores(groups: Sequence[Group], passing: float) -> ScoreSummary:
    from burnish.telemetry.metrics import means  # That module imports torch.

    episodes = [episode for group in groups for episode in group.episodes]
    passed = [[reward >= passing - 1e-9 for reward in group.graded_rewards] for group in groups]
    samples = len(groups[0].episodes)
    votes = list(map(_collect_votes, groups, passed)) if samples > 1 else []

    def by_k(min_k: int, task_score: Callable[[int, int], float]) -> ScoreSummary:
        """Average `task_score(k, task index)` over tasks, for k a power of two or `samples`."""
        ks = [k for k in range(min_k, samples + 1) if k.bit_count() == 1 or k == samples]
        values = {k: [task_score(k, n) for n, x in enumerate(passed) if len(x) >= k] for k in ks}
        return {str(k): estimate_mean(x)._asdict() for k, x in values.items() if x}

    rewards = [fmean(group.graded_rewards) for group in groups if group.graded_rewards]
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


def _collect_votes(group: Group, passed: Sequence[bool]) -> list[str]:
    """List each graded response's vote in majority@k.

    Responses that pass without an extracted answer all get the same vote.
    """
    graded = [episode for episode in group.episodes if episode.grade.reward is not None]
    return [_extract_vote(x) or "passed" * ok for x, ok in zip(graded, passed, strict=True)]


def _extract_vote(episode: Episode) -> str:
    """Return the answer that a response votes for in majority@k, or "" for no vote.

    This is the answer that the reward extracted. If the reward does not report one, the vote is the
    answer that the `math` reward would extract. If that finds none, the whole text is the vote,
    because only the reward itself can tell that a response has no answer.
    """
    if episode.grade.extracted is not None or not (graded := episode.reward_input):
        return episode.grade.extracted or ""
    text = after_thinking(graded.response, graded.prompt_text) or ""
    numeric = any(map(str.isdigit, text))
    answer = final_answer(text, episode.finish != "stop", numeric) if text else None
    return normal_form(answer or "") or repr(text.strip())


def format_scores(result: ScoreSummary) -> Iterator[str]:
    """Yield the lines of the tables that describe the result of an evaluation."""
    settings = result["settings"]
    others = settings["rewards"] or [settings["agent"]]
    graders = " + ".join(filter(None, [settings["env"], *others]))
    temperature, samples = settings["temperature"], settings["samples_per_prompt"]
    method = f"{samples} for each task at temperature {temperature:g}" if temperature else "greedy"
    max_tokens, passing = settings["max_new_tokens"], settings["passing"]
    yield f"Responses: {method}, of up to {max_tokens} tokens, graded by {graders}."
    yield f"A reward of {passing:g} or more passes. Brackets show 95% confidence intervals."
    for scores in filter(None, [result, result.get("against")]):
        yield ""
        yield from _format_table(scores["model"], scores)
        if count := scores["trained_on"]:
            yield f"  This is a training score: the run trained on {count} of these tasks."
        for name, source_scores in _per_source(scores):
            yield from (f"  {line}" for line in _format_table(name, source_scores))
    rewards = [x for task in result["by_task"] for x in task["rewards"] if x is not None]
    if 0 < (best := max(rewards, default=0)) < passing:
        yield f"\nNo response passes: the best got {best:.4g}. Lower the threshold with --passing."
    if "difference" not in result:
        return
    yield ""
    if (difference := result["difference"]) is None:
        yield "No task was graded for both models, so they cannot be compared."
        return
    yield f"{result['model']} minus {result['against']['model']}, task by task"
    yield f"  {_format_difference(difference)}"
    yield from (f"  {name}: {_format_difference(row)}" for name, row in _per_source(difference))


def _per_source(scores: ScoreSummary) -> list[tuple[str, ScoreSummary]]:
    """List each source's scores, or nothing if there is only one source."""
    return list(scores["sources"].items()) if len(scores["sources"]) > 1 else []


def _format_table(title: str, scores: ScoreSummary) -> Iterator[str]:
    notes = {
        f"{scores['length']:.0f} tokens per response": True,
        f"{scores['truncated']:.0%} cut off": scores["truncated"],
        f"{scores['not_judged']} not graded and left out": scores["not_judged"],
        f"{scores['timed_out']} timed out": scores["timed_out"],
    }
    details = ", ".join(note for note, applies in notes.items() if applies)
    yield f"{title}: {scores['tasks']} tasks, {details}"
    rows = {"reward": scores["reward"]} if scores["reward"] else {}
    for name in ("pass", "majority"):
        rows |= {f"{name}@{k}": row for k, row in scores[f"{name}_at"].items()}
    for name, row in rows.items():
        fewer = f"  on {row['tasks']} tasks" if row["tasks"] < scores["tasks"] else ""
        yield f"  {name:13}{_format_interval(row, '.3f')}{fewer}"
    yield from (f"  {name:12} {mean:.3f}" for name, mean in scores["extra"].items())


def _format_difference(row: ScoreSummary) -> str:
    counts = f"better on {row['better']} of {row['tasks']} tasks, worse on {row['worse']}"
    return f"{_format_interval(row, '+.3f')}  {counts}; p = {row['p_value']:.2g}"


def _format_interval(row: ScoreSummary, spec: str) -> str:
    bounds = "" if row["low"] is None else f"  [{row['low']:{spec}}, {row['high']:{spec}}]"
    return f"{row['mean']:{spec}}{bounds}"
