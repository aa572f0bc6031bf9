"""Resolves `model=` to settings that name files, so that any worker can load the model.

The value may be a model's name or folder, a LoRA adapter, a checkpoint or a Python object.
"""

import hashlib
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from burnish.config.keys import flatten
from burnish.config.load import RUN_FILE, Overrides, Settings, complete, load_settings, validate
from burnish.config.peft_settings import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_settings
from burnish.config.schema import Config
from burnish.config.variables import expand
from burnish.errors import UserError
from burnish.runs.checkpoints import CHECKPOINT_MANIFEST, verify_checkpoint
from burnish.runs.formats import LOADED_MODELS, SHARDS, STEP_PATTERN
from burnish.runs.identity import read_config
from burnish.runs.mirror import Mirror, find_loaded_models, name_loaded_model

_KEYS_ACCEPTING_OBJECTS = ("model.name", "model.tokenizer", "model.lora.rank")
_INHERITED_KEYS = ("model.tokenizer", "model.chat_template", "model.quantize")
_STRUCTURE_KEYS = tuple(f"model.lora.{name}" for name in ("rank", "alpha", "rslora", "targets"))
_KEPT_KEYS = (
    "model.name",
    "model.revision",
    "model.lora.adapter",
    *_INHERITED_KEYS,
    *_STRUCTURE_KEYS,
)


def load_training_config(
    source: str | None, overrides: Overrides, needs_secrets: bool = True
) -> Config:
    """Like `load_config`, for a model that may be an adapter, a LoRA checkpoint or an object."""
    return complete(resolve_initial_model(load_settings(source, overrides)), source, needs_secrets)


def resolve_initial_model(settings: Settings) -> Settings:
    """Replace any model objects and adapters in `settings` with settings that name files.

    An in-memory model is saved to a folder. An adapter given as `model.name` becomes its base
    model's name plus the `model.lora` settings.
    """
    if not all(isinstance(settings.get(key), str | int | None) for key in _KEYS_ACCEPTING_OBJECTS):
        from burnish.model.in_memory import save_model_objects  # This imports torch.

        settings = settings | save_model_objects(settings, _locate_store(settings.get("run.dir")))
    return _with_kept_adapter(settings) or _with_adapter(settings)


def keep_initial_adapter(config: Config) -> Config:
    """Copy the initial LoRA adapter if it is in a run's checkpoint, and point the config at it.

    The copy is needed because the other run may delete its old checkpoints.
    """
    lora = config.model.lora
    source = Path(lora.adapter or "").expanduser().resolve()
    marker_files = (source / CHECKPOINT_MANIFEST, source.parent.parent / RUN_FILE)
    if not (lora.adapter and all(map(Path.is_file, marker_files))):
        return config
    from burnish.model.in_memory import store_folder  # This imports torch.

    def write(folder: Path) -> None:  # The run's own config has the adapter's settings.
        if (source / SHARDS).is_dir():
            shutil.copytree(source / SHARDS, folder / SHARDS)
        else:
            shutil.copy(source / ADAPTER_WEIGHTS, folder)

    copy = store_folder(_locate_store(config.run.dir), _name_copy(source), write)
    model = config.model.model_copy(update={"lora": lora.model_copy(update={"adapter": copy})})
    return config.model_copy(update={"model": model})


def fetch_loaded_models(config: Config) -> Config:
    """Download the config's `loaded-models/` folders from `run.mirror`, if they are missing here.

    These folders hold models that were passed as Python objects, and copies of initial adapters.
    Returns the config with its paths changed to the downloaded folders.
    """
    missing = [folder for folder in find_loaded_models(config.model) if not folder.exists()]
    if not (missing and config.run.mirror):
        return config
    mirror = Mirror(config.run.mirror, Path(str(config.run.dir)).expanduser())
    moved: dict[str | None, str] = {}
    for folder in missing:
        target = _locate_store(config.run.dir).parent / name_loaded_model(folder)
        if not target.exists():
            mirror.pull_loaded_model(target)
        moved[str(folder)] = str(target)
    model, adapter = config.model, config.model.lora.adapter
    changes = {
        "name": moved.get(model.name, model.name),
        "tokenizer": moved.get(model.tokenizer, model.tokenizer),
        "lora": model.lora.model_copy(update={"adapter": moved.get(adapter, adapter)}),
    }
    return config.model_copy(update={"model": model.model_copy(update=changes)})


def get_adapter_structure(config: Config) -> Settings:
    """Return the settings that a LoRA adapter's weights depend on.

    They are its rank, scale and targets, and the base model's quantization.
    """
    return _adapter_structure(_dump_model(config)) | {"model.quantize": config.model.quantize}


def _locate_store(run_dir: object) -> Path:
    return Path(str(run_dir or "runs/run")).expanduser().absolute().parent / LOADED_MODELS


