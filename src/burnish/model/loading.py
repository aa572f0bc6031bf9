"""Loading and saving Hugging Face models. Weights must be safetensors, so nothing is unpickled."""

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
from burnish.config.load import RUN_FILE
from burnish.config.peft_settings import ADAPTER_CONFIG
from burnish.config.schema import ModelConfig
from burnish.errors import UserError, first_line
from burnish.model import fp8, multimodal, processors, quantized_files, weight_files
from burnish.runs.checkpoints import CHECKPOINT_MANIFEST
from burnish.runs.formats import CHECKPOINTS, MODEL, list_by_step

_VALUES_PER_TENSOR = 256
_QUANTIZATION_KEY = "quantization_config"


def load_architecture(config: ModelConfig) -> Any:
    """Load the model's `transformers` config. Raises `UserError` if the model cannot be trained."""
    with _pretrained_args(config) as (name, options):
        architecture = AutoConfig.from_pretrained(name, **options)
        settings = getattr(architecture, _QUANTIZATION_KEY, None)
        if settings and not quantized_files.is_supported(settings):
            raise UserError(
                f"The model {name} is quantized in an unsupported format. Only MXFP4, and "
                "blockwise FP8 with dynamic activations, are supported. "
                "Train its unquantized version."
            )
        if "SequenceClassification" in str(architecture.architectures):
            raise UserError(f"The model {name} is a classifier. Start from a language model.")
        if architecture.is_encoder_decoder:
            raise UserError(f"The model {name} has an encoder. Use a causal language model.")
        wants_images = config.vision != "auto" or config.processor_kwargs
        if wants_images and not multimodal.takes_images(architecture):
            raise UserError(
                f"The model {name} takes no images. Use a vision-language model, or remove the "
                "images, `model.vision` and `model.processor_kwargs`."
            )
    return architecture


def load_tokenizer(config: ModelConfig) -> Any:
    """Load the model's tokenizer. Raises `UserError` if it has none."""
    architecture = load_architecture(config)  # Its error for an unsupported model is clearer.
    tokenizer = read_tokenizer(config)
    if config.tokenizer and tokenizer.vocab_size > architecture.get_text_config().vocab_size:
        raise UserError(
            f"`model.tokenizer`: {config.tokenizer} has {tokenizer.vocab_size} tokens, which is "
            f"more than {config.name} has embeddings for."
        )
    if config.chat_template:
        _replace_chat_template(tokenizer, config.chat_template, config.trust_remote_code)
    elif config.vision != "auto" and not config.tokenizer:
        # In older checkpoints, only the processor has a template that shows images.
        images = processors.load_image_processor(config, architecture)
        if images and images.processor.chat_template:
            tokenizer.chat_template = images.processor.chat_template
    return tokenizer


def read_tokenizer(config: ModelConfig) -> Any:
    """Load `model.tokenizer`, or else the model's own tokenizer, with its template unchanged."""
    if config.tokenizer:
        name = os.path.expanduser(config.tokenizer)  # noqa: PTH111
        try:
            tokenizer = _open_tokenizer(name, trust_remote_code=config.trust_remote_code)
        except Exception as error:  # The Hub, JSON and tokenizers raise their own types.
            cause = _explain(error, Path(name).is_dir())
            raise UserError(f"`model.tokenizer`: cannot load {name}. {cause}") from error
    else:
        with _pretrained_args(config) as (name, options):
            tokenizer = _open_tokenizer(name, **options)
    # For some families, `transformers` returns an empty tokenizer if the files are missing.
    if tokenizer is None or not tokenizer.encode("a 1", add_special_tokens=False):
        if config.tokenizer:
            raise UserError(f"`model.tokenizer`: {name} has no tokenizer files.")
        raise UserError(f"The model {name} has no tokenizer files. Save its tokenizer beside it.")
    return tokenizer


def _open_tokenizer(name: str, **options: Any) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, **options)
    except ValueError as error:
        if "backend tokenizer" not in str(error):
            raise
        return None


