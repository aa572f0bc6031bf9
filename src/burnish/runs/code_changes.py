"""Records the steps at which a resume continued a run with changed code.

Scores from before and after a change of the reward or the environment cannot be compared.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel, ConfigDict

from burnish.config.keys import flatten
from burnish.config.rules import is_under
from burnish.plugins.finding import Plugin
from burnish.redaction import public_name
from burnish.runs.formats import digest_json
from burnish.runs.migrations import matches_old_fingerprint

if TYPE_CHECKING:
    from burnish.runs.identity import Change, Identity

_GRADING_SECTIONS = "reward data env agent"
"""The sections of the config that can name code which has a part in grading a response."""


class UserCode(NamedTuple):
    """The user's rewards, environment, tools, algorithm components and hooks."""

    by_name: Mapping[str, Plugin]
    training_only: frozenset[str]
    """The names of the algorithm components and hooks that are not also used in grading."""


class CodeChange(BaseModel):
    """A change of the user's code on a resume. The steps after `step` use the new code."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    step: int
    before: dict[str, str]
    """The fingerprint that each changed function or class had before, by name.

    If a setting was changed to name other code, its key is listed with a digest of its value. An
    empty string means that the earlier code is unknown.
    """
    affects_scores: bool
    was_evaluated: bool
    """Whether the old code evaluated `step`. If False, any evaluation of it used the new code."""
    old_version: str = ""
    new_version: str = ""
    """A digest of the grading code and its settings after the change.

    `old_version` is that digest before the change. Either is empty if it is unknown.
    """

    def describe(self) -> str:
        """Say which code changed, and when."""
        names = " and ".join(f"`{public_name(name)}`" for name in self.before)
        return f"{names} changed after step {self.step}"


def update_code_changes(
    stored: "Identity",
    current: "Identity",
    code: UserCode,
    edited: Sequence[str],
    replaced: Sequence["Change"],
    step: int,
    is_evaluated: bool,
) -> list[CodeChange]:
    """Return the run's updated list of code changes, for a resume after `step`.

    `edited` names the functions that have changed since `stored`, and `replaced` has the settings
    that now name other code. `is_evaluated` says whether `step` already has an evaluation.

    The steps after `step` are trained again, so a change that was recorded at one of them moves to
    `step`. That change is dropped if the user has restored the earlier code.
    """
    kept = [change for change in stored.code_changes if change.step < step]
    moved = stored.code_changes[len(kept) :]
    before = {name: stored.code_fingerprints[name] for name in edited}
    # A setting looks unchanged if it differs only in a hidden secret.
    before |= {x.key: digest_json(x.before) if x.before != x.after else "" for x in replaced}
    for change in reversed(moved):
        before |= change.before
    before = {name: x for name, x in before.items() if not _is_current(name, x, current, code)}

    old_version = moved[0].old_version if moved else _grading_version(stored, code)
    new_version = _grading_version(current, code)
    if moved and (first := moved[0]).step == step and not first.was_evaluated:
        # Any evaluation of this step was made by the code of an earlier restart.
        is_recorded = before and not (edited or replaced)
        if is_recorded or first.new_version == new_version:
            is_evaluated = False
        elif is_evaluated:
            before, old_version = dict.fromkeys(first.before, "") | before, ""
    if not (step and before):
        return kept
    settings = flatten(current.settings)
    change = CodeChange(
        step=step,
        before=before,
        affects_scores=any(
            is_under(name, _GRADING_SECTIONS)
            if name in settings
            else name not in code.training_only
            for name in before
        ),
        was_evaluated=is_evaluated,
        old_version=old_version,
        new_version=new_version,
    )
    return [*kept, change]


def number_versions(changes: Sequence[CodeChange]) -> list[int]:
    """Return the version numbers of the grading code: at the start, and after each change.

    A change that restores an earlier version gets that version's number.
    """
    versions = [changes[0].old_version if changes else "", *(x.new_version for x in changes)]
    return [versions.index(x) if x else number for number, x in enumerate(versions)]


def _is_current(name: str, digest: str, current: "Identity", code: UserCode) -> bool:
    """Whether the current code or value of the function or setting `name` has this `digest`."""
    if name in (settings := flatten(current.settings)):
        return digest == digest_json(settings[name])
    is_same = digest == current.code_fingerprints.get(name)
    return is_same or matches_old_fingerprint(digest, code.by_name.get(name))


def _grading_version(run: "Identity", code: UserCode) -> str:
    """Hash the code and the settings that grade responses. Equal digests mean equal graders."""
    fingerprints = {k: x for k, x in run.code_fingerprints.items() if k not in code.training_only}
    settings = flatten(run.settings) | run.secret_digests
    grading = {key: x for key, x in settings.items() if is_under(key, _GRADING_SECTIONS)}
    return digest_json([fingerprints, grading])
