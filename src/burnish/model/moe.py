"""Mixture-of-experts (MoE) routing: load metrics, the auxiliary losses, and routing replay.

In most `transformers` families, an MoE block has a router and a fused experts module, whose weights
have one row per expert. We wrap each router. `record_routes` records its choices in sampling, and
`RouterStats` counts and replays them in training. A token counts once for each sequence that
contains it, so prefix sharing changes no result.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from burnish.config.schema import MoeConfig
from burnish.errors import UserError
from burnish.model.device import copy_to_device
from burnish.model.experts import is_fused
from burnish.model.lora import get_base_layer
from burnish.model.network import LayerContext
from burnish.model.prefix_tree import PrefixTree
from burnish.types import ExpertRoutes, Metrics

_NOT_FORCED = -1
"""In routing replay, marks an expert choice that was not recorded and is left to the router."""


class RouterOutput(NamedTuple):
    """A router's logits [n, experts], and its chosen experts' weights and indices [n, top_k]."""

    logits: Tensor
    weights: Tensor
    chosen: Tensor


Interceptor = Callable[["RouterWrapper", Tensor], RouterOutput]
"""A function that is called in place of an MoE router. It may call `RouterWrapper.run`."""


class RouterWrapper:
    """Replaces a router's `forward`, to run it in float32 and to let us intercept its calls.

    In bfloat16, rounding would change which experts are chosen.
    """

    def __init__(self, router: nn.Module, number: int, experts: int, top_k: int) -> None:
        """`number` is the router's index among the model's routers."""
        self._router, self.number, self.experts, self.top_k = router, number, experts, top_k
        self.interceptor: Interceptor | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, hidden: Tensor) -> RouterOutput:
        with torch.autocast(hidden.device.type, enabled=False):
            return self.interceptor(self, hidden) if self.interceptor else self.run(hidden)

    def run(self, hidden: Tensor) -> RouterOutput:
        """Run the router's own `forward`."""
        return RouterOutput(*type(self._router).forward(self._router, hidden.float()))


def expert_modules(module: nn.Module) -> list[Any]:
    """Return the fused experts module of each MoE block, or its LoRA wrapper if it has one."""
    return [experts for _, experts in _blocks(module)]


def routers(module: nn.Module) -> list[nn.Module]:
    """Return each router that `wrap_routers` has wrapped, or its LoRA wrapper if it has one."""
    children = (child for block, _ in _blocks(module) for child in block.children())
    return [child for child in children if isinstance(get_base_layer(child).forward, RouterWrapper)]


def _router_wrappers(module: nn.Module) -> list[RouterWrapper]:
    """Return the wrappers that replace the routers' `forward`, in layer order."""
    return [get_base_layer(router).forward for router in routers(module)]


@torch.no_grad()
def wrap_routers(module: PreTrainedModel) -> None:
    """Wrap the `forward` of all routers, or of none if any router has an unknown form.

    Hash routers, which look the experts up by token id, are left as they are: they make no choice
    that could be balanced or replayed.
    """
    probe = torch.zeros(2, module.config.get_text_config().hidden_size, device=module.device)
    found: dict[nn.Module, RouterWrapper] = {}
    for block, experts in _blocks(module):
        router = getattr(block, "gate", None) or getattr(block, "router", None)
        if router and "input_ids" in inspect.signature(router.forward).parameters:
            continue
        result = router(probe) if router and type(router) is not nn.Linear else None
        if not router or not isinstance(result, tuple) or len(result) != len(RouterOutput._fields):
            return
        (logits, weights, chosen), count = result, get_base_layer(experts).num_experts
        has_shapes = logits.shape == (2, count) and weights.shape == chosen.shape
        if not has_shapes or chosen.is_floating_point():
            return
        found[router] = RouterWrapper(router, len(found), count, chosen.shape[1])
    for router, wrapper in found.items():
        router.forward = wrapper


