"""Finds what differs between runs: their settings, and the contents of their data, models and code.

Each function returns rows for the page's table, with one value for each run.
"""

from collections.abc import Sequence

from burnish.chat.literals import to_text
from burnish.config.keys import flatten
from burnish.config.load import stored_config_tree
from burnish.config.schema import Config
from burnish.redaction import public_name
from burnish.runs.identity import Identity
from burnish.tools.report import JsonObject


def list_settings(configs: Sequence[Config]) -> list[JsonObject]:
    """List the settings that differ between the runs, or that any run changed from the default."""
    defaults, *per_run = (flatten(stored_config_tree(config)) for config in (Config(), *configs))
    rows = []
    for key, default in defaults.items():
        values = [settings[key] for settings in per_run]
        if key != "run.dir" and any(value != default for value in values):
            texts = list(map(to_text, values))
            rows.append({"key": key, "values": texts, "differs": len(set(texts)) > 1})
    return rows


def compare_fingerprints(runs: Sequence[Identity]) -> tuple[list[JsonObject], list[str]]:
    """Return a row for each input whose contents differ, and the inputs that cannot be compared.

    The rows number the versions and do not show the fingerprints, which mean nothing to a reader.
    """
    per_run = list(map(_fingerprints, runs))
    rows, uncompared = [], []
    for key in dict.fromkeys(key for fingerprints in per_run for key in fingerprints):
        digests = [fingerprints.get(key) for fingerprints in per_run]
        # Format 1 has shorter fingerprints of code, which cannot be compared with current ones.
        length = max(len(digest or "") for digest in digests)
        comparable = [digest if digest and len(digest) == length else None for digest in digests]
        versions = list(dict.fromkeys(filter(None, comparable)))
        if len(versions) > 1:
            values = [f"version {versions.index(x) + 1}" if x else "unknown" for x in comparable]
            rows.append({"key": key, "values": values, "differs": True})
        elif None in comparable:
            uncompared.append(key)
    if len(runs) > 1:
        changes = ["; ".join(x.describe() for x in run.code_changes) for run in runs]
        if any(changes):
            values = [text.replace("`", "") or "none" for text in changes]
            rows.append({"key": "code changes during the run", "values": values, "differs": True})
        # Each run salts its digests of secrets differently.
        hidden = {key for run in runs for key in run.secret_digests}
        uncompared += [f"hidden values in {key}" for key in sorted(hidden)]
    return rows, uncompared


def _fingerprints(run: Identity) -> dict[str, str]:
    """Return the fingerprints of a run's data, models and code, keyed by their row labels."""
    return {
        **{f"contents of {name}": digest for name, digest in run.inputs.items()},
        **{f"code of {public_name(name)}": x for name, x in run.code_fingerprints.items()},
        "algorithm that split off the held-out tasks": str(run.split_version),
    }
