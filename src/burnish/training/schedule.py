"""A learning-rate schedule of the user's own: a function of the step, or a PyTorch scheduler.

All of its rates are computed before the first step, so it has no state to save.
"""

from collections.abc import Iterator
from typing import Any

from burnish.config.schema import TrainConfig
from burnish.errors import UserError
from burnish.plugins.calling import to_finite_float
from burnish.plugins.finding import PassedObjects
from burnish.plugins.hook import Hook


def load_schedule(config: TrainConfig, given: PassedObjects) -> Hook | None:
    """Find the user's schedule. Returns None if `train.schedule` is a built-in one."""
    if not config.has_custom_schedule:
        return None
    arguments = ("step", "steps", "optimizer")
    return Hook("train.schedule", config.schedule, config.schedule_options, given, arguments)


def compute_lr_factors(schedule: Hook, config: TrainConfig) -> list[float]:
    """Return the learning rate of each step, from step 1, as a multiple of `train.lr`."""
    steps = range(1, config.steps + 1)
    if "optimizer" in schedule.signature.names:
        results = _run_scheduler(schedule, config)
    else:
        results = (schedule.call(step=step, steps=config.steps) for step in steps)
    factors = []
    for step, result in zip(steps, results, strict=False):
        if (factor := to_finite_float(result)) is None or factor < 0:
            raise UserError(
                f"{schedule.where} gave {result!r} for step {step}. It should give a number of at "
                "least 0, by which `train.lr` is multiplied."
            )
        factors.append(factor)
    return factors


def _run_scheduler(schedule: Hook, config: TrainConfig) -> Iterator[Any]:
    """Run a PyTorch scheduler on a dummy optimizer, and yield each rate divided by `train.lr`."""
    import torch

    peak = config.lr or 1.0
    optimizer = torch.optim.SGD([torch.zeros(1)], peak)
    (group,) = optimizer.param_groups
    offered = {"optimizer": optimizer, "steps": config.steps}
    scheduler = schedule.call(**{k: v for k, v in offered.items() if k in schedule.signature.names})
    if not isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        raise UserError(f"{schedule.where} takes `optimizer`, so it should return an LRScheduler.")
    while not group["momentum"]:
        yield group["lr"] / peak
        optimizer.step()
        try:
            scheduler.step()
        except Exception as error:
            raise schedule.failure(error) from error
    raise UserError(
        f"{schedule.where} also changes the momentum, but a schedule can set only the learning "
        "rate. Give it cycle_momentum=False."
    )
