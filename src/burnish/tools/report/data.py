"""Reads run folders into the JSON object that the report's page displays.

Nothing here writes to a folder, so the runs may still be training.
"""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from pathlib import Path

from burnish.config.load import RUN_FILE
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.redaction import known_secrets, public_name
from burnish.rewards.builtin import find_reward_range
from burnish.runs.formats import EVALS, IMAGES, ROLLOUTS, list_by_step
from burnish.runs.identity import Identity, read_config, read_identity
from burnish.runs.results import describe_code_changes, read_history
from burnish.runs.status import read_status
from burnish.telemetry.diagnoses import DiagnosisTracker
from burnish.tools.report import JsonObject
from burnish.tools.report.curves import build_curves
from burnish.tools.report.differences import compare_fingerprints, list_settings
from burnish.tools.report.images import embed_images
from burnish.tools.report.rollouts import TableReader
from burnish.tools.report.tasks import shorten_previews
from burnish.tools.report.timing import describe_time
from burnish.tools.report.tokens import find_tokenizer
from burnish.tools.report.verdict import describe_progress, describe_status

_TOKEN_BUDGETS = {ROLLOUTS: 400_000, EVALS: 200_000}
"""How many tokens of responses the page holds, over all runs. Together they take about 6 MB."""
_IMAGE_BUDGET_BYTES = 6_000_000


def find_runs(runs: Sequence[Path], steps: Collection[int]) -> list[Path]:
    """Resolve `runs` to distinct run folders.

    Raises `UserError` if one is not a run, or if no run has stored responses for one of `steps`.
    """
    folders = list(dict.fromkeys(run.expanduser().resolve() for run in runs))
    for folder in folders:
        if not (folder / RUN_FILE).is_file():
            raise UserError(
                f"There is no run at {folder}. A run's folder has a {RUN_FILE}, which is written "
                "once the model has loaded."
            )
    tables = (folder / name for folder in folders for name in _TOKEN_BUDGETS)
    stored = {step for table in tables for step in list_by_step(table, ".parquet")}
    if missing := set(steps) - stored:
        raise UserError(f"--step: no responses of step {min(missing)} are stored.")
    return folders


def read_report(folders: Sequence[Path], steps: Collection[int]) -> JsonObject:
    """Read all the data of the report. The responses of `steps` are always included."""
    configs, identities = list(map(read_config, folders)), list(map(read_identity, folders))
    runs = [
        {"name": name, **_read_run(folder, config, identity, steps, folders)}
        for name, folder, config, identity in zip(
            _short_names(folders), folders, configs, identities, strict=True
        )
    ]
    differences, uncompared = compare_fingerprints(identities)
    return {
        "runs": runs,
        "settings": list_settings(configs) + differences,
        "uncompared": uncompared,
        "written": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    }


def _read_run(
    folder: Path, config: Config, identity: Identity, steps: Collection[int], runs: Collection[Path]
) -> JsonObject:
    """Build the report's JSON for the run in `folder`.

    The page's budgets for responses and images are divided equally among all the `runs`.
    """
    status = read_status(folder)  # Read first, so that a run that ends now shows all its steps.
    history, fork = read_history(folder), identity.fork
    # An older run may have a source's whole URL in the name of a metric.
    names = {name: public_name(name) for name in set().union(*history.records)}
    history.records = [{names[name]: x for name, x in record.items()} for record in history.records]
    records = history.own_records
    # If a fork's parent is in the report too, the fork's curves start at the step of the fork.
    plotted = records if fork and Path(fork.parent) in runs else history.records
    diagnoses = DiagnosisTracker(config, find_reward_range(config), history.earlier_records)
    diagnoses.catch_up(history.comparable_records)

    files = {name: list_by_step(folder / name, ".parquet") for name in _TOKEN_BUDGETS}
    reader = TableReader(config, find_tokenizer(folder, config.model), known_secrets())
    tables = {
        name: reader.read_tables(files[name], steps, budget // len(runs), name == EVALS)
        for name, budget in _TOKEN_BUDGETS.items()
    }
    all_tables = [*tables[EVALS], *tables[ROLLOUTS]]
    shorten_previews([group for table in all_tables for group in table["groups"]])
    return {
        "model": config.model.name and public_name(config.model.name),
        "algorithm": config.algorithm.name,
        "offline": config.algorithm.offline,
        "fork": fork and {"parent": Path(fork.parent).name, "step": fork.step},
        "step": int(records[-1]["step"]) if records else 0,
        "steps": config.train.steps,
        "status": describe_status(status, records, config.train.steps),
        "verdict": describe_progress(history.comparable_records, files[EVALS]),
        "code_changes": describe_code_changes(history),
        "findings": [
            {**x.symptom._asdict(), "first": x.first, "last": x.last, "ongoing": x.ongoing}
            for x in diagnoses.findings
        ],
        "curves": build_curves(plotted),
        **describe_time(records, identity.first_step),
        "stored": {name: len(by_step) for name, by_step in files.items()},
        "tables": tables,
        "images": embed_images(
            folder / IMAGES, all_tables, steps, _IMAGE_BUDGET_BYTES // len(runs)
        ),
    }


def _short_names(folders: Sequence[Path]) -> list[str]:
    """Name each run by as few of its last path components as make all the names different."""
    depths = range(1, max(len(folder.parts) for folder in folders) + 1)
    candidates = ([str(Path(*folder.parts[-depth:])) for folder in folders] for depth in depths)
    return next(names for names in candidates if len(set(names)) == len(names))
