"""The stored format's version number, and the names of the files in a run folder."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from burnish.errors import UserError, first_line

FORMAT = 2
"""The format version of run folders and checkpoints.

Raising it requires a migration from every earlier version.
"""
METRICS = "metrics.jsonl"
STATUS = "run_status.json"
STOPPED = "stopped"
"""The metric that marks the step at which a callback ended the run."""
ROLLOUTS, EVALS, CHECKPOINTS, MODEL = "rollouts", "evals", "checkpoints", "model"
IMAGES = "images"
"""The folder of the thumbnails that a rollout table's `images` column refers to."""
CRITIC = "critic"
"""The subfolder of a checkpoint that holds the critic."""
SHARDS = "shards"
"""The subfolder of a checkpoint that holds the shards that workers wrote."""
DAMAGED = "damaged"
"""The folder for checkpoints that failed their checksums, and the records of redone steps."""
LOADED_MODELS = "loaded-models"
"""The folder, next to the run folder, for copies of the in-memory models that runs start from."""
STEP_PATTERN = r"step-([0-9]{6}|[1-9][0-9]{6,})"
TABLE_PATTERN = rf"{STEP_PATTERN}\.parquet"


def stamped(fields: dict[str, Any]) -> str:
    """Serialize `fields` as JSON, with the current format version."""
    return json.dumps({"format": FORMAT, **fields}, indent=2) + "\n"


def read_stamped(file: Path) -> dict[str, Any]:
    """Read a JSON file that has a format version."""
    try:
        return parse_stamped(file.read_bytes(), str(file))
    except OSError as error:
        raise UserError(f"{file} is missing or damaged ({first_line(error)}).") from None


def parse_stamped(data: bytes, origin: str) -> dict[str, Any]:
    """Parse JSON that has a format version, and reject a newer one. Errors name `origin`."""
    try:
        fields = json.loads(data)
        newer = fields["format"] > FORMAT
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        problem = f"{origin} is damaged, or is not Burnish's ({first_line(error)})."
        raise UserError(problem) from None
    if newer:
        raise UserError(
            f"{origin} has format {fields['format']}, and this Burnish reads up to {FORMAT}. "
            "Upgrade Burnish."
        )
    return fields


def digest_json(value: Any) -> str:
    """Return a short digest of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def step_name(step: int) -> str:
    """Return the name of a step's checkpoint or table, such as `step-000012`."""
    return f"step-{step:06d}"


def earlier_model_name(step: int | None) -> str:
    """Return the new name for an outdated `model/`. `step` is None if its step is unknown."""
    return f"{MODEL}-{'earlier' if step is None else step_name(step)}"


def list_by_step(folder: Path, suffix: str = "") -> dict[int, Path]:
    """Map step numbers to the entries of `folder` that are named after them, in step order."""
    pattern = re.compile(STEP_PATTERN + re.escape(suffix))
    matches = ((pattern.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
