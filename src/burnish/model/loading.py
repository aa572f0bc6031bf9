"""Reading and writing a model's files. Weights are safetensors only, so nothing is unpickled."""

import copy
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from burnish.chat.chat_format import ChatFormat
from burnish.config.schema import ModelConfig
from burnish.errors import UserError, first_line
from burnish.model import fp8, multimodal, weight_files

_VALUES_PER_TENSOR = 256
_QUANTISATION = "quantization_config"


def load_architecture(config: ModelConfig) -> Any:
    with _reading(config) as (name, options):
        architecture = AutoConfig.from_pretrained(name, **options)
        settings = getattr(architecture, _QUANTISATION, None)
        if settings and not fp8.block_of(settings):
            raise UserError(
                f"The model {name} is quantised, and not as FP8 in blocks with dynamic "
                "activations. Train its unquantised version."
            )
        if "SequenceClassification" in str(architecture.architectures):
            raise UserError(f"The model {name} is a classifier. Start from a language model.")
        if architecture.is_encoder_decoder:
            raise UserError(f"The model {name} has an encoder. Use a causal language model.")
    return architecture


def load_tokenizer(config: ModelConfig) -> Any:
    load_architecture(config)  # it refuses some models, with better words than would follow
    with _reading(config) as (name, options):
        try:
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
        except ValueError as error:
            if "backend tokenizer" not in str(error):
                raise
            tokenizer = None
    # For some families, `transformers` makes up an empty tokenizer rather than fail.
    if tokenizer is None or not tokenizer.encode("a 1", add_special_tokens=False):
        raise UserError(f"The model {name} has no tokenizer files. Save its tokenizer beside it.")
    return tokenizer


def load_generation(config: ModelConfig) -> Any:
    """The generation config that the loaded model would have."""
    with _reading(config) as (name, options):
        try:
            return transformers.GenerationConfig.from_pretrained(name, revision=options["revision"])
        except OSError:
            return transformers.GenerationConfig.from_model_config(load_architecture(config))


def load_skeleton(config: ModelConfig) -> PreTrainedModel:
    """With only the shapes of its weights. No file but its config is read."""
    architecture = load_architecture(config)
    vars(architecture).pop(_QUANTISATION, None)
    with _reading(config), torch.device("meta"):
        return AutoModelForCausalLM.from_config(
            architecture,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=config.trust_remote_code,
        )


def load_quantisation(config: ModelConfig) -> fp8.Quantisation | None:
    settings = getattr(load_architecture(config), _QUANTISATION, None)
    with _reading(config) as (name, _):
        return settings and fp8.describe(weight_files.open_tensors(name, config.revision), settings)


def load_module(
    config: ModelConfig, device: torch.device, unread: Collection[int] = ()
) -> PreTrainedModel:
    """In float32, whatever the files hold: bfloat16 weights would swallow small updates.

    The matrices of the layers `unread` are left as `transformers` makes them.
    """
    # Otherwise a model that has only pickled weights is sent off to a conversion service.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    architecture = load_architecture(config)
    block = fp8.block_of(getattr(architecture, _QUANTISATION, None))
    with _reading(config) as (name, options):
        if block or unread:
            tensors = weight_files.open_tensors(name, config.revision)
            tensors = fp8.dequantised(tensors, block) if block else tensors
            module = _from_tensors(load_skeleton(config), tensors, unread)
            module.generation_config = load_generation(config)
        else:
            module = _from_pretrained(AutoModelForCausalLM, name, **options)
        multimodal.remember_source(module, architecture, name, config.revision)
    return module.to(device).eval()


@torch.no_grad()
def reload_weights(module: PreTrainedModel, folder: Path) -> None:
    """Overwrite `module` in place."""
    module.load_state_dict(load_like(module, folder).state_dict())


def load_like(
    module: PreTrainedModel, folder: Path, unread: Collection[int] = ()
) -> PreTrainedModel:
    """Another of its kind. `from_pretrained` knows how names in files map to its own."""
    with _quietly():
        if unread:
            return _from_tensors(module, weight_files.open_tensors(str(folder), None), unread)
        return _from_pretrained(type(module), folder, config=copy.deepcopy(module.config))


def save_model(module: PreTrainedModel, chat: ChatFormat, folder: Path) -> None:
    """The model as `from_pretrained` loads it, set to stop where it was trained to stop."""
    original = module.generation_config
    generation = copy.deepcopy(original)
    if chat.end_tokens and chat.end_tokens != (original.eos_token_id,):
        generation.eos_token_id = list(chat.end_tokens)
    # `save_pretrained` refuses settings that many published models have, such as a temperature
    # without `do_sample`. So it gets blank ones, and the real ones are written over them.
    module.generation_config = transformers.GenerationConfig()
    try:
        with _quietly():
            module.save_pretrained(folder)
    finally:
        module.generation_config = original
    generation.to_json_file(folder / "generation_config.json")
    chat.tokenizer.save_pretrained(folder)


