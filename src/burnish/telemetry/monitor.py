"""Handing each step's metrics to whatever `monitor` names. None of those can stop a run."""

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
from burnish.telemetry.loggers import LOGGERS, Labels
from burnish.types import Metrics

log = logging.getLogger(__name__)

Sink = Callable[[Metrics], None]
_CLOSING_SECONDS = 60
_making_identity = threading.Lock()


@contextmanager
def monitoring(config: Config) -> Iterator[list[Sink]]:
    monitor, folder = config.monitor, Path(config.run.dir or "").expanduser().absolute()
    project, run = redact(monitor.project), redact(monitor.name or folder.name)
    for name in monitor.loggers:
        if not find_spec(name):
            import_extra(name, name, "`monitor.loggers`")

    def labels() -> Labels:
        logs, settings = folder / "logs", flatten(config_tree(config))
        return Labels(project, run, _identity(logs), logs, settings)

    with ExitStack() as stack:
        loggers = (_Logger(name, labels) for name in dict.fromkeys(monitor.loggers))
        sinks: list[Sink] = [stack.enter_context(closing(logger)).report for logger in loggers]
        if monitor.port:
            from burnish.telemetry.prometheus import serving

            sinks.append(stack.enter_context(serving(config, run)))
        yield sinks


class _Logger:
    """It has a thread of its own, so that a slow service delays nothing."""

    def __init__(self, name: str, labels: Callable[[], Labels]) -> None:
        self._name, self._labels = name, labels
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
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            log.warning("%s has not taken all the metrics. They are in metrics.jsonl.", self._name)

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                write, warned = None, False
                while (metrics := self._queue.get()) is not None:
                    # Only now: by its first report, the run owns its folder.
                    write = write or stack.enter_context(LOGGERS[self._name](self._labels()))
                    try:
                        write(int(metrics.pop("step")), metrics)
                    except Exception as error:
                        if not warned:
                            log.warning("%s missed a step: %s", self._name, first_line(error))
                        warned = True
        except (Exception, SystemExit) as error:
            log.warning("Training goes on without %s: %s", self._name, first_line(error))


def _identity(logs: Path) -> str:
    file = logs / "monitor.json"
    with _making_identity:
        if not file.exists():
            logs.mkdir(exist_ok=True)
            file.write_text(json.dumps({"format": 1, "id": secrets.token_hex(8)}), encoding="utf-8")
    return bytes.fromhex(json.loads(file.read_bytes())["id"]).hex()