def _name_copy(checkpoint: Path) -> str:
    """Return the folder name for the copy of a checkpoint's adapter.

    The name depends only on the checkpoint's path, so a resumed run can find the copy again.
    """
    path = checkpoint.resolve()
    return f"{path.name}-{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def _with_kept_adapter(settings: Settings) -> Settings | None:
    """If `settings` name a deleted checkpoint, point them at the saved copy of its adapter.

    `keep_initial_adapter` made that copy for the run being resumed, or for a fork's parent. Returns
    None if the checkpoint still exists, or if there is no such run.
    """
    for key in ("model.name", "model.lora.adapter"):
        source = Path(str(settings.get(key))).expanduser()
        if not re.fullmatch(STEP_PATTERN, source.name) or source.exists():
            continue
        for origin, config in _read_candidate_runs(settings):
            if Path(config.model.lora.adapter or "").name == _name_copy(source):
                stored = expand(_dump_model(config), origin)
                merged = settings | {x: settings.get(x) or stored[x] for x in _KEPT_KEYS}
                return merged | _adapter_structure(merged) | {key: stored[key]}
    return None


def _read_candidate_runs(settings: Settings) -> Iterator[tuple[str, Config]]:
    """Yield the location and the config of each run that `settings` may resume or fork.

    If `run.dir` is not set, its default is not known yet, so every run in `runs/` is a candidate.
    """
    own, parent = settings.get("run.dir"), settings.get("run.fork_from")
    folders = [Path(str(own)).expanduser()] if own else sorted(Path("runs").glob("*"))
    if parent:  # It names a run, or a checkpoint in one.
        folders += [path := Path(str(parent)).expanduser(), path.parent.parent]
    for folder in folders:
        if (folder / RUN_FILE).is_file():
            yield str(folder / RUN_FILE), read_config(folder)
    if url := settings.get("run.mirror"):
        with suppress(UserError):  # A machine that submits a job may have no access to the mirror.
            if mirrored := Mirror(str(url), Path(str(own)).expanduser()).trained_identity():
                yield str(url), validate(flatten(mirrored.settings), whole=False)


def _dump_model(config: Config) -> Settings:
    return flatten({"model": config.model.model_dump(mode="json")})


def _with_adapter(settings: Settings) -> Settings:
    """Fill in the base model and the LoRA settings of an adapter that is to be continued."""
    name, adapter = settings.get("model.name"), settings.get("model.lora.adapter")
    if found := _read_adapter(name):
        if adapter not in (None, name) and not settings.get("run.fork_from"):  # A fork inherits it.
            raise UserError(f"`model.name` is an adapter, so it cannot be the base of {adapter}.")
        name, adapter = None, name
    elif not (found := _read_adapter(adapter)):
        # A config that is submitted to a cluster may name a folder that only the nodes have.
        if adapter and not settings.get("model.lora.rank"):
            raise UserError(f"`model.lora.adapter`: {adapter} is not a folder with a LoRA adapter.")
        return settings
    given, own = _adapter_structure(settings), _adapter_structure(found)
    for key in _STRUCTURE_KEYS:
        if settings.get(key) and given[key] != own[key]:
            raise UserError(
                f"`{key}` is {given[key]}, but the adapter {adapter} has {own[key]}. Leave it out "
                "to continue that adapter, or merge the adapter to train a new one on top."
            )
    if not (name or found["model.name"]):
        raise UserError(
            f"The adapter {adapter} does not name its base model. Give "
            f"model=BASE model.lora.adapter={adapter}."
        )
    inherited = (*_INHERITED_KEYS, *(() if name else ("model.revision",)))
    return (
        settings
        | {key: settings.get(key) or found.get(key) for key in inherited}
        | own
        | {"model.name": name or found["model.name"], "model.lora.adapter": adapter}
    )


def _adapter_structure(settings: Settings) -> Settings:
    """Return the adapter's rank, scale and targets, in a form that can be compared."""
    chosen = {key: settings[key] for key in _STRUCTURE_KEYS if settings.get(key) is not None}
    lora = validate(chosen, whole=False).model.lora
    alpha = lora.alpha or (lora.rank and 2 * lora.rank)
    return dict(
        zip(_STRUCTURE_KEYS, (lora.rank, alpha, lora.rslora, sorted(lora.targets)), strict=True)
    )


def _read_adapter(name: object) -> Settings | None:
    """Return the `model` settings of an adapter or a LoRA checkpoint. None if `name` is neither."""
    folder = Path(name).expanduser() if name and isinstance(name, str) else None
    if not folder or not folder.is_dir() or any(folder.glob("model*.safetensors")):
        return None
    run = folder.resolve().parent.parent
    if (folder / CHECKPOINT_MANIFEST).is_file():
        verify_checkpoint(folder)
        # A sharded checkpoint has no adapter config, and none records `model.quantize`.
        if (run / RUN_FILE).is_file() and (config := read_config(run)).model.lora.rank:
            if config.algorithm.name == "reward_model":
                raise UserError(f"{name} is a reward model. Start from a language model.")
            return expand(_dump_model(config), str(run / RUN_FILE))
    return read_adapter_settings(folder) if (folder / ADAPTER_CONFIG).is_file() else None
