"""The way in for both the command and Python. Quick checks come before torch is imported."""

from pathlib import Path

from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.launch.inputs import load_inputs
from burnish.loops import loop
from burnish.loops.job import Drive
from burnish.plugins.finding import Given, forgetting_imports
from burnish.telemetry.console import logging_to, plain_console
from burnish.telemetry.monitor import monitoring
from burnish.telemetry.progress import Progress


def start(config: Config, given: Given, drive: Drive = loop.run) -> Path:
    """Train or resume, and return the run folder."""
    if config.model.name is None:
        raise UserError(
            "There is no model. Give one, as in model=HuggingFaceTB/SmolLM2-135M-Instruct, or "
            "try `burnish train quickstart`."
        )
    console = plain_console(stderr=True)
    with logging_to(console), forgetting_imports():
        inputs = load_inputs(config, given)
        config = with_steps(config, sum(map(len, inputs.tasks.train)))

        if config.has_workers:
            from burnish.launch.spread import run_spread as run
        else:
            from burnish.launch.local import run_locally as run

        with monitoring(config) as sinks:
            return run(config, inputs, Progress(console, config.train, sinks), drive)


def with_steps(config: Config, tasks: int) -> Config:
    """A pass counts only its full steps."""
    if not (passes := config.train.passes):
        return config
    steps = max(1, int(passes * max(1, tasks // config.rollout.prompts_per_step) + 1e-9))
    train = config.train.model_copy(update={"steps": steps, "passes": None})
    return config.model_copy(update={"train": train})
