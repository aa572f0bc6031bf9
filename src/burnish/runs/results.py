"""Reads a run's results without locking or changing its folder, so the run may be training."""

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.errors import UserError, first_line
from burnish.runs.formats import CHECKPOINTS, METRICS, list_by_step
from burnish.runs.history import History
from burnish.runs.identity import read_identity


def read_history(run: Path) -> History:
    """Read a run's metrics, with the step that it starts from and the changes of its code."""
    identity = read_identity(run)
    history = History(run / METRICS, identity.first_step)
    # Code that has neither trained nor evaluated a step has changed no result.
    last = history.records[-1] if history.records else {"step": 0}
    history.code_changes = [
        x
        for x in identity.code_changes
        if x.step < last["step"] or (not x.was_evaluated and "time/eval" in last)
    ]
    return history


def describe_code_changes(history: History) -> str:
    """Say when a run's code changed, and what that means for its scores. Empty if it never did."""
    text = " ".join(f"{change.describe()}." for change in history.code_changes)
    if history.grading_changes:
        text += " Only the scores that the latest code graded are compared."
    return text


def best_checkpoint(run: Path) -> Path | None:
    """Return the kept checkpoint with the best validation score, or None if none has a score."""
    kept, history = list_by_step(run / CHECKPOINTS), read_history(run)
    return next((kept[x] for x in history.best_steps(len(history.records)) if x in kept), None)


def read_responses(folder: Path, steps: int | Iterable[int] | None) -> pa.Table:
    """Join the tables of `steps` in a run's `rollouts/` or `evals/`, with a column for the step."""
    files = list_by_step(folder, ".parquet")
    tables = []
    for step in files if steps is None else steps if isinstance(steps, Iterable) else [steps]:
        if step not in files:
            raise UserError(f"{folder} has no responses of step {step}.")
        try:
            table = pq.read_table(files[step])
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{files[step]} is damaged: {first_line(error)}") from None
        tables.append(table.add_column(0, "step", pa.repeat(step, len(table))))
    if not tables:
        raise UserError(f"{folder} has no responses.")
    # A table that an earlier version of Burnish wrote may lack columns.
    return pa.concat_tables(tables, promote_options="permissive")
