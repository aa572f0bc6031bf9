"""What `burnish eval` prints."""

import json
from collections.abc import Callable, Iterator

from burnish.telemetry.console import printable
from burnish.tools.evaluation.scores import Scores


def format_scores(evaluate: Callable[[], Scores], as_json: bool) -> Iterator[str]:
    """Call `evaluate`, and yield its result as JSON or as tables.

    It is called on iteration, so that it runs while `show` redirects logs and stray prints.
    """
    result = evaluate()
    yield json.dumps(result) if as_json else printable("\n".join(_describe(result)))


def _describe(result: Scores) -> Iterator[str]:
    settings = result["settings"]
    graders = " + ".join(filter(None, [settings["env"], *settings["rewards"]]))
    temperature, samples = settings["temperature"], settings["samples_per_prompt"]
    sampling = (
        f"{samples} for each task at temperature {temperature:g}" if temperature else "greedy"
    )
    max_tokens, passing = settings["max_new_tokens"], settings["passing"]
    yield f"Responses: {sampling}, of up to {max_tokens} tokens, judged by {graders}."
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
        yield "No task was judged for both models, so they cannot be compared."
        return
    yield f"{result['model']} minus {result['against']['model']}, task by task"
    yield f"  {_format_difference(difference)}"
    yield from (
        f"  {name}: {_format_difference(source_scores)}"
        for name, source_scores in _per_source(difference)
    )


def _per_source(scores: Scores) -> list[tuple[str, Scores]]:
    """List each source's scores, or nothing if there is only one source."""
    return list(scores["sources"].items()) if len(scores["sources"]) > 1 else []


def _format_table(title: str, scores: Scores) -> Iterator[str]:
    notes = {
        f"{scores['length']:.0f} tokens per response": True,
        f"{scores['truncated']:.0%} cut off": scores["truncated"],
        f"{scores['not_judged']} not judged and left out": scores["not_judged"],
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


def _format_difference(row: Scores) -> str:
    counts = f"better on {row['better']} of {row['tasks']} tasks, worse on {row['worse']}"
    return f"{_format_interval(row, '+.3f')}  {counts}; p = {row['p_value']:.2g}"


def _format_interval(row: Scores, spec: str) -> str:
    bounds = "" if row["low"] is None else f"  [{row['low']:{spec}}, {row['high']:{spec}}]"
    return f"{row['mean']:{spec}}{bounds}"
