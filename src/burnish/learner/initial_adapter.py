"""Continuing a LoRA adapter: loading its weights, and keeping them as the reference policy."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from burnish.distributed.weights import ModelWeights, local
from burnish.errors import UserError, first_line
from burnish.learner.checkpoint import restore_adapter
from burnish.model import lora


def load_initial_adapter(module: PreTrainedModel, folder: str, has_images: bool) -> None:
    """Overwrite the new adapter of `module`, which is not yet sharded, with the one in `folder`."""
    try:
        path = Path(folder).expanduser()
        restore_adapter(ModelWeights(module), path)
        if has_images and lora.adapts_towers(module, path):
            raise ValueError("it also adapts the vision tower, which LoRA leaves alone here")
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(
            f"`model.lora.adapter`: cannot load {folder} onto {module.name_or_path}: "
            f"{first_line(error)}"
        ) from None


def remember_adapter(weights: ModelWeights) -> Callable[[], AbstractContextManager[None]]:
    """Copy the LoRA adapter's current weights to host memory, for use as the reference policy.

    Returns a function that makes a context, inside which the model uses the copied weights.
    """

    def swap(values: dict[str, Tensor]) -> None:
        with weights.overwriting() as own:
            for name, weight in own.items():
                current = local(weight).to("cpu", copy=True)
                local(weight).copy_(values[name])
                values[name] = current

    other = {
        n: local(x).to("cpu", copy=True) for n, x in weights.local_weights(trained=True).items()
    }

    @contextmanager
    def with_initial_adapter() -> Iterator[None]:
        swap(other)
        try:
            yield
        finally:
            swap(other)

    return with_initial_adapter
