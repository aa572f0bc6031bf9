"""The version of what is stored, and the names by which steps are stored."""

import json
import re
from pathlib import Path
from typing import Any

from burnish.errors import UserError, first_line

FORMAT = 2
"""Of a run folder and of a checkpoint. Raise it only with a migration from each earlier one."""
METRICS = "metrics.jsonl"
ROLLOUTS, EVALS, CHECKPOINTS, MODEL = "rollouts", "evals", "checkpoints", "model"
SHARDS = "shards"
"""In a checkpoint that workers wrote, the folder of their parts."""
DAMAGED = "damaged"
"""Holds each checkpoint that failed its checksums, with the steps that were then done again."""
STEP_PATTERN = r"step-([0-9]{6}|[1-9][0-9]{6,})"


def stamped(fields: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **fields}, indent=2) + "\n"


def read_stamped(file: Path) -> dict[str, Any]:
    """Read a JSON file that has a format version."""
    try:
        return parse_stamped(file.read_bytes(), str(file))
    except OSError as error:
        raise UserError(f"{file} is missing or damaged ({first_line(error)}).") from None


def parse_stamped(data: bytes, origin: str) -> dict[str, Any]:
    """Parse the contents of such a file. `origin` names it in errors."""
    try:
        fields = json.loads(data)
        newer = fields["format"] > FORMAT
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(
            f"{origin} is damaged, or is not Burnish's ({first_line(error)})."
        ) from None
    if newer:
        raise UserError(
            f"{origin} has format {fields['format']}, and this Burnish reads up to {FORMAT}. "
            "Upgrade Burnish."
        )
    return fields


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def earlier_model_name(step: int | None) -> str:
    """Where `model/` goes when the run moves on. `step` is None if the model does not say."""
    return f"{MODEL}-{'earlier' if step is None else step_name(step)}"


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The entries of `folder` that are named for a step, in the steps' order."""
    pattern = re.compile(STEP_PATTERN + re.escape(suffix))
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
