"""Records the steps at which a resume continued a run with changed code.

Scores from before and after a change of the reward or the environment cannot be compared.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

_TRAINING_SECTIONS = ("algorithm", "callbacks", "task_sampler", "train")
"""The sections of the config whose code has no part in grading a response."""


class CodeChange(BaseModel):
    """A change of the user's code on a resume. The steps after `step` use the new code."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    step: int
    before: dict[str, str]
    """The fingerprint that each changed function or class had before, by name.

    If a setting was changed to name other code, its key is listed with an empty string.
    """
    affects_scores: bool
    was_evaluated: bool
    """Whether the earlier code evaluated `step`. If not, the new code may have done so."""

    def describe(self) -> str:
        names = " and ".join(f"`{name}`" for name in self.before)
        return f"{names} changed after step {self.step}"


def update_code_changes(
    recorded: Sequence[CodeChange],
    step: int,
    was_evaluated: bool,
    replaced: Mapping[str, str],
    fingerprints: Mapping[str, str],
    settings: Mapping[str, Any],
) -> list[CodeChange]:
    """Return a run's code changes once it resumes after `step` with `fingerprints` and `settings`.

    `replaced` holds the stored fingerprints that differ from the current `fingerprints`. The steps
    after `step` are trained again, so a change that was `recorded` at one of them moves to `step`.
    It is dropped if the user has restored the earlier code.
    """
    before = dict(replaced)
    for change in reversed(recorded):
        before |= change.before if change.step >= step else {}
        if change.step == step and not replaced:
            was_evaluated = change.was_evaluated
    before = {name: old for name, old in before.items() if old != fingerprints.get(name)}
    changes = [change for change in recorded if change.step < step]
    if not (step and before):
        return changes
    training = json.dumps([settings.get(section) for section in _TRAINING_SECTIONS])
    affects_scores = any(
        json.dumps(name) not in training if old else not name.startswith(_TRAINING_SECTIONS)
        for name, old in before.items()
    )
    change = CodeChange(
        step=step, before=before, affects_scores=affects_scores, was_evaluated=was_evaluated
    )
    return [*changes, change]