def _replace_chat_template(tokenizer: Any, source: str, trust_remote_code: bool) -> None:
    """Apply `model.chat_template`: a template's text or file, or another model's id or folder."""
    path, response_template = os.path.expanduser(source), None  # noqa: PTH111
    try:
        if "{{" in source or "{%" in source:
            template = source
        elif Path(path).is_file() or path.endswith(".jinja"):
            template = Path(path).read_text(encoding="utf-8-sig")
        else:
            other = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
            template = other.chat_template
            response_template = getattr(other, "response_template", None)
    except Exception as error:  # The Hub, JSON and tokenizers raise their own types.
        raise UserError(
            f"`model.chat_template`: cannot load {source}: {first_line(error)}"
        ) from error
    if not template or "{" not in str(template):
        raise UserError(f"`model.chat_template`: {source} has no Jinja chat template.")
    # The model's response template can parse only the replies of its own chat template.
    if template != tokenizer.chat_template:
        tokenizer.chat_template, tokenizer.response_template = template, response_template


def load_generation(config: ModelConfig) -> Any:
    """Load the model's generation config without loading its weights."""
    with _pretrained_args(config) as (name, options):
        try:
            return transformers.GenerationConfig.from_pretrained(name, revision=options["revision"])
        except OSError:
            return transformers.GenerationConfig.from_model_config(load_architecture(config))


def load_skeleton(config: ModelConfig) -> PreTrainedModel:
    """Build the model on the meta device, with shapes but no weights. Only its config is read."""
    architecture = load_architecture(config)
    for key in quantized_files.CONFIG_KEYS:
        vars(architecture).pop(key, None)
    with _pretrained_args(config), torch.device("meta"):
        module = choose_auto_class(architecture, config.vision != "auto").from_config(
            architecture,
            dtype=torch.float32,
            attn_implementation="eager",
            trust_remote_code=config.trust_remote_code,
        )
    multimodal.freeze_towers(module, config.vision == "trained")
    return module


def choose_auto_class(architecture: Any, has_images: bool) -> Any:
    """Return the `AutoModel` class that loads a model with this config.

    Without `has_images`, the class may leave out a multimodal model's vision and audio towers.
    """
    kind = type(architecture)
    is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (has_images or not is_causal):
        return transformers.AutoModelForImageTextToText
    return AutoModelForCausalLM


def load_quantization(config: ModelConfig) -> fp8.Quantization | None:
    """Return how the model's checkpoint is quantized, or None if it is not."""
    settings = getattr(load_architecture(config), _QUANTIZATION_KEY, None)
    with _pretrained_args(config) as (name, _):
        return settings and quantized_files.read_quantization(
            weight_files.open_tensors(name, config.revision), settings
        )


def load_module(
    config: ModelConfig,
    device: torch.device,
    skipped_layers: Collection[int] = (),
    streaming: bool = False,
) -> PreTrainedModel:
    """Load the model in float32 whatever its files hold, as bfloat16 would lose small updates.

    The matrices of the layers whose indices are in `skipped_layers` are not read, and keep the
    initial values that `transformers` gives them. See `open_tensors` for `streaming`.
    """
    # Without this, `transformers` asks a Hub service to convert a model that has only pickled
    # weights.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    architecture = load_architecture(config)
    quantized = getattr(architecture, _QUANTIZATION_KEY, None)
    with _pretrained_args(config) as (name, options):
        if quantized or skipped_layers or streaming:
            tensors = _open_dequantized(config, streaming)
            module = _from_tensors(load_skeleton(config), tensors, skipped_layers)
            module.generation_config = load_generation(config)
        else:
            auto_class = choose_auto_class(architecture, config.vision != "auto")
            module = _from_pretrained(auto_class, name, **options)
        files = processors.make_export_files(config, architecture)
        multimodal.remember_source(
            module, architecture, lambda: _open_dequantized(config, False), files
        )
    multimodal.freeze_towers(module, config.vision == "trained")
    return module.to(device).eval()


def stream_weights(config: ModelConfig) -> None:
    """Load the model's weights one at a time, and then discard the model.

    Call it inside `hf_weights.watching_parameters`, whose callback receives each weight.
    """
    with _no_progress_bars():
        _from_tensors(load_skeleton(config), _open_dequantized(config, streaming=True), ())


@torch.no_grad()
def reload_weights(module: PreTrainedModel, folder: Path) -> None:
    """Overwrite the weights of `module` in place with those saved in `folder`."""
    module.load_state_dict(load_like(module, folder).state_dict())


