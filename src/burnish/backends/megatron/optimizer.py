"""Wraps Megatron's gradient buffers and optimizer, and converts its state for checkpoints."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from torch import Tensor

from burnish.backends.megatron.settings import MegatronConfigs
from burnish.backends.megatron.weights import CpuOffloader, MegatronWeights, ParameterSlices
from burnish.learner.checkpoint import load_optimizer_state

_MOMENTS = ("exp_avg", "exp_avg_sq")


class DdpModelChunks:
    """A rank's model chunks in Megatron's `DistributedDataParallel`, with their optimizer."""

    def __init__(self, chunks: Sequence[Any], configs: MegatronConfigs) -> None:
        config, ddp_config = chunks[0].config, configs.data_parallel()
        self.chunks = [
            DistributedDataParallel(config, ddp_config, chunk, disable_bucketing=number > 0)
            for number, chunk in enumerate(chunks)
        ]
        config.finalize_model_grads_func = finalize_model_grads
        if ddp_config.overlap_grad_reduce:
            no_syncs = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]
        self.optimizer = get_megatron_optimizer(configs.optimizer(), self.chunks)
        chained = self.optimizer.chained_optimizers
        self.sub_optimizers = [inner for inner in chained if not inner.is_stub_optimizer]
        """The chained optimizers: one for the dense weights, and one for any experts."""
        self.main = self._find_main_slices(configs.uses_distributed_optimizer)
        """The float32 parameters, or slices of them, that this rank's optimizer updates."""
        self.masters = None if config.params_dtype == torch.float32 else self.main
        """The float32 master weights, or None if the parameters are float32 themselves."""

    def _find_main_slices(self, distributed: bool) -> ParameterSlices:
        if not distributed:
            parameters = chain.from_iterable(chunk.parameters() for chunk in self.chunks)
            return ParameterSlices({p: getattr(p, "main_param", p) for p in parameters})
        values: dict[Tensor, Tensor] = {}
        starts: dict[Tensor, int] = {}
        for inner in self.sub_optimizers:
            buckets = (x for buffer in inner.gbuf_ranges for x in chain(*buffer.values()))
            starts |= {p: x["param"].start for b in buckets for p, x in b["param_map"].items()}
            parameters = chain(*inner.model_fp32_groups, *inner.model_float16_groups)
            shards = chain(*inner.shard_fp32_groups, *inner.shard_fp32_from_float16_groups)
            values |= zip(parameters, shards, strict=True)
        return ParameterSlices(values, starts)


class MegatronOptimizer:
    """Implements the learner's `Optimizer` protocol with Megatron's optimizer."""

    def __init__(self, models: DdpModelChunks, weights: MegatronWeights, offload: str) -> None:
        self._models, self._weights = models, weights
        self._optimizer, self._config = models.optimizer, models.optimizer.config
        values, starts = models.main
        self._moments = {
            kind: ParameterSlices({p: torch.zeros_like(x) for p, x in values.items()}, starts)
            for kind in (_MOMENTS if self._config.optimizer == "adam" else ())
        }
        self._install_state(0)
        moments = (x for slices in self._moments.values() for x in slices.tensors.values())
        self._moment_offloader = CpuOffloader(moments if offload != "none" else ())
        buffers = (x for c in models.chunks for x in (*c.buffers, *c.expert_parallel_buffers))
        grads = (x.grad_data for x in buffers if offload == "parameters")
        self._grad_offloader, self._updating = CpuOffloader(grads, keep_values=False), ExitStack()

    def prepare(self) -> None:
        """Load any offloaded weights, and zero the gradient buffers for a new update."""
        self._updating.enter_context(self._weights.offloader.using(changing=True))
        self._updating.enter_context(self._grad_offloader.using())
        for chunk in self._models.chunks:
            chunk.zero_grad_buffer()

    def step(self, lr: float) -> Tensor:
        """Update the weights, unless the gradient norm is not finite. Returns that norm."""
        with self._updating, self._moment_offloader.using(changing=True):
            self._weights.count_gradient_traffic()
            self._optimizer.prepare_grads()
            norm = torch.tensor(float(self._optimizer.get_grad_norm()))
            # Megatron itself checks for a non-finite gradient only under float16.
            if norm.isfinite():
                for group in self._optimizer.param_groups:
                    decay = self._config.weight_decay * group["wd_mult"]
                    group.update(lr=lr, weight_decay=decay)
                self._optimizer.step()
                self._steps += 1
            self._optimizer.zero_grad()
        return norm

    def state(self) -> dict[str, Tensor]:
        """Copy this rank's shards of the optimizer state, under the names that checkpoints use."""
        with self._moment_offloader.using():
            kinds = {kind: self._weights.read_shards(x) for kind, x in self._moments.items()}
        return self._name_state(kinds)

    def restore(self, folder: Path) -> None:
        """Load a checkpoint's optimizer state, and convert it to Megatron's layout."""
        kinds = {kind: self._weights.empty_shards() for kind in self._moments}
        load_optimizer_state(named := self._name_state(kinds), folder)
        with self._moment_offloader.using(changing=True):
            for kind, shards in kinds.items():
                self._weights.write_shards(shards, self._moments[kind])
        steps = (int(x) for name, x in named.items() if name.endswith("/step"))
        self._install_state(max(steps, default=0))

    def _name_state(self, kinds: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
        named = {f"{name}/{kind}": x for kind, state in kinds.items() for name, x in state.items()}
        names = next(iter(kinds.values()), {})
        return named | {f"{name}/step": torch.tensor(float(self._steps)) for name in names}

    def _install_state(self, steps: int) -> None:
        """Point Adam's state at this object's moment tensors, and set its step count.

        torch's Adam keeps a step count for each tensor, and the fused versions keep one per group.
        """
        self._steps = steps
        parameters = {values: p for p, values in self._models.main.tensors.items()}
        for inner in (x.optimizer for x in self._models.sub_optimizers if self._moments):
            for group in inner.param_groups:
                for values in group["params"]:
                    state = {k: x.tensors[parameters[values]] for k, x in self._moments.items()}
                    if isinstance(inner, torch.optim.Adam):
                        state["step"] = torch.tensor(float(steps))
                    inner.state[values] = state
                if not isinstance(inner, torch.optim.Adam):
                    group["step"] = steps
