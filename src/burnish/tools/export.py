"""`burnish export`: writes a checkpoint as a Hugging Face model or a PEFT adapter."""

from pathlib import Path
from typing import TYPE_CHECKING

from burnish.config.keys import flatten
from burnish.config.load import RUN_FILE, validate
from burnish.config.schema import Config, ModelConfig
from burnish.config.variables import expand
from burnish.errors import UserError
from burnish.runs.atomic import atomic_output
from burnish.runs.checkpoints import Checkpoints, find_checkpoint
from burnish.runs.formats import CHECKPOINTS, MODEL, SHARDS, list_by_step, step_name
from burnish.runs.identity import changed_inputs, read_identity
from burnish.runs.results import best_checkpoint

if TYPE_CHECKING:
    from burnish.learner.checkpoint import ModelCheckpointer


def export(
    source: Path, target: Path | None, as_adapter: bool, base: str | None, best: bool = False
) -> tuple[Path, Path]:
    """Export a checkpoint to `target`, and return the checkpoint's path and the target's path.

    `source` is a checkpoint or a run folder. From a run, this exports the newest intact checkpoint,
    or with `best` the one with the best validation score. `target` defaults to a folder inside the
    run. `base` is the new location of the run's initial model, if that has moved.
    """
    source = source.expanduser().absolute()
    run, step = find_checkpoint(_find_best(source) if best else source)
    target = target.expanduser() if target else run / f"export-{step_name(step)}"
    identity = read_identity(run)
    settings = flatten({key: identity.settings[key] for key in ("model", "algorithm")})
    config = validate(expand(settings, str(run / RUN_FILE), allow_unset=True), whole=False)
    checkpoint = list_by_step(run / CHECKPOINTS)[step]
    is_reward_model, uses_lora = config.algorithm.name == "reward_model", config.model.lora.rank
    needs_base = is_reward_model or uses_lora or (checkpoint / SHARDS).is_dir()
    if as_adapter and is_reward_model:
        raise UserError("An adapter cannot hold the head of a reward model. Leave out --adapter.")
    if as_adapter and not uses_lora:
        raise UserError(f"There is no adapter: {run} did not use LoRA. Leave out --adapter.")
    if base and not needs_base:
        raise UserError(f"--base would do nothing: the checkpoints of {run} hold a whole model.")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UserError(f"{target} already exists, and is not an empty folder. Name a new one.")

    template = find_saved_template(config.model, run, checkpoint)
    lora = config.model.lora.model_copy(update={"adapter": None})  # The checkpoint replaces it.
    tokenizer = config.model.tokenizer if needs_base else None
    changes = {"chat_template": template, "tokenizer": tokenizer, "lora": lora}
    model = config.model.model_copy(update=changes)
    if name := base if needs_base else str(checkpoint):
        model = model.model_copy(update={"name": name, "revision": None})
    checkpointer = _load_model(model, is_reward_model, identity.inputs if needs_base else None)
    Checkpoints(checkpoint.parent).restore(checkpointer, step)
    with atomic_output(target.absolute()) as folder:
        if as_adapter:
            from burnish.model.lora import convert_rslora_config  # This imports torch.

            checkpointer.export_adapter(folder)
            convert_rslora_config(folder)
        else:
            checkpointer.export(folder)
    return checkpoint, target


def find_saved_template(model: ModelConfig, run: Path, *preferred: Path) -> str | None:
    """Locate the `model.chat_template` of a run, or return None if the run did not set one.

    The original may have changed or been deleted, so a folder in which the run saved the template
    is returned if there is one. The `preferred` folders are tried first.
    """
    folders = (*preferred, *reversed(list_by_step(run / CHECKPOINTS).values()), run / MODEL)
    saved = (str(folder) for folder in folders if (folder / "chat_template.jinja").is_file())
    return model.chat_template and next(saved, model.chat_template)


def _find_best(run: Path) -> Path:
    if not (run / RUN_FILE).is_file():
        raise UserError(f"--best chooses among a run's checkpoints, but {run} is not a run folder.")
    if not (checkpoint := best_checkpoint(run)):
        raise UserError(
            f"--best: no checkpoint of {run} has a held-out score from the run's latest reward "
            "code. See `data.val` and `train.eval_every`."
        )
    return checkpoint


def _load_model(
    settings: ModelConfig, is_reward_model: bool, fingerprints: dict[str, str] | None
) -> "ModelCheckpointer":
    """Load a model on the CPU, with the adapter or value head that the run added to it.

    With `fingerprints`, raise `UserError` unless the model is the one that the run started from.
    """
    import torch

    from burnish.chat.chat_format import ChatFormat
    from burnish.distributed.weights import ModelWeights
    from burnish.launch.provenance import fingerprint_model_files
    from burnish.learner.checkpoint import ModelCheckpointer
    from burnish.learner.sharded_model import ModelPlacement
    from burnish.model import frozen, loading, lora, value_head

    # Load a LoRA run's frozen weights in the run's dtype, to save memory. The exported model does
    # not depend on this dtype.
    default = "bfloat16" if torch.cuda.is_available() else "float32"
    dtype = settings.dtype.replace("auto", default) if settings.lora.rank else "float32"
    try:
        module = ModelPlacement(torch.device("cpu")).load_frozen(settings, getattr(torch, dtype))
    except UserError as error:
        hint = "" if fingerprints is None else " If the initial model has moved, give --base."
        raise UserError(f"{error}{hint}") from None
    tokenizer = loading.load_tokenizer(settings)
    chat = ChatFormat(tokenizer, module.generation_config.eos_token_id, None, {})
    if fingerprints is not None:
        found = fingerprint_model_files(Config(model=settings))
        found["model.name"] = loading.fingerprint(module, chat, frozen.fingerprint_weights(module))
        if changed_inputs(fingerprints, found):
            problem = f"{settings.name} is not the model that this run started from."
            template = ", or restore `model.chat_template`" if settings.chat_template else ""
            raise UserError(f"{problem} Give --base{template}.")
    wrapper = lora.add_adapter(module, settings.lora, seed=0) if settings.lora.rank else None
    if is_reward_model:
        value_head.add_value_layer(module, bias=False)
    return ModelCheckpointer(ModelWeights(module), chat, wrapper, is_reward_model)
