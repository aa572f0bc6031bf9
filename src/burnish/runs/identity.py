"""`run.json`, which identifies a run, and the checks that a restart may resume that run.

The file has its own copy of the settings, because users edit `config.yaml` and start from it.
"""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from burnish.config import load
from burnish.config.env import comparable_tool
from burnish.config.keys import flatten, keys_under
from burnish.config.load import RUN_FILE, SOURCE_KEYS, config_tree, unredacted_tree
from burnish.config.rules import is_under
from burnish.config.schema import Config
from burnish.config.syntax import MAX_SHOWN_CHARACTERS, shorten
from burnish.config.variables import fill_placeholders
from burnish.errors import UserError
from burnish.plugins.finding import Plugin
from burnish.redaction import mask_credentials
from burnish.runs import migrations
from burnish.runs.atomic import write_text
from burnish.runs.code_changes import CodeChange
from burnish.runs.formats import CHECKPOINTS, list_by_step, read_stamped, stamped

log = logging.getLogger(__name__)

_FREE_NAMES = (
    "model.trust_remote_code model.kernels model.compile data.encoding "
    "grading env.timeout env.concurrency "
    "rollout.engine rollout.cache_tokens rollout.reuse_tokens "
    "train.steps train.passes train.micro_batch_tokens train.activation_checkpointing "
    "train.eval_every train.save_every train.keep_last train.keep_best "
    "train.backend train.backend_options "
    "parallel placement engine codec.probe monitor run.dir run.device run.mirror"
)
FREE_KEYS = frozenset(key for name in _FREE_NAMES.split() for key in keys_under(name) or [name])
"""The keys that may change when a run resumes."""

LOCATION_KEYS = frozenset(
    "model.name model.revision model.tokenizer model.chat_template algorithm.teacher".split()
)
"""The keys that locate files. These may change, like the paths of data sources, because
fingerprints check that the contents are the same."""
_REPLACEABLE_CODE_KEYS = (
    "reward env.name env.options env.tools agent.name agent.options agent.command agent.stdin "
    "algorithm.estimator algorithm.loss algorithm.aggregation algorithm.options "
    "callbacks.on_step_end callbacks.on_evaluate callbacks.on_save "
    "task_sampler.name task_sampler.options"
).split()
"""The settings that may change after the user's code has stopped a run."""
_CHECKPOINT_KEYS = "model.lora model.quantize model.vision train.optimizer train.optimizer_options"
"""The keys and sections that a checkpoint's tensors depend on, which not even a fork may change."""
_INPUT_PARTS = {
    "": "contents",
    "config.json": "settings in config.json",
    "tokenizer": "tokenizer files",
    "processor": "processor files",
    "code": "Python files",
}
_MAX_NAMED_VALUES = 8
_UNSTABLE_VALUE_HINT = (
    "If a value is new in each process, such as the order of a set, make it stable"
)
_REMEDY = "Undo that to resume, or set `run.dir` to start another run."


class Fork(BaseModel):
    """Where a run with `run.fork_from` started."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    parent: str
    """The parent run's folder when the fork was made. Resuming the fork does not need it."""
    step: int
    data_position: dict[str, Any]
    """The fields of the `DataPosition` from which the fork reads its tasks."""


class Identity(BaseModel):
    """The contents of `run.json`: the settings, and fingerprints of the data, models and code."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    settings: dict[str, Any]
    secret_digests: dict[str, str]
    """Salted digests of the settings that hold suspected secrets."""
    inputs: dict[str, str]
    """Fingerprints of the data and models, by config key.

    A part of a model has a longer key, such as `model.name/tokenizer`.
    """
    code_fingerprints: dict[str, str]
    """Fingerprints of the rewards, environment, tools and parts of the algorithm, by name."""
    value_digests: dict[str, dict[str, str]]
    """For each code fingerprint, short digests of its variables, to report which one changed."""
    split_version: int
    """The version of the algorithm that split the validation tasks from the training tasks."""
    template_date: str | None
    """The date that chat templates see, in ISO format. None if the run has not pinned one yet."""
    reward_broke: bool = False
    """Whether an error in the user's code stopped the run. A resume may then replace that code."""
    fork: Fork | None = None
    code_changes: list[CodeChange] = []

    @field_validator("template_date")
    @classmethod
    def _check_date(cls, date: str | None) -> str | None:
        return date and datetime.fromisoformat(date).isoformat()

    @property
    def steps(self) -> int:
        """The `train.steps` that the run last started with."""
        return flatten(self.settings).get("train.steps", 0)

    @property
    def first_step(self) -> int:
        """The step that the run starts from, which is 0 unless it is a fork."""
        return self.fork.step if self.fork else 0


