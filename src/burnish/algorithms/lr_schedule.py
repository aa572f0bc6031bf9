"""The learning rate schedule. It depends only on the step, so it has no state to checkpoint."""

import math

from burnish.config.schema import TrainConfig


def learning_rate(config: TrainConfig, step: int) -> float:
    """Return the learning rate for all the updates of `step`, which counts from 1.

    The last warmup step and the first decay step both use the peak rate. The decay would reach its
    floor one step after the last, so no step is wasted on a rate of 0. With `warmup_from_zero`, the
    warmup starts at 0, and only the first decay step uses the peak rate.
    """
    if step <= config.warmup_steps:
        return config.lr * (step - 1 if config.warmup_from_zero else step) / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    progress = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    decay = 1 - progress if config.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * decay)
