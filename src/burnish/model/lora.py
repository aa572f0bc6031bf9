"""LoRA, through PEFT. It puts its layers into the model in place, so that is still what we run."""

import copy
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.config.schema import LoraConfig
from burnish.errors import UserError, first_line
from burnish.model import multimodal

WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."


def add_adapter(module: PreTrainedModel, config: LoraConfig, seed: int) -> Any:
    """Freezes the rest. Returns PEFT's wrapper, which can switch the adapter off, and save it."""
    import peft

    assert config.rank
    # Some are a kind of linear layer that returns more than its product.
    routers = [
        n
        for n, m in module.named_modules()
        if isinstance(m, nn.Linear) and type(m) is not nn.Linear
    ]
    towers = multimodal.non_text_modules(module)
    excluded = "|".join(re.escape(name) for name in (*routers, *towers))
    settings = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=list(config.targets) or "all-linear",
        exclude_modules=rf"({excluded})(\..+)?" if towers else routers or None,
    )
    ends = (module.get_input_embeddings(), module.get_output_embeddings())
    names = [name for name, _ in (*module.named_modules(), *module.named_parameters())]
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # which it then sets right
            torch.manual_seed(seed)
            wrapper: Any = peft.get_peft_model(module, settings)
    except ValueError as error:
        cause = first_line(error).removesuffix("(")
        raise UserError(
            f"`model.lora.targets` should name linear layers. PEFT says: {cause:.300}"
        ) from None
    for target in config.targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise UserError(f"`model.lora.targets`: the model has no layer called `{target}`.")
    if (module.get_input_embeddings(), module.get_output_embeddings()) != ends:
        raise UserError("`model.lora.targets` cannot hold the embedding or the output layer.")
    if towers:
        # Engines read the saved targets, and refuse those that only a tower has.
        adapted, saved = wrapper.base_model.targeted_module_names, wrapper.peft_config["default"]
        saved.target_modules = {
            target
            for target in saved.target_modules
            if any(f".{name}".endswith(f".{target}") for name in adapted)
        }
    return wrapper.eval()


def save_adapter(wrapper: Any, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
    """With `weights`, by their names in the wrapped model, in place of its own."""
    state = {f"{_PREFIX}{name}": x for name, x in weights.items()} if weights else None
    # To know whether to save the embeddings, it would ask the hub.
    wrapper.save_pretrained(folder, save_embedding_layers=False, state_dict=state)
    (folder / "README.md").unlink(missing_ok=True)  # a blank model card


def rename_saved_weights(folder: Path, old_prefix: str, new_prefix: str) -> None:
    """Replace a prefix of the layer names in the adapter that is saved in `folder`."""
    if old_prefix != new_prefix:
        file, old, new = folder / WEIGHTS_FILE, _PREFIX + old_prefix, _PREFIX + new_prefix
        renamed = {name.replace(old, new, 1): x.clone() for name, x in load_file(file).items()}
        save_file(renamed, file, {"format": "pt"})


def read_adapter(module: PreTrainedModel, folder: Path, names: Iterable[str]) -> dict[str, Tensor]:
    """Read the saved adapter's weights, by their `names` in the wrapped `module`.

    Weights for a vision or audio tower are skipped, since they have no effect on text. PEFT's own
    reader goes by the layers that a module has, and a pipeline stage has only some.
    """
    towers = tuple(f"{_PREFIX}{name}." for name in multimodal.non_text_modules(module))
    stored = load_file(folder / WEIGHTS_FILE)
    saved = {name: weight for name, weight in stored.items() if not name.startswith(towers)}
    own = {_PREFIX + name.replace(".default.", "."): name for name in names}
    if saved.keys() != own.keys():
        raise ValueError(f"its adapter differs in `{min(saved.keys() ^ own.keys())}`")
    return {name: saved[key] for key, name in own.items()}


def merged(wrapper: Any) -> PreTrainedModel:
    """A copy on the CPU, with the adapter added into its weights."""
    memo = {
        id(p): nn.Parameter(p.detach().to("cpu", copy=True), False) for p in wrapper.parameters()
    }
    return copy.deepcopy(wrapper, memo).cpu().merge_and_unload()


@contextmanager
def with_merged_layers(module: nn.Module) -> Iterator[None]:
    """Within this, a plain layer with the same result stands in for each of PEFT's linear ones.

    Only for float32: in bfloat16, the sum would swallow a small adapter.
    """
    adapted: list[tuple[nn.Module, str, Any]] = [
        (parent, name, child)
        for parent in module.modules()
        for name, child in parent.named_children()
        if hasattr(child, "lora_A") and type(child.base_layer) is nn.Linear
    ]
    try:
        for parent, name, layer in adapted:
            plain = nn.Linear(layer.in_features, layer.out_features, device="meta")
            weight = layer.base_layer.weight + layer.get_delta_weight("default")
            plain.weight, plain.bias = nn.Parameter(weight, False), layer.base_layer.bias
            setattr(parent, name, plain)
        yield
    finally:
        for parent, name, layer in adapted:
            setattr(parent, name, layer)


def base_of(layer: Any) -> Any:
    """The model's own layer, whether or not PEFT has wrapped it."""
    return base_of(layer.base_layer) if hasattr(layer, "base_layer") else layer


def factors(layer: Any, which: str) -> list[Tensor]:
    """The weights of its adapter's `A` or `B`, if it has one."""
    return list(getattr(layer, f"lora_{which}", nn.Module()).parameters())


def keep_experts(bank: Any, own: slice) -> None:
    """Let a bank's adapters add only to these experts, which are all that it will have."""
    while hasattr(bank, "base_layer"):
        for method in ("get_delta_factors", "get_delta_weight"):
            if hasattr(bank, method):
                setattr(bank, method, partial(_of_experts, getattr(bank, method), own))
        bank = bank.base_layer


def _of_experts(method: Callable[..., Any], own: slice, *given: Any) -> Any:
    result = method(*given)
    if isinstance(result, Tensor):
        return result[own]
    return tuple(x[own] if isinstance(x, Tensor) else x for x in result)
