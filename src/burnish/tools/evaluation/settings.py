"""Builds the configs of `burnish eval`, `generate` and `serve` from a source and overrides."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.config.keys import flatten, keys_under
from burnish.config.load import (
    SOURCE_KEYS,
    Settings,
    complete,
    env_or_agent_name,
    load_settings,
    validate,
)
from burnish.config.rules import is_under
from burnish.config.schema import Config, ModelConfig
from burnish.config.variables import restores_secrets
from burnish.errors import UserError
from burnish.runs.formats import CHECKPOINTS, list_by_step
from burnish.runs.identity import read_config
from burnish.tools.export import find_saved_template
from burnish.tools.saved_models import find_run

log = logging.getLogger(__name__)

_EVAL_KEYS = (
    "model data reward grading env agent eval run.seed run.device rollout.max_new_tokens "
    "rollout.stop rollout.top_p rollout.top_k rollout.cache_tokens"
)
_EXCLUDED_KEYS = "model.lora model.quantize data.max_tokens data.shuffle"
_KEYS_WITH_EVAL_VERSION = ("rollout.temperature", "rollout.samples_per_prompt")
_GENERATE_KEYS = (
    "model data reward grading env run.seed run.device rollout.samples_per_prompt rollout.stop "
    "rollout.max_new_tokens rollout.temperature rollout.top_p rollout.top_k rollout.cache_tokens"
)
_SERVE_KEYS = (
    "model data.system_prompt data.template_kwargs run.device rollout.max_new_tokens rollout.stop "
    "rollout.temperature rollout.top_p rollout.top_k rollout.cache_tokens"
)
_SERVE_MAX_NEW_TOKENS = 4096
"""The default token limit of a served reply, for a model that does not come from a run."""


def load_eval_config(source: str | None, overrides: Mapping[str, Any]) -> Config:
    """Load the config for an evaluation, keeping only the keys that affect it.

    If `source` is a run or a checkpoint, it is the model to evaluate, and the run's settings apply.
    A `data=FILE` override means that the whole file is evaluated.
    """
    given = _read_overrides(overrides)
    _check_overrides(given)
    source, given = _separate_model(source, given)
    inherited = _load_base_settings(source)
    # New `data.train` is evaluated whole. The run's own URL, given again only to supply its
    # secret, is not new data.
    only_train = "data.train" in given and "data.val" not in given
    if only_train and not restores_secrets(inherited.get("data.train"), given["data.train"]):
        given["data.val"] = given.pop("data.train")
    if "reward" in given:
        given = _sources_without_rewards(inherited) | given
    if "data.val" in given and ("reward" in given or isinstance(inherited.get("data.train"), str)):
        given["data.train"] = None  # The training sources' tasks and rewards are not needed.
    settings = load_settings(source, given)
    if not settings.get("reward", True) and not env_or_agent_name(settings):
        if not settings.get("data.val"):
            remedy = "Add data=FILE reward=NAME."
            raise UserError(f"{source} has no reward and no evaluation tasks. {remedy}")
        del settings["reward"]
    config = complete({key: x for key, x in settings.items() if _applies_to_eval(key)}, source)
    # For an environment or an agent, `complete` defaults `data.train` to `builtin:seeds`. Undo it.
    if settings.get("data.val") and not settings.get("data.train"):
        config = config.model_copy(update={"data": config.data.model_copy(update={"train": None})})
    if config.model.name is None:
        raise UserError("There is no model. Give a run's folder, or model=NAME.")
    if not source and find_run(config.model.name):
        log.warning(
            "model= takes only the weights of %s. For its reward, prompts and limits too, give it "
            "as the first argument.",
            config.model.name,
        )
    if not (config.data.train or config.data.val):
        raise UserError("There is no data. Give a file of tasks, as in data=test.jsonl.")
    return config


def load_generate_config(
    source: str | None, overrides: Mapping[str, Any], needs_reward: bool
) -> Config:
    """Load the config for `burnish generate`, whose tasks are those of `data.train`.

    The rewards of `source` apply only with `needs_reward`. A `data=FILE` override means that the
    whole file is used, with no tasks held out.
    """
    given = _read_overrides(overrides)
    for key in given:
        if not _applies_to_generation(key):
            raise UserError(
                f"`{key}` would do nothing in `burnish generate`, which samples as `rollout` says, "
                "on one device."
            )
    source, given = _separate_model(source, given)
    inherited = _load_base_settings(source)
    data = given.get("data.train")
    if data and not restores_secrets(inherited.get("data.train"), data):
        given = {"data.val": None, "data.val_fraction": 0} | given
    if not needs_reward and not any(is_under(key, "reward") for key in given):
        given["reward"] = []
    if "reward" in given:
        given = _sources_without_rewards(inherited) | given
    settings = load_settings(source, given)
    episodes = {key: value for key, value in settings.items() if is_under(key, "agent env")}
    if validate(episodes, whole=False).has_agent:
        raise UserError(
            "`burnish generate` cannot run an agent, whose calls need not form one conversation. "
            "Use `burnish eval --responses FILE`."
        )
    settings = {key: value for key, value in settings.items() if _applies_to_generation(key)}
    # The config's rules refuse one sample per prompt and an empty `reward`, which training cannot
    # use. So those values are set after the rules have been checked.
    last = {"rollout.samples_per_prompt": settings.pop("rollout.samples_per_prompt", 1)}
    if not settings.get("reward", True):
        if needs_reward and not env_or_agent_name(settings):
            raise UserError("--best and --correct need a reward. Add reward=NAME.")
        last["reward"] = settings.pop("reward")
    config = validate(flatten(complete(settings, source).model_dump()) | last, whole=False)
    if config.model.name is None:
        raise UserError("There is no model. Give a run's folder, or model=NAME.")
    if config.rollout.samples_per_prompt > 1 and not config.rollout.temperature:
        raise UserError("Greedy responses are all the same. Add rollout.samples_per_prompt=1.")
    return config


def load_serve_config(source: str, overrides: Mapping[str, Any]) -> Config:
    """Load the config for `burnish serve`. For a run or a checkpoint, the run's settings apply."""
    given = _read_overrides(overrides)
    for key in given:
        if not _applies_to_serving(key) or key == "model.name":
            raise UserError(
                f"`{key}` would do nothing in `burnish serve`, which samples from its first "
                "argument on one device."
            )
    _check_checkpoint_exists(source)
    run = find_run(source)
    settings = load_settings(str(run) if run else None, _model_overrides(source) | given)
    settings.setdefault("rollout.max_new_tokens", _SERVE_MAX_NEW_TOKENS)
    return complete({key: x for key, x in settings.items() if _applies_to_serving(key)}, None)