def _blocks(module: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Return each MoE block with its fused experts module."""
    return [
        (block, child)
        for block in module.modules()
        if get_base_layer(block) is block
        for child in block.children()
        if is_fused(get_base_layer(child))
    ]


@contextmanager
def _intercepting(wrappers: Sequence[RouterWrapper], interceptor: Interceptor) -> Iterator[None]:
    try:
        for wrapper in wrappers:
            wrapper.interceptor = interceptor
        yield
    finally:
        for wrapper in wrappers:
            wrapper.interceptor = None


@contextmanager
def record_routes(module: nn.Module, enabled: bool) -> Iterator[list[bytes]]:
    """Record the experts that one forward pass routes its tokens to, for `moe.replay`.

    On exit, the yielded list holds each token's experts, as int16 [routers, top_k]. Unless
    `enabled`, it stays empty.
    """
    if not enabled:
        yield []
        return
    wrappers, experts, routes = _router_wrappers(module), {}, list[bytes]()

    def record(wrapper: RouterWrapper, hidden: Tensor) -> RouterOutput:
        routed = wrapper.run(hidden)
        experts[wrapper] = routed.chosen
        return routed

    with _intercepting(wrappers, record):
        yield routes
    chosen = torch.stack([experts[wrapper] for wrapper in wrappers], 1)
    routes += [row.tobytes() for row in chosen.short().cpu().numpy()]


@dataclass(frozen=True)
class RoutingSpec:
    """The number and shape of the whole model's routers, and the `moe` settings.

    A pipeline stage holds only some of these routers.
    """

    count: int
    experts: int
    top_k: int
    aux_coef: float
    z_coef: float
    replay: bool


def find_routers(module: PreTrainedModel, settings: MoeConfig) -> RoutingSpec | None:
    """Describe the wrapped routers of `module`, or return None if it has none.

    Raises `UserError` if the `moe` settings cannot be applied to this model.
    """
    wrappers, name = _router_wrappers(module), type(module).__name__
    if not wrappers:
        if settings != MoeConfig():
            raise UserError(f"`moe` would do nothing: {name} has no routers that Burnish knows.")
        return None
    first, count, width = wrappers[0], len(wrappers), module.config.get_text_config().hidden_size
    if settings.replay and not _supports_replay(first, torch.ones(1, width, device=module.device)):
        raise UserError(f"`moe.replay`: the routers of {name} do not choose by top-k. Turn it off.")
    return RoutingSpec(count, first.experts, first.top_k, **settings.model_dump())


@torch.no_grad()
def _supports_replay(wrapper: RouterWrapper, hidden: Tensor) -> bool:
    """Return whether the router picks experts with `topk`, which routing replay overrides."""
    wanted = (wrapper(hidden).chosen + 1) % wrapper.experts
    with _ForcedTopK(wanted, wrapper.experts):
        return wrapper(hidden).chosen.equal(wanted)


class RouterStats:
    """Collects expert loads over one update, and applies the router losses and routing replay."""

    def __init__(self, routers: RoutingSpec, device: torch.device, token_weight: float) -> None:
        """`token_weight` is 1 / the number of ranks that run each token, so it counts only once."""
        self.routers, self._device, self._token_weight = routers, device, token_weight
        self.sums = torch.zeros(routers.count, routers.experts + 3, device=device).double()
        """One row per router: each expert's token count, the load-balancing loss, the z-loss, and
        the number of tokens whose experts replay changed."""
        self._aux_weights: Tensor | None = None
        self._z_weight = 0.0
        self._aux_scale = self._z_scale = 1.0

    def enable_aux_loss(self, totals: Tensor, scale: float) -> None:
        """Enable the load-balancing auxiliary loss for the following passes.

        `totals` is the sum over ranks of `sums`, from an earlier pass over the same tokens. `scale`
        multiplies the gradient.

        The loss is the mean over routers of E sum_e f_e P_e, where f_e is the fraction of all
        tokens that go to expert e, and P_e is its mean softmax probability (Fedus et al. 2022).
        """
        routers, counts = self.routers, totals[:, :-3]
        tokens = (counts.sum(1, keepdim=True) / routers.top_k).clamp_min(1)
        self._aux_weights = (routers.experts * counts / tokens**2 / routers.count).float()
        self._aux_scale = scale * routers.aux_coef

    def enable_z_loss(self, tokens: int, scale: float) -> None:
        """Enable the router z-loss for the following passes, which cover `tokens` on all ranks.

        The loss is the sum over routers of the mean over tokens of logsumexp(logits)^2 (Zoph et
        al. 2022). `scale` multiplies the gradient.
        """
        self._z_weight, self._z_scale = 1 / max(1, tokens), scale * self.routers.z_coef

    def metrics(self, totals: Tensor) -> Metrics:
        """Return the `moe/` metrics from `totals`, the sum over ranks of `sums`."""
        counts, (aux, z, rerouted) = totals[:, :-3], totals[:, -3:].sum(0)
        if not counts.any():
            return {}
        found = {
            "moe/load_max": (counts.amax(1) / counts.mean(1)).max(),
            "moe/idle_experts": (counts == 0).double().mean(),
        }
        if self._aux_weights is not None:
            found["moe/aux_loss"] = aux
        if self._z_weight:
            found["moe/z_loss"] = z
        if self.routers.replay:
            found["moe/rerouted"] = rerouted * self.routers.top_k / counts.sum()
        return {name: value.item() for name, value in found.items()}

    def layer_context(self, tree: PrefixTree, routes: Sequence[ExpertRoutes]) -> LayerContext:
        """Return a per-layer context that records and replays MoE routing in one micro-batch.

        `routes` belong to the tree's first sequences. Any further sequences are padding.
        """
        paths = tree.paths[: len(routes)]
        indices = torch.tensor([index for path in paths for index in path], dtype=torch.long)
        occurrences = indices.bincount(minlength=len(tree.tokens))
        counts = copy_to_device(occurrences * self._token_weight, self._device)
        forced = self._replay_table(len(tree.tokens), paths, routes) if any(routes) else None
        seen: set[tuple[int, int]] = set()  # A recomputed layer must not be counted twice.

        def route(rows: slice, wrapper: RouterWrapper, hidden: Tensor) -> RouterOutput:
            n = wrapper.number
            wanted = None if forced is None else _slice_padded(forced[:, n], rows, _NOT_FORCED)
            with _ForcedTopK(wanted, wrapper.experts) as forcing:
                logits, weights, chosen = wrapper.run(hidden)
            token_counts = _slice_padded(counts, rows, 0)
            aux = z = token_counts.new_zeros(())
            if self._aux_weights is not None:
                aux = logits.softmax(-1) @ self._aux_weights[n] @ token_counts
                weights = _AttachLoss.apply(weights, aux, self._aux_scale)
            if self._z_weight:
                z = logits.logsumexp(-1).square() @ token_counts * self._z_weight
                weights = _AttachLoss.apply(weights, z, self._z_scale)
            if (n, rows.start) not in seen:
                seen.add((n, rows.start))
                sums, token_counts = self.sums[n], token_counts.double()
                sums.index_add_(0, chosen.flatten(), token_counts.repeat_interleave(wrapper.top_k))
                sums[-3] += aux.detach()
                sums[-2] += z.detach()
                sums[-1] += (token_counts * forcing.changed).sum()
            return RouterOutput(logits, weights, chosen)

        return lambda layer, rows: _intercepting(_router_wrappers(layer), partial(route, rows))

    def _replay_table(
        self, tokens: int, paths: Sequence[list[int]], routes: Sequence[ExpertRoutes]
    ) -> Tensor:
        """Return the experts to replay, [tokens, routers, top_k].

        A token that several sequences share takes its route from the last of them.
        """
        table = np.full((tokens, self.routers.count * self.routers.top_k), _NOT_FORCED, np.int16)
        for path, route in zip(paths, routes, strict=True):
            if route:
                table[path] = np.frombuffer(b"".join(route), np.int16).reshape(len(path), -1)
        return copy_to_device(torch.from_numpy(table), self._device).view(
            tokens, self.routers.count, -1
        )


def _slice_padded(table: Tensor, rows: slice, padding: int) -> Tensor:
    """Return `table[rows]`, filled up with `padding` where `rows` goes past the table's end.

    That can happen on the last ranks under context parallelism.
    """
    own = table[rows]
    missing = rows.stop - rows.start - len(own)
    return torch.cat([own, own.new_full((missing, *own.shape[1:]), padding)])


class _ForcedTopK(TorchFunctionMode):
    """Makes a router's `topk` call return the `wanted` experts, with their actual scores.

    The router then computes their weights by its own formula, so the weights keep their gradient.
    """

    def __init__(self, wanted: Tensor | None, experts: int) -> None:
        super().__init__()
        self._wanted, self._experts = wanted, experts
        self.changed: Tensor | int = 0
        """For each token, whether the router would have chosen other experts."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, wanted = func(*args, **kwargs or {}), self._wanted
        if wanted is None or func not in (torch.topk, Tensor.topk):
            return result
        if result.indices.shape != wanted.shape or args[0].shape[-1] != self._experts:
            return result  # This call chooses groups of experts, not experts.
        chosen = torch.where(wanted == _NOT_FORCED, result.indices, wanted)
        self.changed = (chosen.sort().values != result.indices.sort().values).any(-1)
        return type(result)((args[0].gather(-1, chosen), chosen))


class _AttachLoss(torch.autograd.Function):
    """An identity on `x` that also backpropagates `scale * loss` when the gradient of `x` arrives.

    This works on any pipeline stage, and in a layer that is recomputed.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.new_full((), ctx.scale, dtype=torch.float32), None
