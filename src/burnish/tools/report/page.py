"""Writes the report: one self-contained HTML file with the curves, diagnoses and settings of runs.

Text from a run enters the page only as JSON, and the scripts show it only as text, never as HTML.
"""

import base64
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from string import Template

import numpy as np

from burnish.config.keys import flatten
from burnish.config.load import RUN_STAMP, stored_config_tree
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.redaction import public_name
from burnish.runs.atomic import write_text
from burnish.runs.formats import EVALS, ROLLOUTS, list_by_step
from burnish.runs.identity import read_config, read_identity
from burnish.runs.results import read_history
from burnish.telemetry.console import printable
from burnish.telemetry.diagnoses import DiagnosisTracker
from burnish.tools.report.rollouts import JsonObject, find_tokenizer, read_tables
from burnish.tools.report.verdict import verdict
from burnish.types import Metrics

_TITLE = b"<title>Burnish report</title>"
_ASSETS = Path(__file__).with_name("assets")
_STYLES = ("uplot/uPlot.min.css", "report.css")
_SCRIPTS = ("uplot/uPlot.iife.min.js", "common.js", "overview.js", "charts.js", "browser.js")
_TOKEN_BUDGETS = {ROLLOUTS: 400_000, EVALS: 200_000}
"""How many tokens of responses the page holds, over all runs. Together they take about 6 MB."""
_MAX_POINTS = 500


def write_report(
    runs: Sequence[Path], steps: Collection[int], output: Path | None
) -> Iterator[str]:
    """Write the HTML report, and yield lines to print: each run's summary, then the file's path."""
    folders = list(dict.fromkeys(run.expanduser().resolve() for run in runs))
    target = (output or folders[0] / "report.html").expanduser().absolute()
    if target.suffix not in (".html", ".htm") or target.is_dir():
        raise UserError(f"{target} should be a file whose name ends in .html. See --output.")
    if output is None and target.exists() and _TITLE not in target.read_bytes():
        raise UserError(f"{target} exists, and is not a Burnish report. Give another --output.")
    report = contents(folders, steps)
    write_text(target, _render_page(report))
    for run in report["runs"]:
        yield printable(f"{run['name']}, at step {run['step']} of {run['steps']}. {run['verdict']}")
        for finding in run["findings"]:
            when = "Now" if finding["ongoing"] else f"Until step {finding['last']}"
            yield f"  {when}: {finding['title']}. {finding['evidence']} {finding['remedy']}"
    yield printable(f"The report is in {target}")


