"""Watching and steering the routers of a mixture of experts: load, the auxiliary loss, and replay.

A token counts once for each sequence that it is in, so sharing a prefix changes nothing.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from burnish.config.schema import MoeConfig
from burnish.errors import UserError
from burnish.model import moe_experts
from burnish.model.device import send
from burnish.model.moe_experts import Listener, Routed, Switch
from burnish.model.network import Watch
from burnish.model.prefix_tree import PrefixTree
from burnish.types import Metrics, Routes

_FREE = -1
"""In place of an expert's number: the router chooses."""


@contextmanager
def listening(switches: Sequence[Switch], listener: Listener) -> Iterator[None]:
    try:
        for switch in switches:
            switch.listener = listener
        yield
    finally:
        for switch in switches:
            switch.listener = None


def as_routes(chosen: Sequence[Tensor]) -> list[bytes]:
    """From each router's choices [n, k], to each token's."""
    return [row.tobytes() for row in torch.stack(list(chosen), 1).short().cpu().numpy()]


@dataclass(frozen=True)
class Routers:
    """Of a whole model, though a pipeline stage has only some."""

    count: int
    experts: int
    top_k: int
    aux_coef: float = 0.0
    replay: bool = False


def find_routers(module: PreTrainedModel, settings: MoeConfig) -> Routers | None:
    """Of a module that has its switches."""
    switches, name = moe_experts.switches(module), type(module).__name__
    if not switches:
        if settings != MoeConfig():
            raise UserError(f"`moe` would do nothing: {name} has no routers that Burnish knows.")
        return None
    first, width = switches[0], module.config.get_text_config().hidden_size
    if settings.replay and not _obeys(first, torch.ones(1, width, device=module.device)):
        raise UserError(f"`moe.replay`: the routers of {name} do not choose by top-k. Turn it off.")
    return Routers(len(switches), first.experts, first.top_k, settings.aux_coef, settings.replay)


@torch.no_grad()
def _obeys(switch: Switch, hidden: Tensor) -> bool:
    wanted = (switch(hidden).chosen + 1) % switch.experts
    with _Forcing(wanted, switch.experts):
        return switch(hidden).chosen.equal(wanted)


class RouterStats:
    """What the routers did in one update."""

    def __init__(self, routers: Routers, device: torch.device, share: float) -> None:
        """Each token counts as `share`, since so many ranks see it."""
        self.routers, self._device, self._share = routers, device, share
        self.sums = torch.zeros(routers.count, routers.experts + 2, device=device).double()
        """For each router: its experts' tokens, its auxiliary loss, and the tokens that replay
        sent elsewhere."""
        self._slopes: Tensor | None = None
        self._scale = 1.0

    def balance(self, totals: Tensor, scale: float) -> None:
        """Add the auxiliary loss to the passes to come. `totals` are all ranks' `sums` from a pass
        over the same tokens, and `scale` multiplies the gradient.

        The loss is the mean over routers of E sum_e f_e P_e, where f_e is the share of all tokens
        that go to expert e, and P_e is the mean of its softmax probability (Fedus et al. 2022).
        """
        routers, counts = self.routers, totals[:, :-2]
        tokens = (counts.sum(1, keepdim=True) / routers.top_k).clamp_min(1)
        self._slopes = (routers.experts * counts / tokens**2 / routers.count).float()
        self._scale = scale * routers.aux_coef

    def metrics(self, totals: Tensor) -> Metrics:
        counts, aux, rerouted = totals[:, :-2], totals[:, -2].sum(), totals[:, -1].sum()
        if not counts.any():
            return {}
        found = {
            "moe/load_max": (counts.amax(1) / counts.mean(1)).max(),
            "moe/idle_experts": (counts == 0).double().mean(),
            **({"moe/aux_loss": aux} if self._slopes is not None else {}),
            **(
                {"moe/rerouted": rerouted * self.routers.top_k / counts.sum()}
                if self.routers.replay
                else {}
            ),
        }
        return {name: value.item() for name, value in found.items()}

    def watch(self, tree: PrefixTree, routes: Sequence[Routes]) -> Watch:
        """For a micro-batch. `routes` are those of its first sequences; any others are filler."""
        paths = tree.paths[: len(routes)]
        places = torch.tensor([place for path in paths for place in path], dtype=torch.long)
        counts = send(places.bincount(minlength=len(tree.tokens)) * self._share, self._device)
        forced = self._forced(len(tree.tokens), paths, routes) if any(routes) else None
        seen: set[tuple[int, int]] = set()  # a recomputed layer comes again

        def route(rows: slice, switch: Switch, run: Callable[[], Routed]) -> Routed:
            wanted = None if forced is None else _rows(forced[:, switch.number], rows, _FREE)
            with _Forcing(wanted, switch.experts) as forcing:
                routed = run()
            weights, first = _rows(counts, rows, 0), (switch.number, rows.start) not in seen
            seen.add((switch.number, rows.start))
            aux = weights.new_zeros(())
            if self._slopes is not None:
                aux = routed.logits.softmax(-1) @ self._slopes[switch.number] @ weights
                routed = routed._replace(weights=_WithLoss.apply(routed.weights, aux, self._scale))
            if first:
                sums, each = self.sums[switch.number], weights.double()
                sums.index_add_(0, routed.chosen.flatten(), each.repeat_interleave(switch.top_k))
                sums[-2] += aux.detach()
                sums[-1] += (each * forcing.changed).sum()
            return routed

        def watch(layer: nn.Module, rows: slice) -> Any:
            return listening(moe_experts.switches(layer), partial(route, rows))

        return watch

    def _forced(self, tokens: int, paths: Sequence[list[int]], routes: Sequence[Routes]) -> Tensor:
        """[tokens, routers, k]. A shared token takes the route that its last sequence has."""
        table = np.full((tokens, self.routers.count * self.routers.top_k), _FREE, np.int16)
        for path, route in zip(paths, routes, strict=True):
            if route:
                table[path] = np.frombuffer(b"".join(route), np.int16).reshape(len(path), -1)
        return send(torch.from_numpy(table), self._device).view(tokens, self.routers.count, -1)


def _rows(table: Tensor, rows: slice, padding: int) -> Tensor:
    """Under context parallelism, the last ranks' rows may lie past the end."""
    own = table[rows]
    return torch.cat(
        [own, own.new_full((rows.stop - rows.start - len(own), *own.shape[1:]), padding)]
    )


class _Forcing(TorchFunctionMode):
    """Within this, a router's top-k gives `wanted`, with their own scores. So it makes their
    weights by its own formula, and they still have a gradient."""

    def __init__(self, wanted: Tensor | None, experts: int) -> None:
        super().__init__()
        self._wanted, self._experts = wanted, experts
        self.changed: Tensor | int = 0
        """For each token, whether the router would have chosen others."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result, wanted = func(*args, **kwargs or {}), self._wanted
        if wanted is None or func not in (torch.topk, Tensor.topk):
            return result
        if result.indices.shape != wanted.shape or args[0].shape[-1] != self._experts:
            return result  # it is choosing groups of experts
        chosen = torch.where(wanted == _FREE, result.indices, wanted)
        self.changed = (chosen.sort().values != result.indices.sort().values).any(-1)
        return type(result)((args[0].gather(-1, chosen), chosen))


class _WithLoss(torch.autograd.Function):
    """Passes `x` on. When a gradient comes back to it, `loss` is differentiated too.

    That works on any pipeline stage, and in a layer that is recomputed.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.new_full((), ctx.scale, dtype=torch.float32), None
