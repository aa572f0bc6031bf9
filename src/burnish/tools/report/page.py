"""The file. Users' text reaches it only as JSON, which the scripts only ever show as text."""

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
from burnish.tools.report.rollouts import Plain

REPORT = "report.html"

_TITLE = b"<title>Burnish report</title>"
_ASSETS = Path(__file__).with_name("assets")
_STYLES = ("uplot/uPlot.min.css", "report.css")
_SCRIPTS = ("uplot/uPlot.iife.min.js", "common.js", "overview.js", "charts.js", "browser.js")


def write_report(
    runs: Sequence[Path], steps: Collection[int], output: Path | None
) -> Iterator[str]:
    """Gives what to print: each run's verdict and findings, and where the page is."""
    folders = list(dict.fromkeys(run.expanduser().resolve() for run in runs))
    target = (output or folders[0] / REPORT).expanduser().absolute()
    if target.suffix not in (".html", ".htm") or target.is_dir():
        raise UserError(f"{target} should be a file whose name ends in .html. See --output.")
    if output is None and target.exists() and _TITLE not in target.read_bytes():
        raise UserError(
            f"{target} is not a Burnish report, so it is left alone. Name another file with "
            "--output."
        )
    found = contents(folders, steps)
    write_text(target, render(found))
    for run in found["runs"]:
        yield printable(f"{run['name']}, at step {run['step']} of {run['steps']}. {run['verdict']}")
        for x in run["findings"]:
            when = "Now" if x["ongoing"] else f"Until step {x['last']}"
            yield f"  {when}: {x['title']}. {x['evidence']} {x['remedy']}"
    yield printable(f"The report is in {target}")


def render(found: Plain) -> str:
    """Its policy lets the browser run the one script, and fetch nothing."""
    written = {"written": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")}
    data = json.dumps(found | written, separators=(",", ":"), allow_nan=False)
    script = f"/* uPlot\n{_joined(['uplot/LICENSE'])}*/\n{_joined(_SCRIPTS)}"
    return Template(_joined(["page.html"])).substitute(
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=_joined(_STYLES),
        data=data.replace("<", "\\u003c"),
        script=script,
    )


def _joined(names: Sequence[str]) -> str:
    return "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in names)
