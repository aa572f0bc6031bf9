"""`burnish report --watch`: serves the report on localhost, and updates it as the runs train.

The server has two routes, the page and its data, and reads no path from a request. Both lie under a
random prefix, because other users of the machine can reach its loopback.
"""

import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from burnish.config.load import RUN_FILE
from burnish.errors import BurnishError, first_line
from burnish.runs.formats import METRICS, digest_json
from burnish.runs.status import read_status
from burnish.tools.loopback import HOST, listen_on_loopback
from burnish.tools.report.data import find_runs, read_report
from burnish.tools.report.page import encode_report, render_page

_SLOW_IMPORTS = ("pyarrow.dataset", "scipy.stats")
"""Slow imports that the run summaries need, which are loaded before the server starts.

Importing them during a request would delay the response, and the page then polls less often.
"""
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def watch_runs(runs: Sequence[Path], steps: Collection[int], port: int) -> Iterator[str]:
    """Wait for the runs, yield the page's URL, and serve it until Ctrl-C. Port 0 is any port."""
    with listen_on_loopback(port) as listener, suppress(KeyboardInterrupt):
        for run_file in (run.expanduser() / RUN_FILE for run in runs):
            if not run_file.is_file():
                yield f"There is no run at {run_file.parent} yet. Waiting for it to load its model."
            while not run_file.is_file():
                time.sleep(0.2)
        folders, prefix = find_runs(runs, steps), f"/{secrets.token_hex(16)}/"
        for name in _SLOW_IMPORTS:
            import_module(name)
        app = _make_app(folders, steps, prefix)
        config = uvicorn.Config(
            app, ws="none", lifespan="off", proxy_headers=False, log_level="error"
        )
        yield f"The report is at http://{HOST}:{listener.getsockname()[1]}{prefix} until Ctrl-C."
        uvicorn.Server(config).run([listener])


def _make_app(folders: Sequence[Path], steps: Collection[int], prefix: str) -> Starlette:
    @lru_cache(maxsize=1)
    def read_json(version: str) -> str:
        """Return the report's JSON. `version` is the cache key, so open pages share one read."""
        return encode_report(read_report(folders, steps))

    def get_page(request: Request) -> Response:
        return HTMLResponse(render_page(None), headers=_HEADERS)

    def get_data(request: Request) -> Response:
        version = f'"{digest_json(list(map(_read_version, folders)))}"'
        headers = _HEADERS | {"ETag": version}
        if request.headers.get("If-None-Match") == version:
            return Response(status_code=304, headers=headers)
        try:
            return Response(read_json(version), media_type="application/json", headers=headers)
        except (BurnishError, OSError) as error:
            return PlainTextResponse(first_line(error), 503, _HEADERS)

    # Check the Host header to stop DNS rebinding, in which a website points its name at 127.0.0.1.
    hosts = Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    routes = [Route(prefix, get_page), Route(f"{prefix}data.json", get_data)]
    return Starlette(routes=routes, middleware=[hosts])


def _read_version(run: Path) -> list[str]:
    """Return a run's status and file stats, which change whenever the run has new data.

    The rollout tables need no check, because a step writes its metrics after its tables.
    """
    version = [read_status(run).model_dump_json()]
    for name in (RUN_FILE, METRICS):
        with suppress(OSError):
            stat = (run / name).stat()
            version.append(f"{stat.st_mtime_ns} {stat.st_size}")
    return version
