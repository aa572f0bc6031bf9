"""A whole command line of verl's, as a config."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from burnish.config.load import Settings, load_config
from burnish.config.monitor import MonitorConfig
from burnish.config.schema import Config
from burnish.errors import UserError
from burnish.tools.verl import differences, learning, placing
from burnish.tools.verl.options import VerlOptions

log = logging.getLogger(__name__)

_LOGGERS = get_args(get_args(MonitorConfig.model_fields["loggers"].annotation)[0])
_ALL = 1_000_000
"""Checkpoints. verl deletes none unless it is asked to."""


def translate(arguments: Iterable[str]) -> Config:
    options = VerlOptions(arguments)
    settings = {
        "model": learning.model(options),
        "data": learning.data(options),
        "reward": learning.reward(options),
        "algorithm": learning.algorithm(options),
        "critic": learning.critic(options),
        "rollout": learning.rollout(options),
        "eval": learning.evaluation(options),
        "train": learning.train(options),
        **placing.placement(options),
        **_keeping(options),
    }
    if options.not_needed:
        log.info(
            "Not needed, since they only tune verl's internals: %s.", ", ".join(options.not_needed)
        )
    try:
        config = load_config(None, settings)
    except UserError as error:
        raise UserError(f"In Burnish's terms, which docs/migrating.md maps: {error}") from None
    differences.check(options, config)
    return config


def _keeping(options: VerlOptions) -> Settings:
    folder = options["trainer.default_local_dir"]
    resumes = options.choice("trainer.resume_mode", {"auto": True, "disable": False})
    if not resumes and any(Path(folder).expanduser().glob("checkpoints/step-*")):
        raise UserError(
            f"trainer.resume_mode=disable would overwrite the run in {folder}. Move that away, or "
            "set another `trainer.default_local_dir`."
        )
    if any(Path(folder).expanduser().glob("global_step_*")):
        raise UserError(
            f"{folder} holds verl's own checkpoints, which cannot be resumed here. Merge one into "
            "a Hugging Face folder to start from, and set another `trainer.default_local_dir`."
        )
    asked = options["trainer.logger"]
    asked = asked if isinstance(asked, list) else [asked]
    if others := [name for name in asked if name not in (*_LOGGERS, "console", "file")]:
        log.warning("Burnish cannot log to %s.", ", ".join(map(str, others)))
    loggers = [name for name in asked if name in _LOGGERS]
    names = {"project": options["trainer.project_name"], "name": options["trainer.experiment_name"]}
    return {
        "run": {"dir": folder, "seed": options["data.seed"] or 0},
        "monitor": {"loggers": loggers, **names} if loggers else {},
        "train.save_every": max(0, options["trainer.save_freq"]),
        "train.eval_every": max(0, options["trainer.test_freq"]),
        "train.keep_last": options.count("trainer.max_actor_ckpt_to_keep", _ALL),
    }
