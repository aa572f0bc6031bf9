"""Loading a `Config` from a recipe or YAML file plus overrides, and writing one back as YAML.

`load_config` is the entry point. It merges the layers into flat dotted settings (`load_settings`),
then fills in the defaults and validates the result (`complete`).
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from numbers import Number
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from burnish.config import syntax
from burnish.config.algorithm import OFFLINE, PRESETS, AlgorithmConfig
from burnish.config.env import VERIFIERS_PREFIX
from burnish.config.fork import drop_unused, inherit_settings
from burnish.config.keys import KEYS, flatten, keys_under, nest, takes_mapping, without_keys
from burnish.config.rules import check_config
from burnish.config.schema import Config
from burnish.config.syntax import ConfigBudget, check_limits, format_yaml, parse_yaml, shorten
from burnish.config.variables import expand, require_secrets, with_placeholders
from burnish.errors import UserError, did_you_mean
from burnish.redaction import public_name, redact_settings, remember_secrets

RECIPES = Path(__file__).parents[1] / "recipes"
RUN_FILE, RUN_CONFIG = "run.json", "config.yaml"
SOURCE_KEYS = ("data.train", "data.val")

_REWARD_OPTION = "reward."

_OTHER_FRAMEWORK_KEYS = {
    "lr": "train.lr",
    "learning_rate": "train.lr",
    "max_steps": "train.steps",
    "batch_size": "rollout.prompts_per_step",
    "num_generations": "rollout.samples_per_prompt",
    "n": "rollout.samples_per_prompt",
    "max_tokens": "rollout.max_new_tokens",
    "max_completion_length": "rollout.max_new_tokens",
    "gradient_checkpointing": "train.activation_checkpointing",
    "every": "train.eval_every",
    "output_dir": "run.dir",
    "processing_class": "model.tokenizer",
    "peft_config": "model.lora",
    "use_rslora": "model.lora.rslora",
}
"""Key names from TRL and verl with their Burnish equivalents, for "Did you mean" hints."""

_MODEL_HINT = (
    "Give a Hugging Face model id or a folder. Save a loaded model with `save_pretrained`."
)
_DATA_HINT = "Give a file, URL or dataset id, or in Python a Dataset, DataFrame or list of dicts."
_LOCATION_HINTS = {
    "model.name": "Give a Hugging Face model id or a folder, or a `transformers` or PEFT model.",
    "algorithm.teacher": _MODEL_HINT,
    **dict.fromkeys(SOURCE_KEYS, _DATA_HINT),
}
"""The hint to add to the error when a model or data key gets a value of the wrong type."""
_MAX_MESSAGES_PER_KEY = 3

Settings = dict[str, Any]
"""Config values by dotted key, before validation."""
Overrides = Mapping[str, Any]
"""Config values in nested sections, by dotted key, or both."""


def load_config(source: str | None = None, overrides: Overrides | None = None) -> Config:
    """Load the recipe or file `source`, apply `overrides`, and validate."""
    return complete(load_settings(source, overrides), source)


def load_settings(source: str | None, overrides: Overrides | None = None) -> Settings:
    """Merge the recipe or file `source` with `overrides`, without defaults or validation.

    For a fork, both are laid over the settings of its parent. An override that sets a section to
    null resets that section to its defaults.
    """
    check_limits(overrides or {})
    remember_secrets(overrides)
    settings: Settings = {}
    is_resume = False
    if source:
        try:
            path = _find_config_file(source, Path())
            settings = _read_with_defaults(path, ConfigBudget())
        except OSError as error:
            name = shorten(str(error.filename))
            raise UserError(f"Cannot read the config {name}: {error.strerror}.") from None
        if is_resume := _is_run_config(path):
            settings["run.dir"] = str(path.parent)  # The run may have been moved or copied.
    stored_parent = settings.get("run.fork_from") if is_resume else None
    nulls = (name for name, value in flatten(overrides or {}).items() if value is None)
    reset = {key for name in nulls for key in _resettable_keys(name)}
    given = _overlay(without_keys(settings, reset), overrides or {})
    parent = given.get("run.fork_from")
    if not isinstance(parent, str) or parent in ("", stored_parent):
        return given
    inherited = without_keys(inherit_settings(given, RUN_FILE), reset)
    return drop_unused(_overlay(inherited, given), inherited.keys() - given.keys())


def complete(settings: Settings, source: str | None, needs_secrets: bool = True) -> Config:
    """Fill in the defaults that depend on other settings, and return the validated config.

    A stored config has placeholders in place of its secrets. If `needs_secrets` is true, any
    placeholder that has not been filled in is an error.
    """
    settings = dict(settings)
    needs_no_reward = settings.get("algorithm.name") in (*OFFLINE, "distill")
    if needs_no_reward or env_or_agent_name(settings):
        settings.setdefault("reward", [])
    if str(settings.get("env.name")).startswith(VERIFIERS_PREFIX):
        env = validate({x: settings.get(x) or {} for x in ("env.name", "env.options")}, False).env
        settings |= env.locate_tasks({x: settings[x] for x in SOURCE_KEYS if settings.get(x)})
    if env_or_agent_name(settings):
        settings["data.train"] = settings.get("data.train") or "builtin:seeds"
    settings = _with_reward_options(settings)
    if needs_secrets:
        require_secrets(settings)
    given = validate(settings, whole=False)
    if given.rollout.max_lag and not given.algorithm.bypass_mode:
        settings.setdefault("algorithm.correction", "token")
    if given.has_agent:  # Agents also call the model to plan, retry and summarize.
        settings.setdefault("env.max_turns", 32)
    if given.agent.command:  # Each episode is a process.
        settings.setdefault("env.concurrency", 32)
    if settings.get("run.dir") is None:
        settings["run.dir"] = _default_folder(source, settings)
    config = validate(settings)
    check_limits(config.model_dump())  # Otherwise the run's config.yaml could not be read back.
    return config


def env_or_agent_name(settings: Settings) -> Any:
    """Return the environment or the agent that `settings` name, if any."""
    return settings.get("env.name") or settings.get("agent.name") or settings.get("agent.command")


def parse_overrides(arguments: Iterable[str]) -> Settings:
    """Parse `key=value` command-line arguments into settings.

    If a key accepts a string, its value is kept exactly as typed. Other values are parsed as YAML.
    """
    settings: Settings = {}
    budget = ConfigBudget()
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals:
            raise UserError(
                f"`{shorten(argument)}` is not a setting. Give at most one recipe or file, and "
                "then settings as key=value, such as train.steps=20."
            )
        origin = f"`{name}`"  # Errors leave out the value, which may be a secret.
        if name.startswith(_REWARD_OPTION):
            value = _parse_option_value(text, origin, budget)
        else:
            value = text if _is_literal(name, text) else parse_yaml(text, origin, budget)
        settings = _overlay(settings, {name: expand(value, origin, budget)})
        if value is None and keys_under(name):  # `load_settings` resets this section.
            settings = without_keys(settings, _resettable_keys(name)) | {name: None}
    return settings


def validate(settings: Mapping[str, Any], whole: bool = True) -> Config:
    """Build a `Config` from dotted settings, or raise a `UserError` that names each bad key.

    If `whole` is true, `settings` are a run's complete settings, so they are also checked for keys
    that conflict or have no effect (`check_config`).
    """
    try:
        config = Config.model_validate(nest(settings))
    except ValidationError as error:
        raise UserError(_describe_errors(error, settings)) from None
    if whole:
        check_config(config)
    return config


def config_tree(config: Config) -> dict[str, Any]:
    """Return `config` as plain values to store or show, with placeholders for its secrets."""
    return with_placeholders(unredacted_tree(config))


def stored_config_tree(config: Config) -> dict[str, Any]:
    """Return a config that was read from `run.json` as plain values, with its secrets redacted.

    Unlike `config_tree`, this leaves the config's `${NAME}` placeholders unchanged.
    """
    tree = unredacted_tree(config)
    remember_secrets(tree)
    return redact_settings(tree)


def dump_config(config: Config) -> str:
    """Return `config` as YAML, with placeholders for its secrets."""
    return format_config_tree(config_tree(config))


def format_config_tree(tree: Mapping[str, Any]) -> str:
    """Format a `config_tree` as YAML. PyYAML is slow, so each section's text is cached."""
    return "".join(_format_section(json.dumps({name: value})) for name, value in tree.items())