def load_like(
    module: PreTrainedModel, folder: Path, skipped_layers: Collection[int] = ()
) -> PreTrainedModel:
    """Load the weights in `folder` into a new model with the class and config of `module`.

    It uses `from_pretrained`, which knows how names in checkpoints map to names in memory.
    """
    with _no_progress_bars():
        if skipped_layers:
            return _from_tensors(
                module, weight_files.open_tensors(str(folder), None), skipped_layers
            )
        return _from_pretrained(type(module), folder, config=copy.deepcopy(module.config))


def save_model(
    module: PreTrainedModel, chat: ChatFormat, folder: Path, with_weights: bool = True
) -> None:
    """Save the model and its tokenizer, with `chat.end_tokens` as the generation config's EOS."""
    generation = copy.deepcopy(module.generation_config)
    if chat.end_tokens and chat.end_tokens != (generation.eos_token_id,):
        generation.eos_token_id = list(chat.end_tokens)
    write_pretrained(module, generation, chat.tokenizer, folder, with_weights)


def write_pretrained(
    module: PreTrainedModel,
    generation: Any,
    tokenizer: Any,
    folder: Path,
    with_weights: bool = True,
) -> None:
    """Save a model with the given generation config and tokenizer."""
    original = module.generation_config
    # `save_pretrained` rejects generation settings that many published models have, such as a
    # temperature without `do_sample`. So save default settings, and then overwrite the file.
    module.generation_config = transformers.GenerationConfig()
    try:
        _save_pretrained(module, folder, with_weights)
    finally:
        module.generation_config = original
    generation.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


def save_classifier(
    module: PreTrainedModel, chat: ChatFormat, folder: Path, with_weights: bool = True
) -> None:
    """Save a reward model and its tokenizer."""
    _save_pretrained(module, folder, with_weights)
    chat.tokenizer.save_pretrained(folder)


