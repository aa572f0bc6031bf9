"""The section that sends a run's metrics elsewhere. `metrics.jsonl` always has them all."""

from typing import Annotated, Literal

from pydantic import Field

from burnish.config.fields import Int, Listed, Section, Text


class MonitorConfig(Section):
    loggers: Annotated[tuple[Literal["tensorboard", "wandb", "mlflow"], ...], Listed] = ()
    """Any of `tensorboard`, `wandb` and `mlflow`. Each needs the extra of its name."""
    project: Text = "burnish"
    """The project in W&B, and the experiment in MLflow."""
    name: Text | None = None
    """The run's name there, and its label in Prometheus. When null, that of its folder."""
    port: Annotated[Int, Field(ge=1, le=65535)] | None = None
    """Serve the newest metrics to Prometheus on this port."""
    host: Text = "127.0.0.1"
    """The address that it listens on. It has no authentication."""
