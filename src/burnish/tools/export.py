"""From a checkpoint to a model, or to an adapter, that stock libraries load."""

from collections.abc import Mapping
from pathlib import Path

from burnish.config.keys import flatten
from burnish.config.load import RUN_STAMP, validate
from burnish.config.schema import Config
from burnish.config.variables import expand
from burnish.errors import UserError
from burnish.runs.atomic import publishing
from burnish.runs.checkpoints import Checkpoints, verify_checkpoint
from burnish.runs.formats import CHECKPOINTS, SHARDS, by_step
from burnish.runs.identity import changed_inputs, read_identity


def export(source: Path, target: Path, as_adapter: bool, base: str | None) -> Path:
    """`source` is a checkpoint, or a run for its newest intact one. Returns the checkpoint.

    `base` is where the run's initial model now is, if it has moved.
    """
    run, step = _locate(source.expanduser().absolute())
    identity = read_identity(run)
    settings = flatten({key: identity.settings[key] for key in ("model", "algorithm")})
    config = validate(expand(settings, str(run / RUN_STAMP), allow_unset=True), whole=False)
    valued = config.algorithm.name == "reward_model"
    if as_adapter and (valued or not config.model.lora.rank):
        why = "is a reward model, whose head is no part of one" if valued else "did not use LoRA"
        raise UserError(f"There is no adapter to export: {run} {why}. Leave out --adapter.")
    checkpoint = by_step(run / CHECKPOINTS)[step]
    if base and not _needs_base(config, checkpoint):
        raise UserError(f"--base would do nothing: the checkpoints of {run} hold a whole model.")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} is in the way. Name a new folder.")
    _write(config, checkpoint, step, identity.inputs, base, target, as_adapter)
    return checkpoint


def _needs_base(config: Config, checkpoint: Path) -> bool:
    valued = config.algorithm.name == "reward_model"
    return valued or bool(config.model.lora.rank) or (checkpoint / SHARDS).is_dir()


def _locate(source: Path) -> tuple[Path, int]:
    run = source if (source / RUN_STAMP).is_file() else source.parent.parent
    steps = by_step(run / CHECKPOINTS) if (run / RUN_STAMP).is_file() else {}
    found = [step for step, path in steps.items() if source in (run, path)]
    if not found:
        raise UserError(f"{source} is neither a run with a checkpoint, nor a checkpoint in a run.")
    if source == run:
        return run, Checkpoints(run / CHECKPOINTS).newest_intact()
    verify_checkpoint(source)
    return run, found[0]


def _write(
    config: Config,
    checkpoint: Path,
    step: int,
    fingerprints: Mapping[str, str],
    base: str | None,
    target: Path,
    as_adapter: bool,
) -> None:
    import torch

    from burnish.chat.chat_format import ChatFormat
    from burnish.distributed.weights import ModelWeights
    from burnish.launch.provenance import fingerprint_model_files
    from burnish.learner.checkpoint import ModelCheckpointer
    from burnish.model import loading, lora, value_head

    settings, valued = config.model, config.algorithm.name == "reward_model"
    partial = _needs_base(config, checkpoint)
    if name := base if partial else str(checkpoint):
        settings = settings.model_copy(update={"name": name, "revision": None})
    try:
        module = loading.load_module(settings, torch.device("cpu"))
    except UserError as error:
        raise UserError(
            f"{error} If the initial model has moved, give --base." if partial else str(error)
        ) from None
    chat = ChatFormat(
        loading.load_tokenizer(settings), module.generation_config.eos_token_id, None, {}
    )
    if partial:
        found = fingerprint_model_files(Config(model=settings))
        if changed_inputs(fingerprints, found | {"model.name": loading.fingerprint(module, chat)}):
            raise UserError(
                f"{settings.name} is not the model that this run started from. Give --base."
            )
    wrapper = lora.add_adapter(module, settings.lora, seed=0) if settings.lora.rank else None
    if valued:
        value_head.add_value_layer(module, bias=False)
    store = ModelCheckpointer(ModelWeights(module), chat, wrapper, valued)
    Checkpoints(checkpoint.parent).restore(store, step)
    with publishing(target.absolute()) as folder:
        store.export_adapter(folder) if as_adapter else store.export(folder)
