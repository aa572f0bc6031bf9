"""The `monitor` section of the config."""

from typing import Annotated, Literal

from pydantic import Field

from burnish.config.fields import Int, OneOrMany, Section, Text


class MonitorConfig(Section):
    """Where metrics are sent, in addition to `metrics.jsonl`, which always has all of them."""

    loggers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], OneOrMany] = ()
    """The experiment trackers to log to: any of `tensorboard`, `wandb` and `mlflow`. Each needs the
    pip extra of the same name."""
    project: Text = "burnish"
    """The W&B project, and the MLflow experiment."""
    name: Text | None = None
    """The run's name in the trackers, and its label in Prometheus. When null, the name of the run
    folder."""
    port: Annotated[Int, Field(ge=1, le=65535)] | None = None
    """Serve the latest metrics to Prometheus on this port."""
    host: Text = "127.0.0.1"
    """The address that the Prometheus endpoint listens on. It has no authentication."""
