"""Which settings give a run its meaning, and so cannot change when it is resumed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from burnish.config.keys import flatten, keys_under
from burnish.config.load import SOURCE_KEYS, config_tree, validate
from burnish.config.schema import Config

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


class Change(NamedTuple):
    key: str
    before: Any
    after: Any


def changes_of_meaning(stored: Mapping[str, Any], config: Config) -> list[Change]:
    """How `config` differs from a stored `config_tree`, in the keys that may not change."""
    # Both sides as they are written, so that secrets are compared by name, and keys that are
    # newer than the run take their defaults.
    sides = (flatten(stored), flatten(config_tree(config)))
    before, after = (flatten(config_tree(validate(side, whole=False))) for side in sides)
    return [
        Change(key, before[key], value)
        for key, value in after.items()
        if _meaning(key, value) != _meaning(key, before[key])
    ]


def _meaning(key: str, value: Any) -> Any:
    if key not in SOURCE_KEYS:
        return None if key in FREE_KEYS | LOCATION_KEYS else value
    sources = value if isinstance(value, list) else [{}]
    return [{k: v for k, v in s.items() if k != "path" and v is not None} for s in sources]
