"""The version of what is stored, and the names by which steps are stored."""

import json
import re
from pathlib import Path
from typing import Any

from burnish.errors import UserError, first_line

FORMAT = 1
"""Of a run folder and of a checkpoint. Raise it only with a migration from each earlier one."""
METRICS = "metrics.jsonl"
ROLLOUTS, EVALS, CHECKPOINTS, MODEL = "rollouts", "evals", "checkpoints", "model"
SHARDS = "shards"
"""In a checkpoint that workers wrote, the folder of their parts."""


def stamped(fields: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **fields}, indent=2) + "\n"


def read_stamped(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(file.read_bytes())
        newer = fields["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is missing or damaged ({first_line(error)}).") from None
    if newer:
        raise UserError(
            f"{file} has format {fields['format']}, and this Burnish reads up to {FORMAT}. "
            "Upgrade Burnish."
        )
    return fields


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """The entries of `folder` that are named for a step, in the steps' order."""
    pattern = re.compile(rf"step-(\d{{6,}}){re.escape(suffix)}")
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