def _render_page(report: JsonObject) -> str:
    """Fill in the HTML template with the report's data, styles and script.

    The page's Content Security Policy allows only that script, by its hash, and no network access.
    """
    written = {"written": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")}
    data = json.dumps(report | written, separators=(",", ":"), allow_nan=False)
    script = f"/* uPlot\n{_read_assets(['uplot/LICENSE'])}*/\n{_read_assets(_SCRIPTS)}"
    return Template(_read_assets(["page.html"])).substitute(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_read_assets(_STYLES),
        data=data.replace("<", "\\u003c"),
        script=script,
    )


def _read_assets(names: Sequence[str]) -> str:
    return "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in names)


def contents(folders: Sequence[Path], steps: Collection[int]) -> JsonObject:
    """Read run folders into the JSON object that the HTML report embeds.

    The responses of `steps` are always included. This takes no lock and writes nothing, so the runs
    may still be training.
    """
    for folder in folders:
        if not (folder / RUN_STAMP).is_file():
            raise UserError(f"There is no run at {folder}. A run's folder has a {RUN_STAMP}.")
    tables = (folder / name for folder in folders for name in _TOKEN_BUDGETS)
    stored = {step for table in tables for step in list_by_step(table, ".parquet")}
    if missing := set(steps) - stored:
        raise UserError(f"--step: no responses of step {min(missing)} are stored.")
    configs = list(map(read_config, folders))
    runs = [
        {"name": name, **_describe_run(folder, config, steps, folders)}
        for name, folder, config in zip(_short_names(folders), folders, configs, strict=True)
    ]
    return {"runs": runs, "settings": _notable_settings(configs)}


def _describe_run(
    folder: Path, config: Config, steps: Collection[int], runs: Collection[Path]
) -> JsonObject:
    """Build the report's JSON for one of the `runs`, which share its space for responses."""
    history, fork, tracker = (
        read_history(folder),
        read_identity(folder).fork,
        DiagnosisTracker(config),
    )
    # An older run may have a source's whole URL in the name of a metric.
    names = {name: public_name(name) for name in set().union(*history.records)}
    history.records = [{names[name]: x for name, x in record.items()} for record in history.records]
    records = history.own_records
    # If a fork's parent has a line of its own, the fork's line branches off from that one.
    drawn = records if fork and Path(fork.parent) in runs else history.records
    tracker.catch_up(records)
    tokenizer = find_tokenizer(folder, config.model)
    files = {name: list_by_step(folder / name, ".parquet") for name in _TOKEN_BUDGETS}
    return {
        "model": config.model.name and public_name(config.model.name),
        "algorithm": config.algorithm.name,
        "fork": fork and {"parent": Path(fork.parent).name, "step": fork.step},
        "step": int(records[-1]["step"]) if records else 0,
        "steps": config.train.steps,
        "verdict": verdict(records, files[EVALS]),
        "findings": [
            {**x.symptom._asdict(), "first": x.first, "last": x.last, "ongoing": x.ongoing}
            for x in tracker.findings
        ],
        "curves": _build_curves(drawn),
        "thinned": len(drawn) > _MAX_POINTS,
        "seconds": _time_by_phase(records),
        "background_seconds": _rollout_waits(records) if _is_asynchronous(records) else {},
        "sampler": _summarize_sampler(records),
        "stored": {name: len(by_steps) for name, by_steps in files.items()},
        "tables": {
            name: read_tables(
                by_steps, steps, _TOKEN_BUDGETS[name] // len(runs), tokenizer, config.has_agent
            )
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


def _build_curves(records: Sequence[Metrics]) -> dict[str, tuple[list[int], list[float]]]:
    """Return each metric's steps and finite values, averaged into at most `_MAX_POINTS` bins.

    A bin of consecutive values is placed at its last step.
    """
    points = defaultdict(list)
    for record in records:
        for name, value in record.items():
            if name != "step" and math.isfinite(value):
                points[name].append((record["step"], value))
    curves = {}
    for name, pairs in points.items():
        steps, values = np.array(pairs, float).T
        count = min(len(steps), _MAX_POINTS)
        edges = np.arange(count + 1) * len(steps) // count
        sizes = np.diff(edges)
        means = np.add.reduceat(values / sizes.repeat(sizes), edges[:-1])
        curves[name] = list(map(int, steps[edges[1:] - 1])), [float(f"{x:.7g}") for x in means]
    return curves


def _time_by_phase(records: Sequence[Metrics]) -> dict[str, float]:
    """Sum the run's seconds by phase.

    With asynchronous rollouts, sampling and grading count only while the learner waits for them.
    """

    def total(name: str) -> float:
        return sum(_finite_values(records, f"time/{name}"))

    if _is_asynchronous(records):
        phases = {"waiting for samples": total("rollout")}
    elif any("tokens/generated" in record for record in records):
        others = {"sending weights": total("sync")} | _rollout_waits(records)
        phases = {"sampling": total("rollout") - sum(others.values())} | others
    else:
        phases = {"reading": total("rollout")}
    phases |= {"updating": total("update"), "evaluating": total("eval")}
    return {name: spent for name, spent in phases.items() if spent > 0}


def _rollout_waits(records: Sequence[Metrics]) -> dict[str, float]:
    """Sum the seconds that the rollouts spent waiting, by what they waited for."""
    waits = {
        "waiting for environments": sum(_finite_values(records, "time/env_wait")),
        "waiting for grades": sum(_finite_values(records, "time/grading")),
    }
    return {name: spent for name, spent in waits.items() if spent > 0}


def _summarize_sampler(records: Sequence[Metrics]) -> dict[str, float]:
    """Reduce each metric of the built-in sampler over the steps that recorded it."""
    reducers: dict[str, Callable[[list[float]], float]] = {
        "batch_size": fmean,
        "occupancy": fmean,
        "prefix_hits": fmean,
        "preemptions": sum,
        "cache_usage": max,
    }
    return {
        name: reduce(values)
        for name, reduce in reducers.items()
        if (values := _finite_values(records, f"sampler/{name}"))
    }


def _is_asynchronous(records: Sequence[Metrics]) -> bool:
    return any("time/learner_idle" in record for record in records)


def _finite_values(records: Sequence[Metrics], name: str) -> list[float]:
    return [x for record in records if math.isfinite(x := record.get(name, math.nan))]
