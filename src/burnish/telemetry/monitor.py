"""Sends each step's metrics to TensorBoard, W&B, MLflow and Prometheus, as `monitor` configures.

A failure in any of them is a warning, and never stops the run.
"""

import json
import logging
import math
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from burnish.config.keys import flatten
from burnish.config.load import config_tree
from burnish.config.schema import Config
from burnish.errors import first_line, import_extra
from burnish.redaction import redact
from burnish.types import Metrics

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_SECONDS = 60
_run_id_lock = threading.Lock()

Sink = Callable[[Metrics], None]
_LogStep = Callable[[int, Metrics], None]


class _RunInfo(NamedTuple):
    """What an experiment tracker, such as W&B, needs to know about the run."""

    project: str
    name: str
    id: str
    """The run's id in the tracker. It stays the same when the run is resumed."""
    folder: Path
    settings: Mapping[str, Any]
    """The config by dotted key, with secrets removed."""
    finished: threading.Event
    """An event that is set when training has ended without an error or a signal."""


@contextmanager
def monitoring(config: Config) -> Iterator[list[Sink]]:
    """Start the configured trackers, and yield a function for each that takes a step's metrics."""
    monitor, folder = config.monitor, config.run.path
    project, run = redact(monitor.project), redact(monitor.name or folder.name)
    for name in monitor.loggers:
        if not find_spec(name):  # The import itself is slow, so it is left to the thread.
            import_extra(name, name, "`monitor.loggers`")
    finished = threading.Event()

    def run_info() -> _RunInfo:
        logs, settings = folder / "logs", flatten(config_tree(config))
        return _RunInfo(project, run, _load_or_create_run_id(logs), logs, settings, finished)

    with ExitStack() as stack:
        names = dict.fromkeys(monitor.loggers)
        sinks = [stack.enter_context(_logging_in_background(name, run_info)) for name in names]
        if monitor.port:
            sinks.append(stack.enter_context(_serve_metrics(config, run)))
        yield sinks
        finished.set()


@contextmanager
def _logging_in_background(name: str, run_info: Callable[[], _RunInfo]) -> Iterator[Sink]:
    """Run one tracker on its own thread, so that a slow service does not delay training."""
    queue = SimpleQueue[Metrics | None]()

    def report(metrics: Metrics) -> None:
        if thread.is_alive():
            queue.put({key: value for key, value in metrics.items() if math.isfinite(value)})

    arguments = (name, run_info, iter(queue.get, None))
    thread = threading.Thread(target=_log_all, args=arguments, name=f"burnish-{name}", daemon=True)
    thread.start()
    try:
        yield report
    finally:
        queue.put(None)
        thread.join(_CLOSE_TIMEOUT_SECONDS)
        if thread.is_alive():
            log.warning("Timed out sending the last metrics to %s. See metrics.jsonl.", name)


def _log_all(name: str, run_info: Callable[[], _RunInfo], steps: Iterator[Metrics]) -> None:
    try:
        with ExitStack() as stack:
            log_step, warned = None, False
            for metrics in steps:
                # Open the tracker at the first report. Before that, the folder may not be locked.
                log_step = log_step or stack.enter_context(LOGGERS[name](run_info()))
                try:
                    log_step(int(metrics.pop("step")), metrics)
                except Exception as error:
                    if not warned:
                        log.warning("%s failed to log a step: %s", name, first_line(error))
                    warned = True
    except (Exception, SystemExit) as error:
        log.warning("Training continues without %s: %s", name, first_line(error))


@contextmanager
def _open_tensorboard(info: _RunInfo) -> Iterator[_LogStep]:
    """Write TensorBoard event files in the run's log folder."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(info.folder / "tensorboard")) as writer:

        def log_step(step: int, metrics: Metrics) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log_step


@contextmanager
def _open_wandb(info: _RunInfo) -> Iterator[_LogStep]:
    """Log to Weights & Biases, continuing the same W&B run after a resume."""
    import wandb

    # W&B would upload the console output, the command line (as metadata), the main script and the
    # URL of the git remote. Any of them may hold a secret.
    private = wandb.Settings(console="off", x_disable_meta=True, save_code=False, git_remote="")
    with wandb.init(
        project=info.project,
        name=info.name,
        id=info.id,
        resume="allow",
        reinit="create_new",
        dir=info.folder,
        config=dict(info.settings),
        settings=private,
    ) as run:
        # W&B's own step counter cannot decrease, but a resumed run repeats steps.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})
        run.finish(exit_code=0 if info.finished.is_set() else 1)


@contextmanager
def _open_mlflow(info: _RunInfo) -> Iterator[_LogStep]:
    """Log to MLflow, continuing the same MLflow run after a resume."""
    from mlflow import MlflowClient, is_tracking_uri_set
    from mlflow.entities import Metric, Param

    # MLflow's own default is this database too, unless it finds an old ./mlruns folder, which it
    # then chooses and refuses to use.
    local = f"sqlite:///{Path('mlflow.db').absolute()}"
    client = MlflowClient(None if is_tracking_uri_set() else local)
    known = client.get_experiment_by_name(info.project)
    experiment = known.experiment_id if known else client.create_experiment(info.project)
    earlier = client.search_runs([experiment], f"tags.burnish = '{info.id}'")
    tags = {"burnish": info.id}
    run = earlier[0] if earlier else client.create_run(experiment, None, tags, info.name)
    run_id, status = run.info.run_id, "FAILED"
    if not earlier:  # MLflow does not allow parameters to change.
        params = [Param(key, str(value)[:500]) for key, value in info.settings.items()]
        client.log_batch(run_id, params=params)
    client.update_run(run_id, "RUNNING")

    def log_step(step: int, metrics: Metrics) -> None:
        now = int(1000 * time.time())
        named = {re.sub(r"[^\w /-]", "_", name): value for name, value in metrics.items()}
        client.log_batch(run_id, [Metric(name, x, now, step) for name, x in named.items()])

    try:
        yield log_step
        status = "FINISHED" if info.finished.is_set() else "FAILED"
    finally:
        client.set_terminated(run_id, status)


LOGGERS = {"tensorboard": _open_tensorboard, "wandb": _open_wandb, "mlflow": _open_mlflow}


class _Gauges(Collector):
    """A run's latest metrics as Prometheus gauges. A scrape never sees half of a step."""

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
            families.setdefault(metric_name, family).add_metric([self._run, *parts[2:]], value)
        return iter(families.values())


@contextmanager
def _serve_metrics(config: Config, run: str) -> Iterator[Sink]:
    """Serve Prometheus metrics on `monitor.port`, and yield the function that updates them."""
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


def _load_or_create_run_id(logs: Path) -> str:
    """Return the id that lets a resumed run continue the same run in a tracker."""
    file = logs / "monitor.json"
    with _run_id_lock:
        if not file.exists():
            logs.mkdir(exist_ok=True)
            file.write_text(json.dumps({"format": 1, "id": secrets.token_hex(8)}), encoding="utf-8")
    return bytes.fromhex(json.loads(file.read_bytes())["id"]).hex()
