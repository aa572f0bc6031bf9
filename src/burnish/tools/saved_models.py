"""Finds the weights that a run, a checkpoint or a model's name stands for."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from burnish.chat.templates import pinned_date
from burnish.config.load import RUN_FILE
from burnish.config.schema import Config, ModelConfig
from burnish.data.splits import SPLIT_VERSION
from burnish.errors import UserError
from burnish.runs.checkpoints import (
    CHECKPOINT_MANIFEST,
    MODEL_MANIFEST,
    Checkpoints,
    read_manifest,
    verify_checkpoint,
)
from burnish.runs.formats import CHECKPOINTS, MODEL
from burnish.runs.identity import read_config, read_identity
from burnish.tools.export import export

log = logging.getLogger(__name__)


def find_run(name: str) -> Path | None:
    """Return the run folder for the path of a run, a checkpoint or a final model, or else None."""
    path = Path(name).expanduser().absolute()
    candidates = (path, *path.parents[:2]) if path.is_dir() else ()
    return next((folder for folder in candidates if (folder / RUN_FILE).is_file()), None)


def find_split_version(config: Config, *keys: str) -> int:
    """Return the version of the train/validation split rules to apply to the data of `config`.

    This is the current version, unless `config.model` comes from a run and each of the `keys` in
    `config.data` has the same value as in that run. Then it is the run's version, because an
    earlier Burnish held out different tasks than a new run would.
    """
    run = find_run(str(config.model.name))
    if run and all(getattr(read_config(run).data, x) == getattr(config.data, x) for x in keys):
        return read_identity(run).split_version
    return SPLIT_VERSION


@contextmanager
def open_saved_models(config: Config, models: Mapping[str, ModelConfig]) -> Iterator[list[Config]]:
    """Yield a copy of `config` for each of `models`, with a `model.name` that can be loaded.

    The path of a run or a checkpoint is resolved to a model folder, which may be temporary. Error
    messages refer to each model by its key in `models`. Within the block, chat templates see the
    date of the run that `config.model` comes from.
    """
    from burnish.model.loading import load_tokenizer

    run, configs = find_run(str(config.model.name)), list[Config]()
    with (
        pinned_date(read_identity(run).template_date if run else None),
        TemporaryDirectory(prefix="burnish-") as scratch,
    ):
        for key, model in models.items():
            name = _find_model_folder(str(model.name), Path(scratch, f"model-{len(configs)}"))
            loadable = model.model_copy(update={"name": name})
            try:
                load_tokenizer(loadable)
            except UserError as error:
                raise UserError(str(error).replace("`model.name`", key)) from None
            configs.append(config.model_copy(update={"model": loadable}))
        yield configs


def _find_model_folder(name: str, export_folder: Path) -> str:
    """Turn the path of a run or a checkpoint into a model folder. Other names are unchanged.

    A run means its final model, or its newest intact checkpoint if it has not finished. A LoRA or
    sharded checkpoint is first exported to `export_folder`.
    """
    path = Path(name).expanduser().absolute()
    if (path / RUN_FILE).is_file():
        checkpoints = Checkpoints(path / CHECKPOINTS)
        saved, steps = checkpoints.latest, read_config(path).train.steps
        exported = read_manifest(path / MODEL / MODEL_MANIFEST)  # A callback may end a run early.
        if (path / MODEL).is_dir() and saved in (0, exported.step if exported else steps):
            return str(path / MODEL)
        if not saved:
            raise UserError(f"{name} has saved no checkpoint yet, so it has no model to load.")
        saved = checkpoints.newest_intact()
        log.info("%s has not finished. Its newest checkpoint is of step %d.", name, saved)
        path = checkpoints.path(saved)
    elif (path / CHECKPOINT_MANIFEST).is_file():
        verify_checkpoint(path)
    else:
        return name
    if (path / "config.json").is_file():
        return str(path)
    try:
        export(path, export_folder, as_adapter=False, base=None)
    except UserError as error:
        raise UserError(str(error).replace("--base", "--base to `burnish export`")) from None
    return str(export_folder)
