"""The learning rate, as a function of the step alone: there is no state to restore."""

import math

from burnish.config.schema import TrainConfig


def learning_rate(config: TrainConfig, step: int) -> float:
    """The rate of all the updates of `step`, counted from 1.

    The warm-up's last step has the peak rate, and so has the decay's first. The decay would
    reach its floor one step after the last, so no step is wasted on a rate of 0. With
    `warmup_from_zero`, the warm-up starts at 0, and only the decay's first step has the peak rate.
    """
    if step <= config.warmup_steps:
        return config.lr * (step - 1 if config.warmup_from_zero else step) / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    gone = (step - 1 - config.warmup_steps) / (config.steps - config.warmup_steps)
    left = 1 - gone if config.schedule == "linear" else (1 + math.cos(math.pi * gone)) / 2
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * left)
