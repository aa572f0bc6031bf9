"""TensorBoard, W&B and MLflow. Each is a context that gives a function to log one step with."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from burnish.types import Metrics

Log = Callable[[int, Metrics], None]


class Labels(NamedTuple):
    project: str
    name: str
    identity: str
    """The same each time that the run is resumed."""
    folder: Path
    settings: Mapping[str, Any]
    """By dotted key, with no secret in them."""


@contextmanager
def tensorboard(labels: Labels) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(labels.folder / "tensorboard")) as writer:

        def log(step: int, metrics: Metrics) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield log


@contextmanager
def wandb(labels: Labels) -> Iterator[Log]:
    import wandb

    # W&B would upload the console output, the command line (as metadata), the main script and the
    # URL of the git remote. Any of them may hold a secret.
    private = wandb.Settings(console="off", x_disable_meta=True, save_code=False, git_remote="")
    with wandb.init(
        project=labels.project,
        name=labels.name,
        id=labels.identity,
        resume="allow",
        reinit="create_new",
        dir=labels.folder,
        config=dict(labels.settings),
        settings=private,
    ) as run:
        # Its own counter cannot go back, and a resumed run does steps again.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})


@contextmanager
def mlflow(labels: Labels) -> Iterator[Log]:
    from mlflow import MlflowClient, is_tracking_uri_set
    from mlflow.entities import Metric, Param

    # MLflow's own default is this database too, unless it finds an old ./mlruns folder, which it
    # then chooses and refuses to use.
    local = f"sqlite:///{Path('mlflow.db').absolute()}"
    client = MlflowClient(None if is_tracking_uri_set() else local)
    known = client.get_experiment_by_name(labels.project)
    experiment = known.experiment_id if known else client.create_experiment(labels.project)
    earlier = client.search_runs([experiment], f"tags.burnish = '{labels.identity}'")
    tags = {"burnish": labels.identity}
    run = earlier[0] if earlier else client.create_run(experiment, None, tags, labels.name)
    number, status = run.info.run_id, "FAILED"
    if not earlier:  # parameters cannot be changed
        params = [Param(key, str(value)[:500]) for key, value in labels.settings.items()]
        client.log_batch(number, params=params)
    client.update_run(number, "RUNNING")

    def log(step: int, metrics: Metrics) -> None:
        now = int(1000 * time.time())
        named = {re.sub(r"[^\w /-]", "_", name): value for name, value in metrics.items()}
        client.log_batch(number, [Metric(name, x, now, step) for name, x in named.items()])

    try:
        yield log
        status = "FINISHED"
    finally:
        client.set_terminated(number, status)


LOGGERS: dict[str, Callable[[Labels], AbstractContextManager[Log]]] = {
    "tensorboard": tensorboard,
    "wandb": wandb,
    "mlflow": mlflow,
}
