"""Runs the stock mixers of a hybrid model on batches of segments of one packed row.

A *mixer* is the module that takes the place of attention in a layer: linear attention, a
state-space layer or a short convolution. It carries a state from token to token, so it cannot run
on a packed row. But `transformers` lets it continue from the state in a cache. We call it once for
each batch of segments, with a cache that holds each segment's initial state.

Nothing here is written for one family. `checks/parity.py` verifies it on the loaded model.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, LinearAttentionLayer

from burnish.model import hf_head, hf_layers
from burnish.model.device import copy_to_device

MixerState = tuple[Tensor, ...]
"""A mixer's state: the last inputs to its convolution, and then its recurrent state if it has one.
Both are [batch, ...]."""
_DEFAULT_CHUNK = 64
"""The chunk size of linear attention, which `transformers` does not store on the mixer."""


def find_mixers(module: PreTrainedModel) -> list[nn.Module]:
    """Return the mixers of the model's decoder layers. A model that has any is a hybrid."""
    return [mixer for layer in hf_layers.layer_stack(module) for mixer in mixers_of(layer)]


def mixers_of(layer: nn.Module) -> list[nn.Module]:
    """Return the children of a decoder layer that have a convolution and take a cache."""
    return [
        child
        for child in layer.children()
        if hasattr(child, "layer_idx")
        and any(isinstance(x, nn.Conv1d) for x in child.children())
        and _cache_argument(type(child).forward)
    ]


def state_bytes(module: PreTrainedModel, dtype: torch.dtype) -> int:
    """Return the bytes of one sequence's state in all mixers, computed from their shapes alone."""
    total = 0
    mixer: Any
    for mixer in find_mixers(module):
        convolutions = (x for x in mixer.children() if isinstance(x, nn.Conv1d))
        total += dtype.itemsize * sum(x.in_channels * x.kernel_size[0] for x in convolutions)
        # The recurrent state is float32: a matrix for each head of linear attention, or a vector
        # for each channel of a state-space layer.
        for sizes in (("value_dim", "head_k_dim"), ("intermediate_size", "ssm_state_size")):
            total += 4 * getattr(mixer, sizes[0], 0) * getattr(mixer, sizes[1], 0)
    return total


def chunk_tokens(module: PreTrainedModel) -> int:
    """Return the recurrent mixers' chunk size, or 1 if no mixer is recurrent.

    The mixers pad each segment to a multiple of this many tokens.
    """
    recurrent = (mixer for mixer in find_mixers(module) if hasattr(mixer, "A_log"))
    return max((getattr(mixer, "chunk_size", _DEFAULT_CHUNK) for mixer in recurrent), default=1)


@cache
def _cache_argument(forward: Callable[..., Any]) -> str:
    """Return the name of a `forward` method's cache argument, or "" if it has none."""
    parameters = inspect.signature(forward).parameters
    return next((name for name in hf_head.CACHE_NAMES if name in parameters), "")


class _FunctionalCacheLayer(LinearAttentionLayer):
    """A mixer's cache that is updated out of place, so that gradients flow through its states.

    The stock cache overwrites its tensors in place. A mixer still overwrites them itself when it
    decodes a single token.
    """

    def __init__(self, initial: MixerState) -> None:
        # Skip the base class's `__init__`, which would create a token counter on every mixer call.
        conv, recurrent = (*initial, None, None)[:2]
        self.conv_states, self.recurrent_states = {0: conv}, {0: recurrent}
        self.has_previous_state, self.record_past = {0: bool(initial)}, False

    def increase_count(self, state_idx: int) -> None:
        """Do nothing, as no mixer depends on how many tokens it has seen."""

    @property
    def state(self) -> MixerState:
        return tuple(x for x in (self.conv_states[0], self.recurrent_states[0]) if x is not None)

    def update_conv_state(
        self, conv_states: Tensor, state_idx: int = 0, conv_kernel_size: Any = None, **_: Any
    ) -> Tensor:
        if self.has_previous_state[state_idx]:
            conv_states = torch.cat([self.conv_states[0], conv_states], -1)  # type: ignore[list-item]
        elif (missing := conv_kernel_size - conv_states.shape[-1]) > 0:
            conv_states = nn.functional.pad(conv_states, (missing, 0))
        self.conv_states[0] = conv_states[..., -conv_kernel_size:]
        return conv_states

    def update_recurrent_state(self, recurrent_states: Any, state_idx: int = 0, **_: Any) -> Tensor:
        self.recurrent_states[state_idx] = recurrent_states
        return recurrent_states