@lru_cache(maxsize=256)
def _format_section(as_json: str) -> str:
    return format_yaml(json.loads(as_json))


def unredacted_tree(config: Config) -> dict[str, Any]:
    """Return `config` as plain values, secrets included. It must not be stored or shown."""
    tree = config.model_dump(mode="json")
    if len(config.reward) == 1 and config.reward[0].weight == 1 and not config.reward[0].options:
        tree["reward"] = config.reward[0].name
    return tree


def _resettable_keys(section: str) -> set[str]:
    """Return the keys that go back to their defaults when an override sets `section` to null.

    `run.dir` and `run.fork_from` are never reset.
    """
    return set(keys_under(section)) - {"run.dir", "run.fork_from"}


def _is_run_config(path: Path) -> bool:
    return path.name == RUN_CONFIG and path.with_name(RUN_FILE).exists()


def _find_config_file(source: str, base: Path) -> Path:
    """Resolve a recipe name, or a file or run folder relative to `base`, to a YAML file."""
    recipes = {path.stem: path for path in RECIPES.glob("*.yaml")}
    path = base / Path(source).expanduser()
    if source in recipes:
        return recipes[source]
    if path.is_file():
        return path
    if (path / RUN_FILE).exists() and (path / RUN_CONFIG).is_file():
        return path / RUN_CONFIG
    if path.suffix or os.sep in source:
        raise UserError(f"There is no config file at {path.absolute()}.")
    hint = did_you_mean(source, recipes)
    raise UserError(f"There is no recipe or file named `{shorten(source)}`. {hint}")


