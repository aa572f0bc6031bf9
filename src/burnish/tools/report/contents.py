"""Collects the data that the report page shows: curves, diagnoses, timings and settings."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path

from burnish.config.keys import flatten
from burnish.config.load import RUN_STAMP, stored_config_tree
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.redaction import public_name
from burnish.runs.formats import EVALS, METRICS, ROLLOUTS, by_step
from burnish.runs.history import History
from burnish.runs.identity import read_config
from burnish.telemetry.diagnoses import DiagnosisTracker
from burnish.tools.report.curves import MAX_POINTS, build_curves, time_by_phase
from burnish.tools.report.rollouts import JsonObject, read_tables
from burnish.tools.report.tokens import find_tokenizer
from burnish.tools.report.verdict import verdict

_TOKEN_BUDGETS = {ROLLOUTS: 400_000, EVALS: 200_000}
"""How many tokens of responses the page holds, over all runs. Together they take about 6 MB."""


def contents(folders: Sequence[Path], steps: Collection[int]) -> JsonObject:
    """Read run folders into the JSON object that the page embeds.

    The responses of `steps` are always included. This takes no lock and writes nothing, so the runs
    may still be training.
    """
    for folder in folders:
        if not (folder / RUN_STAMP).is_file():
            raise UserError(f"There is no run at {folder}. A run's folder has a {RUN_STAMP}.")
    stored = {
        n
        for folder in folders
        for name in _TOKEN_BUDGETS
        for n in by_step(folder / name, ".parquet")
    }
    if missing := set(steps) - stored:
        raise UserError(f"--step: no responses of step {min(missing)} are stored.")
    configs = list(map(read_config, folders))
    named_runs = zip(_short_names(folders), folders, configs, strict=True)
    return {
        "runs": [
            {"name": name, **_describe_run(x, config, steps, len(folders))}
            for name, x, config in named_runs
        ],
        "settings": _notable_settings(configs),
    }


def _describe_run(
    folder: Path, config: Config, steps: Collection[int], run_count: int
) -> JsonObject:
    records, tracker = History(folder / METRICS).records, DiagnosisTracker(config)
    # An older run may have a source's whole URL in the name of a metric.
    names = {name: public_name(name) for name in set().union(*records)}
    records = [{names[name]: value for name, value in record.items()} for record in records]
    tracker.catch_up(records)
    tokenizer = find_tokenizer(folder, config.model)
    files = {name: by_step(folder / name, ".parquet") for name in _TOKEN_BUDGETS}
    return {
        "model": config.model.name and public_name(config.model.name),
        "algorithm": config.algorithm.name,
        "step": int(records[-1]["step"]) if records else 0,
        "steps": config.train.steps,
        "verdict": verdict(records, files[EVALS]),
        "findings": [
            {**x.symptom._asdict(), "first": x.first, "last": x.last, "ongoing": x.ongoing}
            for x in tracker.findings
        ],
        "curves": build_curves(records),
        "thinned": len(records) > MAX_POINTS,
        "seconds": time_by_phase(records),
        "stored": {name: len(by_steps) for name, by_steps in files.items()},
        "tables": {
            name: read_tables(by_steps, steps, _TOKEN_BUDGETS[name] // run_count, tokenizer)
            for name, by_steps in files.items()
        },
    }


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Name each run by as few of its last path components as make all the names different."""
    depths = range(1, max(len(folder.parts) for folder in folders) + 1)
    candidates = ([str(Path(*folder.parts[-depth:])) for folder in folders] for depth in depths)
    return next(names for names in candidates if len(set(names)) == len(names))


def _notable_settings(configs: Sequence[Config]) -> list[JsonObject]:
    """List the settings that differ between the runs, or that any run changed from the default."""
    defaults, *per_run = (flatten(stored_config_tree(config)) for config in (Config(), *configs))
    rows = []
    for key, default in defaults.items():
        values = [settings[key] for settings in per_run]
        if key != "run.dir" and any(value != default for value in values):
            texts = [x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in values]
            rows.append({"key": key, "values": texts, "differs": len(set(texts)) > 1})
    return rows
