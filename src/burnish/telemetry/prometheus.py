"""Serves a run's latest metrics as Prometheus gauges."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from burnish.config.schema import Config
from burnish.types import Metrics

log = logging.getLogger(__name__)


class _Gauges(Collector):
    def __init__(self, run: str, fixed: Metrics) -> None:
        self._run, self._latest = run, fixed
        self.report({})

    def report(self, metrics: Metrics) -> None:
        """Update the gauges. A metric that this step lacks keeps its last value."""
        self._latest = {**self._latest, **metrics, "progress_timestamp_seconds": time.time()}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        families: dict[str, GaugeMetricFamily] = {}
        for name, value in self._latest.items():
            # A name's third part may be arbitrary text from the user, so it becomes a label.
            parts = name.split("/", 2)
            metric_name = re.sub(r"\W", "_", "_".join(["burnish", *parts[:2]]))
            labels = ["run", "name"][: 1 + len(parts[2:])]
            family = GaugeMetricFamily(metric_name, "/".join(parts[:2]), labels=labels)
            number = float("nan") if value is None else value
            families.setdefault(metric_name, family).add_metric([self._run, *parts[2:]], number)
        return iter(families.values())


@contextmanager
def serve_metrics(config: Config, run: str) -> Iterator[Callable[[Metrics], None]]:
    """Serve on `monitor.port`, and yield the function that takes each step's metrics."""
    monitor, rollout = config.monitor, config.rollout
    responses = rollout.prompts_per_step * rollout.samples_per_prompt
    gauges = _Gauges(run, {"steps": config.train.steps, "responses_per_step": responses})
    registry = CollectorRegistry()
    registry.register(gauges)
    assert monitor.port
    try:
        server, _ = start_http_server(monitor.port, monitor.host, registry)
    except (OSError, UnicodeError) as error:
        log.warning("No metrics are served at %s:%d: %s.", monitor.host, monitor.port, error)
        server = None
    try:
        yield gauges.report
    finally:
        if server:
            server.shutdown()
            server.server_close()
