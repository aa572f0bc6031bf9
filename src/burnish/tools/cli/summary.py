"""The summary that `burnish train` prints when it finishes."""

import shlex
from pathlib import Path
from typing import Any

from burnish.runs.formats import CHECKPOINTS, EVALS, MODEL, list_by_step
from burnish.runs.history import validation_score
from burnish.runs.results import describe_code_changes, read_history
from burnish.runs.tables import read_table
from burnish.telemetry.console import evaluation_label, excerpt, printable
from burnish.telemetry.numbers import format_distinctly
from burnish.types import Metrics

_MAX_EXAMPLES = 3
_MAX_CHARACTERS = 300


def summarize_run(folder: Path) -> str:
    """Return the text that is printed when a run finishes.

    It shows example responses and scores from before and after training, and where the model is.
    """
    history = read_history(folder)
    records, last = history.comparable_records, history.records[-1]
    first = next((x for x in records if "val/reward" in x or "val/loss" in x), last)
    tables = list_by_step(folder / EVALS, ".parquet")
    paragraphs = [changes] if (changes := describe_code_changes(history)) else []
    if "val/reward" in last and first["step"] < last["step"]:
        # Show the first tasks and not the best ones, so that the examples are a fair sample.
        before, after = (_first_samples(tables.get(int(x["step"]))) for x in (first, last))
        paragraphs += map(_format_example, before[:_MAX_EXAMPLES], after)
        paragraphs.append(_format_scores(first, last))
    elif "val/reward" in last and changes:
        paragraphs.append(_format_change("score", "val/reward", first, last))
    elif "val/loss" in last:
        names = [name for name in ("loss", "accuracy") if f"val/{name}" in last]
        paragraphs.append("\n".join(_format_change(x, f"val/{x}", first, last) for x in names))
    if share := last.get("val/trained_on"):
        paragraphs.append(
            f"The model was trained on {100 * share:.3g}% of the evaluation tasks, so these "
            "figures do not show how it does on new ones."
        )
    locations = [f"The model is in {folder / MODEL}"]
    checkpoints = list_by_step(folder / CHECKPOINTS)
    for step in history.best_steps(1):
        best = next(validation_score(r) for r in history.records if r["step"] == step)
        if step in checkpoints and best > validation_score(last):
            higher, lower = f"scored higher, {best:.3f}", f"had a lower loss, {-best:.3f}"
            score = higher if "val/reward" in last else lower
            locations.append(f"Step {step} {score}. It is in {checkpoints[step]}")
    locations.append(f"For its curves and responses: burnish report {shlex.quote(str(folder))}")
    return printable("\n\n".join([*paragraphs, "\n".join(locations)]))


def _first_samples(table: Path | None) -> list[dict[str, Any]]:
    """Read each task's first response. If its episode has several rows, take the last row."""
    rows = read_table(table) if table else []
    return list({row["group"]: row for row in rows if row["sample"] == 0}.values())


def _format_example(before: dict[str, Any], after: dict[str, Any]) -> str:
    answer = f" (answer: {_to_short_line(before['answer'])})" if before["answer"] else ""
    question = _to_short_line(before["prompt"]) + answer
    old, new = map(
        _format_response, (before, after), format_distinctly(before["reward"], after["reward"])
    )
    return f"{question}\n  before {old}\n  after  {new}"


def _format_response(row: dict[str, Any], reward: str) -> str:
    truncated = " [truncated]" if row["finish"] == "length" else ""
    return f"(reward {reward}): {_to_short_line(row['response'])}{truncated}"


def _format_change(name: str, key: str, first: Metrics, last: Metrics) -> str:
    label = evaluation_label(last).capitalize()
    when = f"at step {first['step']}" if first["step"] else "before"
    start = f"{first[key]:.3f} {when}, " if first["step"] < last["step"] else ""
    return f"{label} {name}: {start}{last[key]:.3f} after step {last['step']}."


def _format_scores(first: Metrics, last: Metrics) -> str:
    text = _format_change("score", "val/reward", first, last)
    before, after = first["val/failed"], last["val/failed"]
    if before or after:
        text += f"\nThat leaves out answers that were not graded: {before} before, {after} after."
    truncated_before, truncated_after = first["val/truncated"], last["val/truncated"]
    if truncated_before or truncated_after:
        text += (
            f"\nTruncated at a length limit: {truncated_before:.0%} of the responses before, "
            f"{truncated_after:.0%} after."
        )
    if last["val/reward"] - first["val/reward"] > 0 and truncated_before - truncated_after >= 0.25:
        text += " Much of the gain may be learning to answer within the limit."
    return text


def _to_short_line(text: str) -> str:
    return " ".join(excerpt(text, _MAX_CHARACTERS).split())
