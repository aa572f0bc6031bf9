"""What `burnish train` prints at the end: what changed, and where the model is."""

import shlex
from pathlib import Path
from typing import Any

from burnish.runs.formats import CHECKPOINTS, EVALS, METRICS, MODEL, by_step
from burnish.runs.history import History, merit
from burnish.runs.tables import read_table
from burnish.telemetry.console import printable, shortened
from burnish.telemetry.labels import evaluation_label
from burnish.types import Metrics

_EXAMPLES = 3
_LONGEST_TEXT = 300


def summarize_run(folder: Path) -> str:
    history = History(folder / METRICS)
    first, last = history.records[0], history.records[-1]
    tables = list(by_step(folder / EVALS, ".parquet").values())
    paragraphs: list[str] = []
    if len(tables) > 1 and "val/reward" in first and "val/reward" in last:
        # The first ones, not the best ones: these are a sample, not a showcase.
        before, after = (_first_samples(table) for table in (tables[0], tables[-1]))
        paragraphs += map(_example, before[:_EXAMPLES], after)
        paragraphs.append(_scores(first, last))
    elif "val/loss" in first and "val/loss" in last:
        paragraphs.append(_losses(first, last))
    if share := last.get("val/trained_on"):
        paragraphs.append(
            f"The model was trained on {100 * share:.3g}% of the evaluation tasks, so these "
            "figures do not show how it does on new ones."
        )
    places = [f"The model is in {folder / MODEL}"]
    checkpoints = by_step(folder / CHECKPOINTS)
    for step in history.best_steps(1):
        best = next(merit(r) for r in history.records if r["step"] == step)
        if step in checkpoints and best > merit(last):
            score = (
                f"scored higher, {best:.3f}"
                if "val/reward" in last
                else f"had a lower loss, {-best:.3f}"
            )
            places.append(f"Step {step} {score}. It is in {checkpoints[step]}")
    places.append(f"For its curves and responses: burnish report {shlex.quote(str(folder))}")
    return printable("\n\n".join([*paragraphs, "\n".join(places)]))


def _first_samples(table: Path) -> list[dict[str, Any]]:
    """Of an episode in several rows, the last."""
    return list({row["group"]: row for row in read_table(table) if row["sample"] == 0}.values())


def _example(before: dict[str, Any], after: dict[str, Any]) -> str:
    answer = f" (answer: {_short(before['answer'])})" if before["answer"] else ""
    question = _short(before["prompt"]) + answer
    return f"{question}\n  before {_response(before)}\n  after  {_response(after)}"


def _response(row: dict[str, Any]) -> str:
    reward = "none" if row["reward"] is None else f"{row['reward']:.3g}"
    cut = " [cut off]" if row["finish"] == "length" else ""
    return f"(reward {reward}): {_short(row['response'])}{cut}"


def _scores(first: Metrics, last: Metrics) -> str:
    text = (
        f"{evaluation_label(last).capitalize()} score: {first['val/reward']:.3f} before, "
        f"{last['val/reward']:.3f} after step {last['step']}."
    )
    before, after = first["val/failed"], last["val/failed"]
    if before or after:
        text += f"\nThat leaves out answers that were not judged: {before} before, {after} after."
    was, now = first["val/truncated"], last["val/truncated"]
    if was or now:
        text += f"\nCut off at a limit: {was:.0%} of the answers before, {now:.0%} after."
    if last["val/reward"] - first["val/reward"] > 0 and was - now >= 0.25:
        text += " Much of the gain may be learning to answer within the limit."
    return text


def _losses(first: Metrics, last: Metrics) -> str:
    kind = evaluation_label(last).capitalize()
    return "\n".join(
        f"{kind} {name}: {first[key]:.3f} before, {last[key]:.3f} after step {last['step']}."
        for name in ("loss", "accuracy")
        if (key := f"val/{name}") in last
    )


def _short(text: str) -> str:
    return shortened(" ".join(text.split()), _LONGEST_TEXT)