def _read_overrides(overrides: Mapping[str, Any]) -> Settings:
    """Convert `overrides` to settings with dotted keys.

    A section that is set to null is kept, so that it resets that section of the base config.
    """
    nulls = {key: None for key, x in flatten(overrides).items() if x is None and keys_under(key)}
    return nulls | load_settings(None, overrides)


def configure_baseline(model: ModelConfig, name: str) -> ModelConfig:
    """Return the settings of the baseline model `name`, which `--against` compares with `model`.

    If `name` is the model that `model` was trained from, it is loaded at the run's revision, with
    the chat template and tokenizer of `model`. Any other baseline uses its own chat template and
    tokenizer.
    """
    run, template, tokenizer, revision = find_run(str(model.name)), None, None, None
    base = read_config(run).model if run else model
    if Path(name).expanduser().resolve() == Path(str(base.name)).expanduser().resolve():
        tokenizer, revision = model.tokenizer or base.tokenizer, base.revision if run else None
        template = model.chat_template or (_find_run_template(run) if run else None)
    changes = {"revision": revision, "chat_template": template, "tokenizer": tokenizer}
    return model.model_copy(update={"name": name, **changes})


def check_new_file(flag: str, file: Path, suffix: str) -> None:
    """Refuse the output file of `flag` unless it is new, ends in `suffix` and can be created."""
    if file.exists():
        raise UserError(f"{flag}: {file} already exists. Name a new file.")
    if file.suffix != suffix:
        raise UserError(f"{flag}: the file's name should end in {suffix}, which is its format.")
    if not file.parent.is_dir():
        raise UserError(f"{flag}: there is no folder at {file.parent.absolute()}.")


