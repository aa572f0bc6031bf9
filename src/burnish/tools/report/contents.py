"""All that the page knows of its runs, as plain values."""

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
from burnish.tools.report.curves import MOST_POINTS, curves, seconds
from burnish.tools.report.rollouts import Plain, read_tables
from burnish.tools.report.tokens import find_tokenizer
from burnish.tools.report.verdict import verdict

_TOKENS = {ROLLOUTS: 400_000, EVALS: 200_000}
"""For all the runs together. They come to about 6 MB."""


def contents(folders: Sequence[Path], steps: Collection[int]) -> Plain:
    """It takes no lock, and writes nothing. `steps` are to be among those whose groups it holds."""
    for folder in folders:
        if not (folder / RUN_STAMP).is_file():
            raise UserError(f"There is no run at {folder}. A run's folder has a {RUN_STAMP}.")
    stored = {
        n for folder in folders for name in _TOKENS for n in by_step(folder / name, ".parquet")
    }
    if absent := set(steps) - stored:
        raise UserError(f"--step: no responses of step {min(absent)} are stored.")
    configs = list(map(read_config, folders))
    each = zip(_names(folders), folders, configs, strict=True)
    return {
        "runs": [
            {"name": name, **_run(x, config, steps, len(folders))} for name, x, config in each
        ],
        "settings": _settings(configs),
    }


def _run(folder: Path, config: Config, steps: Collection[int], runs: int) -> Plain:
    records, watch = History(folder / METRICS).records, DiagnosisTracker(config)
    # An older run may have a source's whole URL in the name of a metric.
    names = {name: public_name(name) for name in set().union(*records)}
    records = [{names[name]: value for name, value in record.items()} for record in records]
    watch.catch_up(records)
    tokenizer = find_tokenizer(folder, config.model)
    files = {name: by_step(folder / name, ".parquet") for name in _TOKENS}
    return {
        "model": config.model.name and public_name(config.model.name),
        "algorithm": config.algorithm.name,
        "step": int(records[-1]["step"]) if records else 0,
        "steps": config.train.steps,
        "verdict": verdict(records, files[EVALS]),
        "findings": [
            {**x.symptom._asdict(), "first": x.first, "last": x.last, "ongoing": x.ongoing}
            for x in watch.findings
        ],
        "curves": curves(records),
        "thinned": len(records) > MOST_POINTS,
        "seconds": seconds(records),
        "stored": {name: len(some) for name, some in files.items()},
        "tables": {
            name: read_tables(some, steps, _TOKENS[name] // runs, tokenizer)
            for name, some in files.items()
        },
    }


def _names(folders: Sequence[Path]) -> list[str]:
    """As few of their paths' last parts as tell them apart."""
    depths = range(1, max(len(folder.parts) for folder in folders) + 1)
    tries = ([str(Path(*folder.parts[-depth:])) for folder in folders] for depth in depths)
    return next(names for names in tries if len(set(names)) == len(names))


def _settings(configs: Sequence[Config]) -> list[Plain]:
    """Those that differ between the runs, or that any has changed from its default."""
    usual, *each = (flatten(stored_config_tree(config)) for config in (Config(), *configs))
    rows = []
    for key, default in usual.items():
        values = [settings[key] for settings in each]
        if key != "run.dir" and any(value != default for value in values):
            texts = [x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in values]
            rows.append({"key": key, "values": texts, "differs": len(set(texts)) > 1})
    return rows