def _read_with_defaults(path: Path, budget: ConfigBudget, *descendants: Path) -> Settings:
    """Read a file's settings, merged over those of the files and recipes in its `defaults`."""
    if path.resolve() in descendants:
        raise UserError(f"{path} inherits from itself through `defaults`.")
    tree = parse_yaml(budget.read_file(path), str(path), budget)
    if not isinstance(tree, dict | None):
        raise UserError(f"{path} should hold sections such as `model:` and `train:`.")
    tree = expand(tree or {}, str(path), budget, allow_unset=_is_run_config(path))
    remember_secrets(tree)
    parents = tree.pop("defaults", None) or []
    settings: Settings = {}
    for parent in parents if isinstance(parents, list) else [parents]:
        file = _find_config_file(str(parent), path.parent)
        inherited = _read_with_defaults(file, budget, *descendants, path.resolve())
        settings = _overlay(settings, inherited)
    try:
        return _overlay(settings, tree)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _overlay(base: Settings, layer: Overrides) -> Settings:
    """Return `base` with the settings of `layer` applied on top."""
    changes = flatten(layer)
    settings = _without_preset(base, changes.get("algorithm.name") or changes.get("algorithm"))
    # Both keys set the run's length, so either one replaces the other from an earlier layer.
    if "train.steps" in changes:
        settings.pop("train.passes", None)
    elif changes.get("train.passes"):
        settings.pop("train.steps", None)
    # Likewise, an agent is either a function or a program.
    if changes.get("agent.command"):
        settings.pop("agent.name", None)
    elif changes.get("agent") or changes.get("agent.name"):
        settings.pop("agent.command", None)
    for key, value in changes.items():
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        owner, _, entry = key.rpartition(".")
        if section := keys_under(key):
            # `model=X` sets the section's first key. YAML reads an empty section as null.
            if value is not None:
                settings[section[0]] = value
        elif takes_mapping(key) and isinstance(value, Mapping):
            settings[key] = {**(settings.get(key) or {}), **value}
        elif takes_mapping(owner):
            settings = _overlay(settings, {owner: {entry: value}})
        elif key in KEYS or owner == "reward":
            settings[key] = value
        else:
            raise UserError(f"`{shorten(key)}` is not a setting. {_suggest_key(key)}")
    return settings


def _without_preset(settings: Settings, name: Any) -> Settings:
    """Drop the old algorithm's preset values when an override changes the algorithm to `name`.

    A stored or printed config lists every `algorithm` key, and those would override the new preset.
    """
    old = settings.get("algorithm.name")
    if name is None or name == old or not isinstance(old, str) or old not in PRESETS:
        return dict(settings)
    preset = flatten({"algorithm": AlgorithmConfig(name=old).model_dump()})
    # Only a stored or printed config has both of these keys, since no algorithm reads both. In any
    # other config, the user chose the values, so they are kept.
    if not settings.keys() >= {"algorithm.beta", "algorithm.max_rounds"}:
        return dict(settings)
    return {k: v for k, v in settings.items() if k not in preset or preset[k] != v}


