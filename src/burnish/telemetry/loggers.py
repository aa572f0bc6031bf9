"""Experiment trackers: TensorBoard, W&B and MLflow.

Each is a context manager that yields a function to log one step's metrics.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from burnish.types import Metrics

LogStep = Callable[[int, Metrics], None]


class RunInfo(NamedTuple):
    """What a tracker needs to know about the run."""

    project: str
    name: str
    id: str
    """Stays the same when the run is resumed."""
    folder: Path
    settings: Mapping[str, Any]
    """The config by dotted key, with secrets removed."""


@contextmanager
def tensorboard(info: RunInfo) -> Iterator[LogStep]:
    """Write TensorBoard event files in the run's log folder."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(info.folder / "tensorboard")) as writer:

        def log(step: int, metrics: Metrics) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log


@contextmanager
def wandb(info: RunInfo) -> Iterator[LogStep]:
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


@contextmanager
def mlflow(info: RunInfo) -> Iterator[LogStep]:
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

    def log(step: int, metrics: Metrics) -> None:
        now = int(1000 * time.time())
        named = {re.sub(r"[^\w /-]", "_", name): value for name, value in metrics.items()}
        client.log_batch(run_id, [Metric(name, x, now, step) for name, x in named.items()])

    try:
        yield log
        status = "FINISHED"
    finally:
        client.set_terminated(run_id, status)


LOGGERS: dict[str, Callable[[RunInfo], AbstractContextManager[LogStep]]] = {
    "tensorboard": tensorboard,
    "wandb": wandb,
    "mlflow": mlflow,
}
