"""`burnish export`: writes a checkpoint as a Hugging Face model or a PEFT adapter."""

from collections.abc import Mapping
from pathlib import Path

from burnish.config.keys import flatten
from burnish.config.load import RUN_STAMP, validate
from burnish.config.schema import Config
from burnish.config.variables import expand
from burnish.errors import UserError
from burnish.runs.atomic import atomic_output
from burnish.runs.checkpoints import Checkpoints, verify_checkpoint
from burnish.runs.formats import CHECKPOINTS, SHARDS, list_by_step
from burnish.runs.identity import changed_inputs, read_identity


def export(source: Path, target: Path, as_adapter: bool, base: str | None) -> Path:
    """Export a checkpoint to the folder `target`, and return the checkpoint's path.

    `source` is a checkpoint, or a run folder, which means its newest intact checkpoint. `base` is
    the new location of the run's initial model, if that has moved.
    """
    run, step = _find_checkpoint(source.expanduser().absolute())
    identity = read_identity(run)
    settings = flatten({key: identity.settings[key] for key in ("model", "algorithm")})
    config = validate(expand(settings, str(run / RUN_STAMP), allow_unset=True), whole=False)
    is_reward_model = config.algorithm.name == "reward_model"
    if as_adapter and (is_reward_model or not config.model.lora.rank):
        reason = (
            "is a reward model, and an adapter cannot hold its head"
            if is_reward_model
            else "did not use LoRA"
        )
        raise UserError(f"There is no adapter to export: {run} {reason}. Leave out --adapter.")
    checkpoint = list_by_step(run / CHECKPOINTS)[step]
    if base and not _needs_base(config, checkpoint):
        raise UserError(f"--base would do nothing: the checkpoints of {run} hold a whole model.")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(
            f"{target} is in the way: it exists and is not an empty folder. Name a new one."
        )
    _load_and_export(config, checkpoint, step, identity.inputs, base, target, as_adapter)
    return checkpoint


def _needs_base(config: Config, checkpoint: Path) -> bool:
    """Return whether the checkpoint can only be loaded on top of the run's initial model."""
    is_reward_model = config.algorithm.name == "reward_model"
    return is_reward_model or bool(config.model.lora.rank) or (checkpoint / SHARDS).is_dir()


def _find_checkpoint(source: Path) -> tuple[Path, int]:
    """Return the run folder and the step of the checkpoint that `source` names."""
    run = source if (source / RUN_STAMP).is_file() else source.parent.parent
    steps = list_by_step(run / CHECKPOINTS) if (run / RUN_STAMP).is_file() else {}
    found = [step for step, path in steps.items() if source in (run, path)]
    if not found:
        raise UserError(f"{source} is neither a run with a checkpoint, nor a checkpoint in a run.")
    if source == run:
        return run, Checkpoints(run / CHECKPOINTS).newest_intact()
    verify_checkpoint(source)
    return run, found[0]


def _load_and_export(
    config: Config,
    checkpoint: Path,
    step: int,
    fingerprints: Mapping[str, str],
    base: str | None,
    target: Path,
    as_adapter: bool,
) -> None:
    """Restore the checkpoint on the CPU, and write it to `target` atomically.

    `fingerprints` are the run's input digests, which verify that the initial model is the same.
    """
    import torch

    from burnish.chat.chat_format import ChatFormat
    from burnish.distributed.weights import ModelWeights
    from burnish.launch.provenance import fingerprint_model_files
    from burnish.learner.checkpoint import ModelCheckpointer
    from burnish.model import loading, lora, value_head

    settings, is_reward_model = config.model, config.algorithm.name == "reward_model"
    needs_base = _needs_base(config, checkpoint)
    if name := base if needs_base else str(checkpoint):
        settings = settings.model_copy(update={"name": name, "revision": None})
    try:
        module = loading.load_module(settings, torch.device("cpu"))
    except UserError as error:
        raise UserError(
            f"{error} If the initial model has moved, give --base." if needs_base else str(error)
        ) from None
    chat = ChatFormat(
        loading.load_tokenizer(settings), module.generation_config.eos_token_id, None, {}
    )
    if needs_base:
        found = fingerprint_model_files(Config(model=settings))
        if changed_inputs(fingerprints, found | {"model.name": loading.fingerprint(module, chat)}):
            raise UserError(
                f"{settings.name} is not the model that this run started from. Give --base."
            )
    wrapper = lora.add_adapter(module, settings.lora, seed=0) if settings.lora.rank else None
    if is_reward_model:
        value_head.add_value_layer(module, bias=False)
    checkpointer = ModelCheckpointer(ModelWeights(module), chat, wrapper, is_reward_model)
    Checkpoints(checkpoint.parent).restore(checkpointer, step)
    with atomic_output(target.absolute()) as folder:
        checkpointer.export_adapter(folder) if as_adapter else checkpointer.export(folder)