class SegmentBatches:
    """Batches of segments of a packed row. Within a batch, all segments have one length."""

    def __init__(self, batches: Sequence[Sequence[Sequence[int]]], device: torch.device) -> None:
        """Each of `batches` is a list of segments, and a segment lists token indices in the row.

        Every token of the row must be in some segment. If a token is in several, `join` takes its
        first output.
        """
        self._shapes = [(len(batch), len(batch[0])) for batch in batches]
        order = [row for batch in batches for segment in batch for row in segment]
        first = {row: index for index, row in reversed(list(enumerate(order)))}
        self._order = self._inverse = None
        if order != list(range(len(order))):
            self._order = copy_to_device(torch.tensor(order), device)
            self._inverse = copy_to_device(
                torch.tensor([first[row] for row in range(len(first))]), device
            )

    def split(self, packed: Tensor) -> list[Tensor]:
        """Gather [1, tokens, width] into a tensor [segments, length, width] for each batch."""
        rows = packed[0] if self._order is None else packed[0].index_select(0, self._order)
        parts = rows.split([segments * length for segments, length in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def join(self, batches: Sequence[Tensor]) -> Tensor:
        """Undo `split`: combine one tensor per batch into the packed row [1, tokens, width]."""
        rows = torch.cat([batch.flatten(0, 1) for batch in batches])
        return (rows if self._inverse is None else rows.index_select(0, self._inverse))[None]


class MixerLayout(ABC):
    """Runs the mixers in one forward pass, as an `AttentionLayout` runs the attention layers."""

    def __init__(self, batches: SegmentBatches) -> None:
        self._batches = batches

    @abstractmethod
    def run_batches(self, layer_index: int, calls: Sequence["MixerCall"]) -> None:
        """Run a mixer's `calls`, one per batch, passing each the state before its segments."""

    def around_layers(self, layer_scope: hf_layers.LayerScope | None) -> hf_layers.LayerScope:
        """Extend `layer_scope`, so that each layer's mixers run through `mix`."""

        @contextmanager
        def extended(layer: nn.Module) -> Iterator[None]:
            forwards = {mixer: partial(self.mix, mixer) for mixer in mixers_of(layer)}
            with ExitStack() as stack:
                if layer_scope:
                    stack.enter_context(layer_scope(layer))
                stack.enter_context(hf_layers.override_forwards(forwards))
                yield

        return extended

    def mix(self, mixer: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        """Run `mixer` over the packed row `hidden_states`, [1, tokens, hidden].

        The mixer's linear projections act on each token independently, so they run once over the
        whole row. That keeps their matmuls large, and lets the activation cache and LoRA treat them
        like any other linear layer.
        """
        projections = _HoistedProjections(mixer, hidden_states, self._batches)
        calls = [MixerCall(mixer, projections, n) for n in range(len(projections.inputs))]
        self.run_batches(mixer.layer_idx, calls)
        return projections.project_output([call.output for call in calls])


class _HoistedProjections:
    """Runs a mixer's `in_proj*` and `out_proj` once on the packed row, and not once per batch."""

    def __init__(self, mixer: nn.Module, packed: Tensor, batches: SegmentBatches) -> None:
        self._mixer, self._packed, self._batches = mixer, packed, batches
        self._layers = dict(mixer.named_children())
        self._projected: dict[str, list[Tensor]] = {}
        self.inputs = batches.split(packed)

    @contextmanager
    def for_batch(self, index: int) -> Iterator[None]:
        """Patch the mixer for batch `index`: reuse the row's input projections, skip `out_proj`."""
        replaced: dict[str, Any] = {
            name: partial(self._project_input, name, index)
            for name in self._layers
            if name.startswith("in_proj")
        }
        if "out_proj" in self._layers:
            replaced["out_proj"] = lambda x: x
        vars(self._mixer).update(replaced)  # An attribute hides the submodule of the same name.
        try:
            yield
        finally:
            for name in replaced:
                del vars(self._mixer)[name]

    def project_output(self, outputs: Sequence[Tensor]) -> Tensor:
        packed = self._batches.join(outputs)
        return self._layers["out_proj"](packed) if "out_proj" in self._layers else packed

    def _project_input(self, name: str, index: int, x: Tensor) -> Tensor:
        if x is not self.inputs[index]:  # The mixer has changed its input first.
            return self._layers[name](x)
        if name not in self._projected:
            self._projected[name] = self._batches.split(self._layers[name](self._packed))
        return self._projected[name][index]


class MixerCall:
    """One call of a stock mixer, on one batch of segments."""

    output: Tensor

    def __init__(self, mixer: Any, projections: _HoistedProjections, index: int) -> None:
        self._mixer, self._projections, self._index = mixer, projections, index

    def __call__(self, initial: MixerState) -> MixerState:
        """Run the mixer on the batch from the state `initial`, and return the final state.

        An empty `initial` means that the segments start their sequences. If the segments have one
        token, the mixer may overwrite `initial`, and has no gradient.
        """
        mixer, layer = self._mixer, _FunctionalCacheLayer(initial)
        forward = type(mixer).forward  # `mixer.forward` is overridden with `MixerLayout.mix`.
        cache = {_cache_argument(forward): Cache(layers=[layer] * (mixer.layer_idx + 1))}
        with self._projections.for_batch(self._index):
            self.output = forward(mixer, self._projections.inputs[self._index], **cache)
        return layer.state