def read_identity(folder: Path) -> Identity:
    """Read the `run.json` in `folder`."""
    return parse_identity(read_stamped(folder / RUN_FILE), str(folder / RUN_FILE))


def parse_identity(fields: dict[str, Any], origin: str) -> Identity:
    """Validate the fields of a `run.json` of any format version. Errors name `origin`."""
    fields = migrations.upgrade_identity(fields)
    try:
        return Identity(**{name: value for name, value in fields.items() if name != "format"})
    except ValidationError:
        raise UserError(f"{origin} is damaged, or is not Burnish's.") from None


def read_config(folder: Path) -> Config:
    """Read the config that a run last started with, even if it names Python objects or secrets."""
    return load.validate(flatten(read_identity(folder).settings), whole=False)


def write_identity(folder: Path, identity: Identity) -> None:
    """Write the `run.json` in `folder` atomically."""
    unset = {name for name in ("fork", "code_changes") if not getattr(identity, name)}
    write_text(folder / RUN_FILE, stamped(identity.model_dump(exclude=unset)))


class Change(NamedTuple):
    """A setting's stored and current values, both with placeholders for their secrets."""

    key: str
    before: Any
    after: Any

    def describe(self) -> str:
        """Describe the change for an error message. Long values are shown where they differ."""
        if self.before != self.after:
            before, after = repr(self.before), repr(self.after)
            same = len(os.path.commonprefix([before, after]))
            is_long = max(len(before), len(after)) > MAX_SHOWN_CHARACTERS
            start = max(0, same - MAX_SHOWN_CHARACTERS // 4) if is_long else 0
            return f"`{self.key}` was {shorten(before, start)}, and is now {shorten(after, start)}"
        return (
            f"`{self.key}` has changed in a value that is hidden because it may be a secret (if "
            "that is a key which you rotate, write it as ${NAME}, with a name such as "
            "JUDGE_API_KEY)"
        )


def secret_digests(config: Config) -> dict[str, str]:
    """Return a salted digest of each setting whose change would be hidden by redaction.

    Redaction also hides values that only look like secrets, and the host in a `${DATABASE_URL}`. A
    run stores these digests so that `find_forbidden_changes` notices a change of such a value. A
    credential alone gets no digest, because it may change.
    """
    shown = _comparable(fill_placeholders(config_tree(config), {}))
    actual = _comparable(unredacted_tree(config))
    return {k: _digest(v, os.urandom(16).hex()) for k, v in actual.items() if v != shown[k]}


def find_forbidden_changes(
    stored: Mapping[str, Any], config: Config, digests: Mapping[str, str] | None = None
) -> list[Change]:
    """Return how `config` differs from a run's settings, in the keys that may not change.

    `stored` and `digests` are the run's `config_tree` and `secret_digests`.
    """
    # Validation fills in the defaults of keys that were added after the run started.
    old = load.validate(flatten(stored), whole=False)
    redacted = load.stored_config_tree(old)
    shown = _comparable(fill_placeholders(redacted, {}))
    filled = _comparable(fill_placeholders(unredacted_tree(old), os.environ))

    def is_unchanged(key: str, value: Any) -> bool:
        if value == shown[key]:  # At most a credential has changed.
            return True
        if digests and key in digests:
            return digests[key] == _digest(value, salt=digests[key].partition(":")[0])
        return bool(value == filled[key])

    current = _comparable(unredacted_tree(config))
    # A source's `encoding` may change, but the stored digests include it. So put the stored
    # encoding in place of the current one before comparing.
    for key in SOURCE_KEYS:
        for source, stored_source in zip(current[key], shown[key], strict=False):
            source.pop("encoding", None)
            source |= {name: x for name, x in stored_source.items() if name == "encoding"}
    before, after = flatten(redacted), flatten(config_tree(config))
    return [Change(k, before[k], after[k]) for k, x in current.items() if not is_unchanged(k, x)]


def _comparable(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings by dotted key, without credentials, paths and the `FREE_KEYS`."""
    flat: dict[str, Any] = flatten(mask_credentials(tree))
    flat |= dict.fromkeys(FREE_KEYS | LOCATION_KEYS)
    # The adapter's path may change, but an adapter may not be added or removed.
    flat["model.lora.adapter"] = bool(flat.get("model.lora.adapter"))
    flat["env.tools"] = list(map(comparable_tool, flat["env.tools"]))
    for key in SOURCE_KEYS:
        sources = flat[key] if isinstance(flat[key], list) else [{}]
        flat[key] = [{k: v for k, v in x.items() if k != "path" and v is not None} for x in sources]
    return flat


def _digest(value: Any, salt: str) -> str:
    """Hash a value with scrypt, which is slow enough to hinder guessing a password."""
    text = json.dumps(value, sort_keys=True).encode()
    return f"{salt}:{hashlib.scrypt(text, salt=salt.encode(), n=2**14, r=8, p=1, dklen=16).hex()}"


def changed_settings(stored: Identity, config: Config) -> list[Change]:
    """List how `config` differs from a run's settings, in the keys that may not change."""
    return find_forbidden_changes(stored.settings, config, stored.secret_digests)


def check_config(folder: Path | str, stored: Identity, config: Config) -> None:
    """Raise `UserError` if `config` changes a setting that must stay the same on resume."""
    changes = changed_settings(stored, config)
    if refused := [c for c in changes if not (stored.reward_broke and _replaces_code(c))]:
        listed = "; ".join(change.describe() for change in refused)
        hint = "" if any(blocks_fork(c, config) for c in refused) else _suggest_fork(folder)
        raise UserError(f"{folder} holds a run with other settings: {listed}. {_REMEDY}{hint}")


def blocks_fork(change: Change, config: Config) -> bool:
    """Whether `change` makes the parent's checkpoint incompatible with the fork's `config`."""
    if change.key == "algorithm.name":
        return "reward_model" in (change.before, change.after)
    has_bases = config.codec.low_rank  # The checkpoint holds such a codec's basis matrices.
    return is_under(change.key, _CHECKPOINT_KEYS + (" codec" if has_bases else ""))


def _suggest_fork(folder: Path | str) -> str:
    """Return a sentence that suggests a fork of `folder`. Empty if it has no local checkpoint."""
    if not list_by_step(Path(folder, CHECKPOINTS)):
        return ""
    return f" For that run to continue from this one's checkpoint, add run.fork_from={folder}."


def _replaces_code(change: Change) -> bool:
    """Whether `change` only replaces user code: a reward, environment, tool or algorithm part."""
    if change.key not in SOURCE_KEYS:
        return change.key in _REPLACEABLE_CODE_KEYS
    sides = (change.before, change.after)
    before, after = (
        [s | {"path": "", "reward": ""} for s in x] if isinstance(x, list) else x for x in sides
    )
    return before == after


def changed_inputs(stored: Mapping[str, str], current: Mapping[str, str]) -> str:
    """Name the data and model files whose fingerprints differ, for a message. Empty if none."""
    parts: dict[str, list[str]] = {}
    for name in sorted(stored.keys() & current.keys()):
        if stored[name] != current[name]:
            key, _, part = name.partition("/")
            parts.setdefault(key, []).extend([part] if part else [])
    return " and ".join(
        " and ".join(f"the {_INPUT_PARTS.get(x, x)}" for x in changed or [""]) + f" of `{key}`"
        for key, changed in parts.items()
    )


def check_inputs(folder: Path, stored: Identity, current: Identity) -> None:
    """Refuse to resume with other data or other models."""
    if changed := changed_inputs(stored.inputs, current.inputs):
        models = {name: x for name, x in current.inputs.items() if name.startswith("model.")}
        hint = "" if changed_inputs(stored.inputs, models) else _suggest_fork(folder)
        raise UserError(f"Cannot resume {folder}: {changed} have changed. {_REMEDY}{hint}")


def check_code(
    folder: Path, stored: Identity, current: Identity, code: Mapping[str, Plugin], finished: bool
) -> list[str]:
    """Warn if the user's code has changed since the last start. Returns the changed code's names.

    In a finished run, a change raises `UserError`, unless an error in that code stopped the run.
    """
    changed = [
        name
        for name, old in stored.code_fingerprints.items()
        if old != current.code_fingerprints.get(name, old)
        and not migrations.matches_old_fingerprint(old, code.get(name))
    ]
    for name in changed:
        subject = f"code of `{name}`, or a value that it uses, has changed"
        values = _changed_values(stored, current, name)
        if finished and not stored.reward_broke:
            raise UserError(
                f"{folder} holds a finished run, and the {subject} since{values}. To train with "
                f"the change, set `run.dir` to start another run.{_suggest_fork(folder)} "
                f"{_UNSTABLE_VALUE_HINT}, or open the finished run with "
                f"`burnish.Run({str(folder)!r})`."
            )
        # Only a warning: fixing a reward is the usual reason to start again.
        notice = f"The {subject} since this run last started{values}"
        log.warning("%s. The remaining steps use the new one. %s.", notice, _UNSTABLE_VALUE_HINT)
    return changed


def _changed_values(stored: Identity, current: Identity, name: str) -> str:
    """Name the changed variables and helpers of the function `name`. Empty if they are unknown."""
    before, after = stored.value_digests.get(name, {}), current.value_digests[name]
    changed = [f"`{key}`" for key, digest in after.items() if before and before.get(key) != digest]
    if len(changed) > _MAX_NAMED_VALUES:
        changed[_MAX_NAMED_VALUES:] = ["and more"]
    return f" (changed: {', '.join(changed)})" if changed else ""
