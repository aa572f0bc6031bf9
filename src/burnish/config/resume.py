"""Which settings give a run its meaning, and so cannot change when it is resumed."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from burnish.config.keys import flatten, keys_under
from burnish.config.load import SOURCE_KEYS, config_tree, stored_config_tree, validate
from burnish.config.schema import Config
from burnish.redaction import REDACTED, strip_credentials

FREE_KEYS = frozenset(
    {
        "model.trust_remote_code",
        "model.kernels",
        "model.compile",
        "grading.max_error_rate",
        "grading.workers",
        "grading.timeout",
        "grading.timeout_reward",
        "grading.concurrency",
        "env.timeout",
        "env.concurrency",
        "rollout.cache_tokens",
        "rollout.reuse_tokens",
        "train.steps",
        "train.passes",
        "train.micro_batch_tokens",
        "train.activation_checkpointing",
        "train.eval_every",
        "train.save_every",
        "train.keep_last",
        "train.keep_best",
        "train.backend",
        "train.backend_options",
        "run.dir",
        "run.device",
        "run.mirror",
        "rollout.engine",
        "codec.probe",
        *keys_under("parallel"),
        *keys_under("placement"),
        *keys_under("engine"),
        *keys_under("monitor"),
    }
)

LOCATION_KEYS = frozenset({"model.name", "model.revision", "algorithm.teacher"})
"""Files may move, data too. Their contents must stay the same, which fingerprints check."""

_CONCEALED = re.compile(rf"(?:{re.escape(REDACTED)}|(?<!\$)\$\{{\w+\}})+")


class Change(NamedTuple):
    key: str
    before: Any
    after: Any


def changes_of_meaning(stored: Mapping[str, Any], config: Config) -> list[Change]:
    """How `config` differs from a stored `config_tree`, in the keys that may not change."""
    # Validation gives their defaults to keys that are newer than the run.
    before = flatten(stored_config_tree(validate(flatten(stored), whole=False)))
    after = flatten(config_tree(config))
    return [
        Change(key, before[key], value)
        for key, value in after.items()
        if not _same_but_for_secrets(_meaning(key, before[key]), _meaning(key, value))
    ]


def _same_but_for_secrets(before: Any, after: Any) -> bool:
    """Compare two concealed values. A key may be rotated, and a URL may be signed again."""
    if before == after:
        return True
    if isinstance(before, dict) and isinstance(after, dict):
        return before.keys() == after.keys() and all(
            _same_but_for_secrets(before[key], after[key]) for key in before
        )
    if isinstance(before, list) and isinstance(after, list):
        return len(before) == len(after) and all(map(_same_but_for_secrets, before, after))
    if not (isinstance(before, str) and isinstance(after, str)):
        return False
    stripped = strip_credentials(before), strip_credentials(after)
    return any(_fits(a, b) or _fits(b, a) for a, b in ((before, after), stripped))


def _fits(concealed: str, text: str) -> bool:
    """Whether `text` is `concealed` with some secret in the place of each placeholder."""
    parts = _CONCEALED.split(concealed)
    return parts == ["", ""] or bool(re.fullmatch(r"\S*".join(map(re.escape, parts)), text))


def _meaning(key: str, value: Any) -> Any:
    if key not in SOURCE_KEYS:
        return None if key in FREE_KEYS | LOCATION_KEYS else value
    sources = value if isinstance(value, list) else [{}]
    return [{k: v for k, v in s.items() if k != "path" and v is not None} for s in sources]
