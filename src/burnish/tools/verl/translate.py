"""Translates a verl command line to a Burnish config, including its devices and parallelism."""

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
_KEEP_ALL_CHECKPOINTS = 1_000_000
"""The default for `train.keep_last`, because verl deletes no checkpoints unless it is asked to."""


def translate(arguments: Iterable[str]) -> Config:
    """Build the config that trains as verl would with these Hydra arguments.

    Raises `UserError` for an option that is unknown, or that Burnish cannot reproduce.
    """
    options = VerlOptions(arguments)
    settings = {
        "model": learning.translate_model(options),
        "data": learning.translate_data(options),
        "reward": learning.translate_reward(options),
        "algorithm": learning.translate_algorithm(options),
        "critic": learning.translate_critic(options),
        "rollout": learning.translate_rollout(options),
        "eval": learning.translate_evaluation(options),
        "train": learning.translate_train(options),
        **placing.translate_placement(options),
        **_translate_trainer(options),
    }
    if options.not_needed:
        log.info(
            "Not needed, since they only tune verl's internals: %s.", ", ".join(options.not_needed)
        )
    try:
        config = load_config(None, settings)
    except UserError as error:
        raise UserError(
            f"The translated config is invalid. docs/migrating.md maps its keys to verl's. {error}"
        ) from None
    differences.check_differences(options, config)
    return config


def _translate_trainer(options: VerlOptions) -> Settings:
    """Translate the run folder, seed, loggers, and the checkpoint and evaluation intervals."""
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
    requested = options["trainer.logger"]
    requested = requested if isinstance(requested, list) else [requested]
    if unsupported := [name for name in requested if name not in (*_LOGGERS, "console", "file")]:
        log.warning("Burnish cannot log to %s.", ", ".join(map(str, unsupported)))
    loggers = [name for name in requested if name in _LOGGERS]
    names = {"project": options["trainer.project_name"], "name": options["trainer.experiment_name"]}
    return {
        "run": {"dir": folder, "seed": options["data.seed"] or 0},
        "monitor": {"loggers": loggers, **names} if loggers else {},
        "train.save_every": max(0, options["trainer.save_freq"]),
        "train.eval_every": max(0, options["trainer.test_freq"]),
        "train.keep_last": options.count("trainer.max_actor_ckpt_to_keep", _KEEP_ALL_CHECKPOINTS),
    }
