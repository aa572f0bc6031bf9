"""Noting the experts that each token goes to as it is sampled, for `moe.replay`."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from burnish.model.cached_prefix import CachedPrefix, Continuation
from burnish.model.decoder import Decoder
from burnish.model.kv_cache import SequencePosition
from burnish.model.moe_experts import Routed, Switch
from burnish.model.moe_routing import as_routes, listening
from burnish.model.prefix_tree import build_tree
from burnish.types import Routes, TokenIds


class RoutedDecoder:
    def __init__(self, inner: Decoder, switches: Sequence[Switch]) -> None:
        self._inner, self._switches = inner, switches
        self._prompts: dict[int, list[bytes]] = {}
        self._responses: dict[tuple[int, int], list[bytes]] = {}
        self._seated: Sequence[SequencePosition] = ()

    def routes(self, cursor: SequencePosition) -> Routes:
        return (*self._prompts[cursor.slot], *self._responses.pop(cursor[:2], ()))

    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        logits, routes = self._noting(lambda: self._inner.prefill(prompts))
        for slot, path in zip(prompts, build_tree(list(prompts.values())).paths, strict=True):
            self._prompts[slot] = [routes[place] for place in path]
        return logits

    def seat(self, cursors: Sequence[SequencePosition], steps: int) -> None:
        self._seated = cursors
        self._inner.seat(cursors, steps)

    def step(self, tokens: Tensor) -> Tensor:
        logits, routes = self._noting(lambda: self._inner.step(tokens))
        for cursor, route in zip(self._seated, routes, strict=True):
            self._responses.setdefault(cursor[:2], []).append(route)
        return logits

    def past(self, cursor: SequencePosition) -> CachedPrefix:
        raise NotImplementedError("each turn is prefilled anew")

    def resume(self, prompts: Sequence[Continuation]) -> Tensor:
        raise NotImplementedError("each turn is prefilled anew")

    def _noting(self, work: Callable[[], Tensor]) -> tuple[Tensor, list[bytes]]:
        chosen = {}

        def note(switch: Switch, run: Callable[[], Routed]) -> Routed:
            routed = run()
            chosen[switch] = routed.chosen
            return routed

        with listening(self._switches, note):
            return work(), as_routes([chosen[switch] for switch in self._switches])