def save_classifier(module: PreTrainedModel, chat: ChatFormat, folder: Path) -> None:
    with _quietly():
        module.save_pretrained(folder)
    chat.tokenizer.save_pretrained(folder)


def spread_of(weight: torch.Tensor) -> bytes:
    """Some values from all over it."""
    values = weight.detach().flatten()[:: max(1, weight.numel() // _VALUES_PER_TENSOR)]
    return values.cpu().numpy().tobytes()


def fingerprint(
    module: PreTrainedModel, chat: ChatFormat, spreads: Iterable[bytes] | None = None
) -> str:
    """Tells models apart, by their text's format and by values spread over each weight.

    Not by the weights' names or order, which a new `transformers` may change.
    """
    values = sorted(map(spread_of, module.parameters()) if spreads is None else spreads)
    text = (
        chat.tokenizer.chat_template,
        chat.declared_ends,
        sorted(chat.tokenizer.get_vocab().items()),
    )
    return hashlib.sha256(b"".join([ascii(text).encode(), *values])).hexdigest()


def _from_tensors(
    like: PreTrainedModel, tensors: dict[str, Any], unread: Collection[int]
) -> PreTrainedModel:
    # Vectors are read all the same. Some are buffers, which a rank's sampler needs.
    read = {
        n: x
        for n, x in tensors.items()
        if len(x.get_shape()) < 2 or weight_files.layer_of(n) not in unread
    }
    logging = transformers.utils.logging
    usual = logging.get_verbosity()
    logging.set_verbosity_error()  # or it lists what is left out
    try:
        config = copy.deepcopy(like.config)
        module = _from_pretrained(type(like), None, unread, config=config, state_dict=read)
    finally:
        logging.set_verbosity(usual)
    module.name_or_path = module.config.name_or_path = like.config.name_or_path
    return module


def _from_pretrained(
    kind: Any, name: str | Path | None, unread: Collection[int] = (), **options: Any
) -> PreTrainedModel:
    module, report = kind.from_pretrained(
        name,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        output_loading_info=True,
        **options,
    )
    # `transformers` has filled them with random values.
    if missing := [
        key for key in report["missing_keys"] if weight_files.layer_of(key) not in unread
    ]:
        raise ValueError(f"Its files lack {len(missing)} of its weights, such as `{min(missing)}`.")
    if scales := [key for key in report["unexpected_keys"] if key.endswith(fp8.SCALE)]:
        raise ValueError(f"It has FP8 scales, such as `{min(scales)}`, but no `{_QUANTISATION}`.")
    return module


@contextmanager
def _reading(config: ModelConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    """Gives the arguments of `from_pretrained`, and turns its failures into short messages."""
    name = os.path.expanduser(config.name or "")  # noqa: PTH111  # `Path` would drop a leading ./
    local = Path(name).is_dir()
    if not local and (name.startswith((".", os.sep)) or name.count("/") > 1 or Path(name).exists()):
        raise UserError(f"`model.name`: there is no folder at {Path(name).absolute()}.")
    if local and not Path(name, "config.json").is_file():
        if any(Path(name, file).exists() for file in ("adapter_config.json", "checkpoint.json")):
            raise UserError(f"`model.name`: {name} is no whole model. `burnish export` makes one.")
        raise UserError(f"`model.name`: the folder {name} holds no config.json, so it is no model.")
    try:
        with _quietly():
            yield name, {"revision": config.revision, "trust_remote_code": config.trust_remote_code}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the hub, JSON, safetensors and tokenizers each have their own
        raise UserError(f"`model.name`: cannot load {name}. {_why(error, local)}") from error


def _why(error: Exception, local: bool) -> str:
    if "trust_remote_code" in str(error):
        return "It comes with Python code. If you trust that, set model.trust_remote_code=true."
    if "model.safetensors" in str(error) and isinstance(error, OSError):
        return "It has no .safetensors weights, and pickled ones are never loaded."
    if isinstance(error, OSError) and not local:
        return (
            "It is not a folder, and the hub did not serve it. Check the name and the network, "
            f"and set HF_TOKEN for a gated or private model. ({first_line(error)})"
        )
    return first_line(error)


@contextmanager
def _quietly() -> Iterator[None]:
    """Without the bars that `transformers` draws for weights. Downloads keep theirs."""
    logging = transformers.utils.logging
    previous = logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
