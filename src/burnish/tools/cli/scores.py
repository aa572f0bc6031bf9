"""What `burnish eval` prints."""

import json
from collections.abc import Callable, Iterator

from burnish.telemetry.console import printable
from burnish.tools.evaluation.scores import Figures


def as_lines(examine: Callable[[], Figures], as_json: bool) -> Iterator[str]:
    result = examine()
    yield json.dumps(result) if as_json else printable("\n".join(_describe(result)))


def _describe(result: Figures) -> Iterator[str]:
    settings = result["settings"]
    judges = " + ".join(filter(None, [settings["env"], *settings["rewards"]]))
    temperature, samples = settings["temperature"], settings["samples_per_prompt"]
    drawn = f"{samples} for each task at temperature {temperature:g}" if temperature else "greedy"
    yield f"Responses: {drawn}, of up to {settings['max_new_tokens']} tokens, judged by {judges}."
    yield f"A reward of {settings['passing']:g} or more passes. In brackets are 95% intervals."
    for figures in filter(None, [result, result.get("against")]):
        yield ""
        yield from _table(figures["model"], figures)
        if count := figures["trained_on"]:
            yield f"  This is a training score: the run trained on {count} of these tasks."
        for name, own in _several(figures):
            yield from (f"  {line}" for line in _table(name, own))
    rewards = [x for task in result["by_task"] for x in task["rewards"] if x is not None]
    if 0 < (best := max(rewards, default=0)) < settings["passing"]:
        yield f"\nNo response passes: the best got {best:.4g}. For a lower bar, give --passing."
    if "difference" not in result:
        return
    yield ""
    if (difference := result["difference"]) is None:
        yield "No task was judged for both models, so they cannot be compared."
        return
    yield f"{result['model']} less {result['against']['model']}, task by task"
    yield f"  {_difference(difference)}"
    yield from (f"  {name}: {_difference(own)}" for name, own in _several(difference))


def _several(figures: Figures) -> list[tuple[str, Figures]]:
    return list(figures["sources"].items()) if len(figures["sources"]) > 1 else []


def _table(title: str, figures: Figures) -> Iterator[str]:
    notes = {
        f"{figures['length']:.0f} tokens a response": True,
        f"{figures['truncated']:.0%} cut off": figures["truncated"],
        f"{figures['not_judged']} not judged and left out": figures["not_judged"],
        f"{figures['timed_out']} out of time": figures["timed_out"],
    }
    yield f"{title}: {figures['tasks']} tasks, {', '.join(x for x, so in notes.items() if so)}"
    rows = {"reward": figures["reward"]} if figures["reward"] else {}
    for name in ("pass", "majority"):
        rows |= {f"{name}@{k}": row for k, row in figures[f"{name}_at"].items()}
    for name, row in rows.items():
        fewer = f"  on {row['tasks']} tasks" if row["tasks"] < figures["tasks"] else ""
        yield f"  {name:13}{_interval(row, '.3f')}{fewer}"
    yield from (f"  {name:12} {mean:.3f}" for name, mean in figures["extra"].items())


def _difference(row: Figures) -> str:
    counts = f"better on {row['better']} of {row['tasks']} tasks, worse on {row['worse']}"
    return f"{_interval(row, '+.3f')}  {counts}; p = {row['p_value']:.2g}"


def _interval(row: Figures, form: str) -> str:
    bounds = "" if row["low"] is None else f"  [{row['low']:{form}}, {row['high']:{form}}]"
    return f"{row['mean']:{form}}{bounds}"