def _with_reward_options(settings: Settings) -> Settings:
    """Move each `reward.NAME` setting into the options of the only reward."""
    keys = [key for key in settings if key.startswith(_REWARD_OPTION)]
    if not keys:
        return settings
    reward = settings.get("reward", "math")
    parts = reward if isinstance(reward, list | tuple) else [reward]
    if len(parts) != 1 or not isinstance(parts[0], str | Mapping):
        raise UserError(
            f"`{keys[0]}` works only with a single reward. Put the option in its reward's entry, "
            "as in 'reward=[math, {name: length, limit: 200}]'."
        )
    entry = {"name": parts[0]} if isinstance(parts[0], str) else dict(parts[0])
    entry |= {key.removeprefix(_REWARD_OPTION): settings[key] for key in keys}
    return without_keys(settings, keys) | {"reward": entry}


def _parse_option_value(text: str, origin: str, budget: ConfigBudget) -> Any:
    """Parse the value of a reward option, whose type is not known here.

    A number, boolean, null, or YAML list or mapping in brackets is parsed. Anything else stays a
    string, as typed.
    """
    try:
        value = parse_yaml(text, origin, budget)
    except syntax.ConfigTooLarge:
        raise
    except UserError:
        return text
    structure = isinstance(value, list | dict) and text.startswith(("[", "{"))
    return value if structure or text == "null" or isinstance(value, bool | int | float) else text


def _is_literal(name: str, text: str) -> bool:
    """Return whether the value in `name=text` is a string to keep as typed, and not YAML."""
    field = KEYS.get(next(iter(keys_under(name)), name))
    if field is None or text in ("null", "~"):
        return False
    takes_structure = name not in KEYS or isinstance(field.default, tuple | dict)
    if (takes_structure or name in SOURCE_KEYS) and text.startswith(("[", "{")):
        return False
    try:
        TypeAdapter(field.rebuild_annotation()).validate_python(text)
    except ValidationError:
        return False
    return True


def _suggest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    if name == "beta":
        return "Did you mean `algorithm.kl_coef`, or for DPO `algorithm.beta`?"
    if name in _OTHER_FRAMEWORK_KEYS:
        return f"Did you mean `{_OTHER_FRAMEWORK_KEYS[name]}`?"
    if elsewhere := [known for known in KEYS if known.endswith(f".{name}")]:
        return f"Did you mean {' or '.join(f'`{known}`' for known in elsewhere)}?"
    sections = {known.partition(".")[0] for known in KEYS}
    return did_you_mean(key, keys_under(section) or (KEYS if section else sections))


def _default_folder(source: str | None, settings: Settings) -> str:
    if source:
        return f"runs/{Path(source).stem}"
    model, data = settings.get("model.name"), settings.get("env.name") or settings.get("data.train")
    if not model or not data:
        return "runs/run"
    tasks = Path(public_name(data).rpartition(".py:")[2]).stem if isinstance(data, str) else "mix"
    return f"runs/{Path(public_name(str(model))).name}-{re.sub(r'[*?<>|&]', '_', tasks)}"


def _describe_errors(error: ValidationError, settings: Mapping[str, Any]) -> str:
    """Format pydantic's errors as one line per config key.

    Pydantic reports an error for each member of a union type. Those errors are joined with "or".
    """
    messages: dict[str, list[str]] = {}
    hints: dict[str, str] = {}
    for problem in error.errors():
        place = ".".join(map(str, problem["loc"]))
        key = next((key for key in settings if f"{place}.".startswith(f"{key}.")), "")
        message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        message = message.replace("valid tuple", "list")
        if problem["type"] in ("missing", "extra_forbidden"):
            verb = "lacks" if problem["type"] == "missing" else "cannot have"
            message = f"{verb} the entry `{shorten(str(problem['loc'][-1]))}`"
        not_a_location = problem["type"] in ("string_type", "model_type") or place.endswith(".path")
        if not_a_location and key in _LOCATION_HINTS:
            hints[key] = f" {_LOCATION_HINTS[key]}"
        messages.setdefault(key, []).append(message.partition(", unable to")[0])
    shown = redact_settings(settings)
    lines = []
    for key, found in messages.items():
        # A list of rows repeats the same messages for every row.
        reasons = ", or ".join(list(dict.fromkeys(found))[:_MAX_MESSAGES_PER_KEY])
        line = f"`{key}` is {_format_value(shown[key])}, but {reasons}." if key else f"{found[0]}."
        lines.append(line.replace("?.", "?") + hints.get(key, ""))
    return "\n".join(lines)


def _format_value(value: Any) -> str:
    """Format a value for an error message. An object such as a model shows only its type."""
    if isinstance(value, str | Number | list | tuple | dict | None):
        return shorten(repr(value))
    return f"an object of type `{type(value).__name__}`"