def sample_weight_values(weight: torch.Tensor) -> bytes:
    """Return a few hundred evenly spaced values of `weight` as bytes, for `fingerprint`."""
    values = weight.detach().flatten()[:: max(1, weight.numel() // _VALUES_PER_TENSOR)]
    return values.cpu().numpy().tobytes()


def fingerprint(
    module: PreTrainedModel, chat: ChatFormat, weight_samples: Iterable[bytes] | None = None
) -> str:
    """Return a cheap hash that identifies a loaded model by its tokenizer and sampled weights.

    `weight_samples` replaces the samples from `module`, for a model that is sharded. The weights'
    names and order are ignored, because a new version of `transformers` may change them.
    """
    values = sorted(
        map(sample_weight_values, module.parameters()) if weight_samples is None else weight_samples
    )
    text = (
        chat.tokenizer.chat_template,
        chat.declared_eos_ids,
        sorted(chat.tokenizer.get_vocab().items()),
    )
    return hashlib.sha256(b"".join([ascii(text).encode(), *values])).hexdigest()


def _save_pretrained(module: PreTrainedModel, folder: Path, with_weights: bool) -> None:
    """Save a model. If `with_weights` is false, the caller must add float32 weights to `folder`."""
    with _no_progress_bars():
        module.save_pretrained(folder, state_dict=None if with_weights else {})
    if not with_weights:
        # `save_pretrained` has set the config's dtype to that of the first parameter.
        module.config.dtype = torch.float32
        module.config.save_pretrained(folder)


def _open_dequantized(config: ModelConfig, streaming: bool) -> dict[str, Any]:
    """Return a lazy slice for each of the model's tensors. Quantized ones read as float32."""
    settings = getattr(load_architecture(config), _QUANTIZATION_KEY, None)
    with _pretrained_args(config) as (name, _):
        tensors = weight_files.open_tensors(name, config.revision, streaming)
        return quantized_files.dequantize_lazily(tensors, settings) if settings else tensors


def _from_tensors(
    like: PreTrainedModel, tensors: dict[str, Any], skipped_layers: Collection[int]
) -> PreTrainedModel:
    """Build a model with the class and config of `like` from safetensors slices."""
    # 1-D tensors are read even in skipped layers, because some are buffers that the sampler on this
    # rank needs.
    read = {
        n: x
        for n, x in tensors.items()
        if len(x.get_shape()) < 2 or weight_files.get_layer_index(n) not in skipped_layers
    }
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Otherwise it logs every skipped weight.
    try:
        config = copy.deepcopy(like.config)
        module = _from_pretrained(type(like), None, skipped_layers, config=config, state_dict=read)
    finally:
        logging.set_verbosity(verbosity)
    module.name_or_path = module.config.name_or_path = like.config.name_or_path
    return module


def _from_pretrained(
    model_class: Any, name: str | Path | None, skipped_layers: Collection[int] = (), **options: Any
) -> PreTrainedModel:
    module, report = model_class.from_pretrained(
        name,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        output_loading_info=True,
        **options,
    )
    # `transformers` silently fills missing weights with random values.
    if missing := [
        key
        for key in report["missing_keys"]
        if weight_files.get_layer_index(key) not in skipped_layers
    ]:
        raise ValueError(f"Its files lack {len(missing)} of its weights, such as `{min(missing)}`.")
    if scales := quantized_files.find_unused_scales(report["unexpected_keys"], module.state_dict()):
        raise ValueError(
            f"It has scales, such as `{min(scales)}`, but no `{_QUANTIZATION_KEY}` or no quantized "
            "weights for them."
        )
    return module


@contextmanager
def _pretrained_args(config: ModelConfig) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the arguments for `from_pretrained`, and turn its errors into short `UserError`s."""
    name = os.path.expanduser(config.name or "")  # noqa: PTH111  # `Path` would drop a leading ./
    local = Path(name).is_dir()
    if not local and (name.startswith((".", os.sep)) or name.count("/") > 1 or Path(name).exists()):
        raise UserError(f"`model.name`: there is no folder at {Path(name).absolute()}.")
    # `transformers` would apply the adapter automatically, even if the folder also holds a full
    # model.
    if Path(name, ADAPTER_CONFIG).is_file() and not Path(name, CHECKPOINT_MANIFEST).exists():
        if any(Path(name).glob("model*.safetensors")):
            raise UserError(
                f"`model.name`: {name} holds an adapter as well as a full model, so it is unclear "
                "which is meant. Give each a folder of its own."
            )
        raise UserError(
            f"`model.name`: {name} holds an adapter, but a full model is needed here. Merge it "
            "with PEFT's `merge_and_unload()`, and save the result."
        )
    if local and not Path(name, "config.json").is_file():
        if Path(name, CHECKPOINT_MANIFEST).exists():
            raise UserError(
                f"`model.name`: {name} is a training checkpoint, not a full model. Convert it "
                "with `burnish export`."
            )
        if Path(name, RUN_FILE).is_file():
            raise UserError(f"`model.name`: {name} is a run's folder. {_suggest_model(Path(name))}")
        raise UserError(f"`model.name`: the folder {name} holds no config.json. Check the path.")
    try:
        with _no_progress_bars():
            yield name, {"revision": config.revision, "trust_remote_code": config.trust_remote_code}
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The Hub, JSON, safetensors and tokenizers raise their own types.
        raise UserError(f"`model.name`: cannot load {name}. {_explain(error, local)}") from error


def _suggest_model(run: Path) -> str:
    """Return a sentence that names a run's final model and its newest checkpoint."""
    newest = [*list_by_step(run / CHECKPOINTS).values()][-1:]
    found = [str(folder) for folder in (run / MODEL, *newest) if folder.is_dir()]
    return f"Give {' or '.join(found)}." if found else "It has not saved any weights yet."


def _explain(error: Exception, local: bool) -> str:
    if "trust_remote_code" in str(error):
        return "It comes with Python code. If you trust that, set model.trust_remote_code=true."
    if "model.safetensors" in str(error) and isinstance(error, OSError):
        return "It has no .safetensors weights, and pickled ones are never loaded."
    if "Unrecognized model" in str(error) and not local:
        return "It has no model config. If it is an adapter, download it, and give its folder."
    if isinstance(error, OSError) and not local:
        return (
            "It is not a folder, and the hub did not serve it. Check the name and the network, "
            f"and set HF_TOKEN for a gated or private model. ({first_line(error)})"
        )
    return first_line(error)


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Hide the progress bars that `transformers` shows for weights. Downloads keep theirs."""
    logging = transformers.utils.logging
    previous = logging.set_tqdm_hook(
        lambda make, args, kwargs: make(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
