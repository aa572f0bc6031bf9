"""Writes the report as one self-contained HTML file.

Text from a run enters the page only as JSON, and the scripts show it only as text, never as HTML.
"""

import base64
import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from string import Template

from burnish.errors import UserError
from burnish.runs.atomic import write_text
from burnish.telemetry.console import printable
from burnish.tools.report.contents import contents
from burnish.tools.report.rollouts import JsonObject

REPORT = "report.html"

_TITLE = b"<title>Burnish report</title>"
_ASSETS = Path(__file__).with_name("assets")
_STYLES = ("uplot/uPlot.min.css", "report.css")
_SCRIPTS = ("uplot/uPlot.iife.min.js", "common.js", "overview.js", "charts.js", "browser.js")


def write_report(
    runs: Sequence[Path], steps: Collection[int], output: Path | None
) -> Iterator[str]:
    """Write the page, and yield lines to print: each run's verdict and diagnoses, then the path."""
    folders = list(dict.fromkeys(run.expanduser().resolve() for run in runs))
    target = (output or folders[0] / REPORT).expanduser().absolute()
    if target.suffix not in (".html", ".htm") or target.is_dir():
        raise UserError(f"{target} should be a file whose name ends in .html. See --output.")
    if output is None and target.exists() and _TITLE not in target.read_bytes():
        raise UserError(
            f"{target} is not a Burnish report, so it was not overwritten. Name another file "
            "with --output."
        )
    report = contents(folders, steps)
    write_text(target, render_page(report))
    for run in report["runs"]:
        yield printable(f"{run['name']}, at step {run['step']} of {run['steps']}. {run['verdict']}")
        for finding in run["findings"]:
            when = "Now" if finding["ongoing"] else f"Until step {finding['last']}"
            yield f"  {when}: {finding['title']}. {finding['evidence']} {finding['remedy']}"
    yield printable(f"The report is in {target}")


def render_page(report: JsonObject) -> str:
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
