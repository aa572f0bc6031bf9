"""Writes the report as one self-contained HTML file.

Text from a run enters the page only as JSON, and the scripts show it only as text, never as HTML.
"""

import base64
import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from string import Template

from burnish.errors import UserError
from burnish.runs.atomic import write_text
from burnish.telemetry.console import printable
from burnish.tools.report import JsonObject
from burnish.tools.report.data import find_runs, read_report

_TITLE = b"<title>Burnish report</title>"
_ASSETS = Path(__file__).with_name("assets")
_STYLES = ("uplot/uPlot.min.css", "report.css")
_SCRIPTS = (
    "uplot/uPlot.iife.min.js",
    "common.js",
    "overview.js",
    "charts.js",
    "group_views.js",
    "group_list.js",
    "main.js",
)


def write_report(
    runs: Sequence[Path], steps: Collection[int], output: Path | None
) -> Iterator[str]:
    """Write the HTML report, and yield lines to print: each run's summary, then the file's path."""
    folders = find_runs(runs, steps)
    target = (output or folders[0] / "report.html").expanduser().absolute()
    if target.suffix not in (".html", ".htm") or target.is_dir():
        raise UserError(f"{target} should be a file whose name ends in .html. See --output.")
    if output is None and target.exists() and _TITLE not in target.read_bytes():
        raise UserError(f"{target} exists, and is not a Burnish report. Give another --output.")
    report = read_report(folders, steps)
    write_text(target, render_page(report))
    for run in report["runs"]:
        yield from map(printable, _summarize_run(run))
    yield printable(f"The report is in {target}")


def _summarize_run(run: JsonObject) -> Iterator[str]:
    status = run["status"]
    yield f"{run['name']} ({status['label']}), at step {run['step']} of {run['steps']}."
    for text in filter(None, (status["explanation"], run["code_changes"], run["verdict"])):
        yield f"  {text}"
    latest = "Now" if status["state"] == "running" else "At the last step"
    for finding in run["findings"]:
        when = latest if finding["ongoing"] else f"Until step {finding['last']}"
        yield f"  {when}: {finding['title']}. {finding['evidence']} {finding['remedy']}"


def render_page(report: JsonObject | None) -> str:
    """Fill in the HTML template. With no `report`, the page polls its own server for the data.

    The Content Security Policy allows only the page's script, by its hash. A page that embeds its
    data has no network access.
    """
    script = f"/* uPlot\n{_read_assets(['uplot/LICENSE'])}*/\n{_read_assets(_SCRIPTS)}"
    return Template(_read_assets(["page.html"])).substitute(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        connect="'none'" if report else "'self'",
        style=_read_assets(_STYLES),
        data=encode_report(report),
        script=script,
    )


def encode_report(report: JsonObject | None) -> str:
    """Serialize the report as compact JSON that is safe inside a `<script>` element."""
    return json.dumps(report, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _read_assets(names: Sequence[str]) -> str:
    return "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in names)
