"""Sends each step's metrics to the trackers and the Prometheus endpoint set in `monitor`.

A failure in any of them is a warning, and never stops the run.
"""

import json
import logging
import math
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue

from burnish.config.keys import flatten
from burnish.config.load import config_tree
from burnish.config.schema import Config
from burnish.errors import first_line
from burnish.plugins.extras import import_extra
from burnish.redaction import redact
from burnish.telemetry.loggers import LOGGERS, RunInfo
from burnish.types import Metrics

log = logging.getLogger(__name__)

Sink = Callable[[Metrics], None]
_CLOSE_TIMEOUT_SECONDS = 60
_run_id_lock = threading.Lock()


@contextmanager
def monitoring(config: Config) -> Iterator[list[Sink]]:
    """Start the configured trackers, and yield a function for each that takes a step's metrics."""
    monitor, folder = config.monitor, Path(config.run.dir or "").expanduser().absolute()
    project, run = redact(monitor.project), redact(monitor.name or folder.name)
    for name in monitor.loggers:
        if not find_spec(name):
            import_extra(name, name, "`monitor.loggers`")

    def run_info() -> RunInfo:
        logs, settings = folder / "logs", flatten(config_tree(config))
        return RunInfo(project, run, _load_or_create_run_id(logs), logs, settings)

    with ExitStack() as stack:
        loggers = (_BackgroundLogger(name, run_info) for name in dict.fromkeys(monitor.loggers))
        sinks: list[Sink] = [stack.enter_context(closing(logger)).report for logger in loggers]
        if monitor.port:
            from burnish.telemetry.prometheus import serve_metrics

            sinks.append(stack.enter_context(serve_metrics(config, run)))
        yield sinks


class _BackgroundLogger:
    """Runs one tracker on its own thread, so that a slow service does not delay training."""

    def __init__(self, name: str, run_info: Callable[[], RunInfo]) -> None:
        self._name, self._run_info = name, run_info
        self._queue = SimpleQueue[Metrics | None]()
        self._thread = threading.Thread(target=self._run, name=f"burnish-{name}", daemon=True)
        self._thread.start()

    def report(self, metrics: Metrics) -> None:
        if self._thread.is_alive():
            self._queue.put(
                {k: x for k, x in metrics.items() if x is not None and math.isfinite(x)}
            )

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            log.warning(
                "Timed out sending the last metrics to %s. They are in metrics.jsonl.", self._name
            )

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                write, warned = None, False
                while (metrics := self._queue.get()) is not None:
                    # Open it lazily: the run owns its folder only by its first report.
                    write = write or stack.enter_context(LOGGERS[self._name](self._run_info()))
                    try:
                        write(int(metrics.pop("step")), metrics)
                    except Exception as error:
                        if not warned:
                            log.warning(
                                "%s failed to log a step: %s", self._name, first_line(error)
                            )
                        warned = True
        except (Exception, SystemExit) as error:
            log.warning("Training continues without %s: %s", self._name, first_line(error))


def _load_or_create_run_id(logs: Path) -> str:
    """Return the id that lets a resumed run continue the same run in a tracker."""
    file = logs / "monitor.json"
    with _run_id_lock:
        if not file.exists():
            logs.mkdir(exist_ok=True)
            file.write_text(json.dumps({"format": 1, "id": secrets.token_hex(8)}), encoding="utf-8")
    return bytes.fromhex(json.loads(file.read_bytes())["id"]).hex()
