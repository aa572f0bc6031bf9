"""Megatron's gradient buffers and optimizer, with the state in a checkpoint's form."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from torch import Tensor

from burnish.backends.megatron.offload import CpuOffloader
from burnish.backends.megatron.settings import MegatronConfigs
from burnish.backends.megatron.weights import MegatronWeights, ParameterSlice, ParameterSlices
from burnish.distributed.dtensor import local

_MOMENTS = ("exp_avg", "exp_avg_sq")


class TrainableModels:
    """A rank's `GPTModel`s as Megatron trains them."""

    def __init__(self, chunks: Sequence[Any], settings: MegatronConfigs) -> None:
        config, buffering = chunks[0].config, settings.data_parallel()
        self.chunks = [
            DistributedDataParallel(config, buffering, chunk, disable_bucketing=number > 0)
            for number, chunk in enumerate(chunks)
        ]
        config.finalize_model_grads_func = finalize_model_grads
        if buffering.overlap_grad_reduce:
            pauses = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        self.optimizer = get_megatron_optimizer(settings.optimizer(), self.chunks)
        self.members = [x for x in self.optimizer.chained_optimizers if not x.is_stub_optimizer]
        """One for the dense weights, and one for any experts."""
        self.distributed = settings.distributes
        self.stepped = dict(self._stepped())
        """For each parameter, the float32 values that this rank's optimizer steps."""

    def masters(self) -> ParameterSlices | None:
        """Float32 parameters are their own."""
        if self.chunks[0].config.params_dtype == torch.float32:
            return None
        flat = {
            p: ParameterSlice(x.values.detach().view(-1), x.start) for p, x in self.stepped.items()
        }
        return ParameterSlices(flat, self.distributed)

    def _stepped(self) -> Iterator[tuple[Tensor, ParameterSlice]]:
        if not self.distributed:
            for parameter in chain.from_iterable(chunk.parameters() for chunk in self.chunks):
                yield parameter, ParameterSlice(getattr(parameter, "main_param", parameter))
            return
        for member in self.members:
            buckets = (x for buffer in member.gbuf_ranges for x in chain(*buffer.values()))
            starts = {p: x["param"].start for b in buckets for p, x in b["param_map"].items()}
            parameters = chain(*member.model_fp32_groups, *member.model_float16_groups)
            shards = chain(*member.shard_fp32_groups, *member.shard_fp32_from_float16_groups)
            for parameter, shard in zip(parameters, shards, strict=True):
                yield parameter, ParameterSlice(shard, starts[parameter])


class MegatronOptimizer:
    def __init__(self, training: TrainableModels, weights: MegatronWeights, offload: str) -> None:
        self._training, self._weights = training, weights
        self._optimizer, self._config = training.optimizer, training.optimizer.config
        self._moments = {
            kind: {p: torch.zeros_like(span.values) for p, span in training.stepped.items()}
            for kind in _MOMENTS * (self._config.optimizer == "adam")
        }
        self._count_steps(0)
        moments = (x for some in self._moments.values() for x in some.values())
        self._shelf = CpuOffloader(moments if offload != "none" else ())
        buffers = (x for c in training.chunks for x in (*c.buffers, *c.expert_parallel_buffers))
        grads = (x.grad_data for x in buffers if offload == "parameters")
        self._grads, self._updating = CpuOffloader(grads, keep_values=False), ExitStack()

    def prepare(self) -> None:
        self._updating.enter_context(self._weights.shelf.using(changing=True))
        self._updating.enter_context(self._grads.using())
        for chunk in self._training.chunks:
            chunk.zero_grad_buffer()

    def step(self, lr: float) -> Tensor:
        with self._updating, self._shelf.using(changing=True):
            self._weights.count_gradients()
            self._optimizer.prepare_grads()
            norm = torch.tensor(float(self._optimizer.get_grad_norm()))
            if norm.isfinite():  # Megatron checks that only under float16
                for group in self._optimizer.param_groups:
                    decay = self._config.weight_decay * group["wd_mult"]
                    group.update(lr=lr, weight_decay=decay)
                self._optimizer.step()
                self._steps += 1
            self._optimizer.zero_grad()
        return norm

    def state(self) -> dict[str, Tensor]:
        with self._shelf.using():
            return self._named({x: self._weights.parts(self._spans(x)) for x in self._moments})

    @contextmanager
    def overwriting(self) -> Iterator[dict[str, Tensor]]:
        kinds = {kind: self._weights.blank_parts() for kind in self._moments}
        yield (named := self._named(kinds))
        with self._shelf.using(changing=True):
            for kind, parts in kinds.items():
                self._weights.write({n: local(x) for n, x in parts.items()}, self._spans(kind))
        self._count_steps(max((int(x) for n, x in named.items() if n.endswith("/step")), default=0))

    def _named(self, kinds: dict[str, dict[str, Tensor]]) -> dict[str, Tensor]:
        named = {f"{name}/{kind}": x for kind, parts in kinds.items() for name, x in parts.items()}
        names = next(iter(kinds.values()), {})
        return named | {f"{name}/step": torch.tensor(float(self._steps)) for name in names}

    def _spans(self, kind: str) -> ParameterSlices:
        stepped = self._training.stepped
        flat = {
            p: ParameterSlice(x.view(-1), stepped[p].start) for p, x in self._moments[kind].items()
        }
        return ParameterSlices(flat, self._training.distributed)

    def _count_steps(self, steps: int) -> None:
        """Hand Adam its state. torch's counts steps for each tensor; the fused ones, by group."""
        self._steps = steps
        parameters = {span.values: p for p, span in self._training.stepped.items()}
        for inner in (member.optimizer for member in self._training.members if self._moments):
            for group in inner.param_groups:
                for values in group["params"]:
                    state = {kind: x[parameters[values]] for kind, x in self._moments.items()}
                    if isinstance(inner, torch.optim.Adam):
                        state["step"] = torch.tensor(float(steps))
                    inner.state[values] = state
                if not isinstance(inner, torch.optim.Adam):
                    group["step"] = steps