def _separate_model(source: str | None, given: Settings) -> tuple[str | None, Settings]:
    """Return the config source to load, and the overrides to apply to it.

    If `source` is a run, a checkpoint or a model folder, it becomes the default for `model.name`.
    The config source is then its run's folder, or None if it is not part of a run.
    """
    run = find_run(source) if source else None
    if not run and not (source and Path(source, "config.json").expanduser().is_file()):
        if "model.name" not in given and _load_base_settings(source).get("model.lora.adapter"):
            raise UserError(
                f"{source} has a `model.lora.adapter`, which only training loads. Give a run's "
                "folder, or model=NAME."
            )
        return source, given
    # A run's saved models include its chat template. Another model gets the run's saved copy of
    # the template, because the original file may be gone.
    template = _find_run_template(run) if run and "model.name" in given else None
    return str(run) if run else None, _model_overrides(source, template) | given


def _sources_without_rewards(settings: Settings) -> Settings:
    """Return the lists of data sources in `settings`, with each source's own `reward` cleared."""
    return {
        key: [x | {"reward": None} if isinstance(x, dict) else x for x in listed]
        for key in SOURCE_KEYS
        if isinstance(listed := settings.get(key), list)
    }


def _model_overrides(name: str | None, template: str | None = None) -> Settings:
    """Return overrides that select the model `name`, and clear a run's revision and tokenizer."""
    cleared = dict.fromkeys(("model.revision", "model.tokenizer"))
    return {"model.name": name, "model.chat_template": template, **cleared}


def _find_run_template(run: Path) -> str | None:
    return find_saved_template(read_config(run).model, run)


def _load_base_settings(source: str | None) -> Settings:
    """Load the settings of `source`. If it does not exist, add a hint to the error."""
    try:
        return load_settings(source)
    except UserError as error:
        _check_checkpoint_exists(source or "")
        if "There is no" in str(error):
            hint = "It is not a run folder either. For a model, write model=NAME."
            raise UserError(f"{error} {hint}") from None
        raise


def _check_checkpoint_exists(source: str) -> None:
    """Raise `UserError` if `source` is a missing checkpoint, and list its run's checkpoints."""
    path = Path(source).expanduser()
    if kept := path.parent.name == CHECKPOINTS and not path.is_dir() and list_by_step(path.parent):
        names = ", ".join(checkpoint.name for checkpoint in kept.values())
        raise UserError(f"There is no checkpoint at {source}. That run has {names}.") from None


def _check_overrides(given: Settings) -> None:
    """Refuse overrides that an evaluation would ignore."""
    for key in given:
        if key in _KEYS_WITH_EVAL_VERSION:
            raise UserError(f"`{key}` is for training. Set `{key.replace('rollout', 'eval')}`.")
        if not _applies_to_eval(key):
            raise UserError(
                f"`{key}` would do nothing in an evaluation, which trains nothing, and runs the "
                "built-in sampler on one device."
            )


def _applies_to_eval(key: str) -> bool:
    return is_under(key, _EVAL_KEYS) and not is_under(key, _EXCLUDED_KEYS)


def _applies_to_generation(key: str) -> bool:
    return is_under(key, _GENERATE_KEYS) and not is_under(key, _EXCLUDED_KEYS)


def _applies_to_serving(key: str) -> bool:
    return is_under(key, _SERVE_KEYS) and not is_under(key, _EXCLUDED_KEYS)
