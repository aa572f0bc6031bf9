"""The learner that runs in this process: a whole model, or one rank of a sharded model."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from burnish.distributed.micro_batch import MicroBatch
from burnish.distributed.weights import local
from burnish.errors import BurnishError, OutOfMemory, is_out_of_memory
from burnish.learner.checkpoint import ModelCheckpointer, load_optimizer_state
from burnish.learner.loss_scaling import ScaleBackoff, choose_loss_scales
from burnish.learner.optimizer import Optimizer
from burnish.learner.scorer import TorchScorer, Units
from burnish.memory.oom_retry import retry_on_oom
from burnish.model.device import copy_to_device
from burnish.model.moe import RouterStats
from burnish.types import Example, ExampleSegments, Loss, Metrics, NamedWeights, Scores, Update

log = logging.getLogger(__name__)


@dataclass(eq=False)
class TorchLearner(TorchScorer):
    """A trainable model with its optimizer: the policy or the critic."""

    checkpointer: ModelCheckpointer
    optimizer: Optimizer
    _backoff: ScaleBackoff = field(default_factory=ScaleBackoff, init=False)

    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        """Accumulate the gradient of `loss` over `examples`, and take one optimizer step."""
        scales = self._loss_scales(examples)
        for scale in scales:  # The gradient's norm is global, so all ranks retry together.
            metrics, scores = self._backward(examples, loss, scale, self._prepare_retry)
            metrics |= self._apply_gradient(lr)
            if (applied := math.isfinite(metrics["grad_norm"])) or scale == scales[-1]:
                break
            log.info("A gradient overflowed float16. Repeating the update with a lower loss scale.")
        self.hook.finish_update()
        return Update(metrics, scores, applied)

    def accumulate(self, examples: Sequence[Example], loss: Loss, first: bool) -> Metrics:
        """Accumulate the gradient of `loss` over `examples`. `first` clears any earlier gradient.

        This and `step` are the two halves of `update`, for a loop that needs them separately.
        """
        if first:
            self.network.module.zero_grad()
        scales = self._loss_scales(examples)
        scale = scales[min(self._backoff.index, len(scales) - 1)]
        shrink = self._prepare_retry if first else self._fail_accumulation
        return self._backward(examples, loss, scale, shrink)[0]

    def step(self, lr: float) -> Metrics:
        """Apply the accumulated gradient if it is finite, and clear it."""
        metrics = self._apply_gradient(lr)
        self._backoff.update(overflowed=not math.isfinite(metrics["grad_norm"]))
        return metrics

    def _loss_scales(self, examples: Sequence[Example]) -> list[float]:
        if self.network.dtype != torch.float16:
            return [1.0]
        return choose_loss_scales(examples, self.forward_backward.world)

    def _backward(
        self,
        examples: Sequence[Example],
        loss: Loss,
        scale: float,
        shrink: Callable[[], str | None],
    ) -> tuple[Metrics, list[Scores]]:
        """Accumulate the gradient of `loss`, using `scale` as the loss scale.

        The gradients are unscaled on return. After an OOM, `shrink` is called before each retry.
        """
        self._scale_gradients(scale)
        accumulate = partial(self._accumulate_gradients, examples, loss, scale)
        with torch.enable_grad(), _deterministic_on_cpu(self.network.device):
            result = retry_on_oom(accumulate, shrink, self.network.device)
        self._scale_gradients(1 / scale)
        return result

    def _scale_gradients(self, factor: float) -> None:
        for weight in self.network.module.parameters() if factor != 1 else ():
            if weight.grad is not None:
                local(weight.grad).mul_(factor)

    def _prepare_retry(self) -> str | None:
        """Discard the gradient of a backward pass that ran out of memory, and reduce memory use."""
        self.network.module.zero_grad()
        return self._reduce_memory()

    def _fail_accumulation(self) -> None:
        """Handle an OOM in an `accumulate` call that is not the first, by raising `OutOfMemory`.

        A retry would lose the gradient of the earlier calls.
        """
        if setting := self._prepare_retry():
            raise OutOfMemory(
                "The device ran out of memory while adding to an earlier gradient. Later calls "
                f"will use {setting}, so you can repeat this step."
            )

    def _apply_gradient(self, lr: float) -> Metrics:
        metrics = self.network.hook.after_update()
        try:
            return metrics | {"grad_norm": self.optimizer.step(lr).item()}
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise BurnishError(
                "The device ran out of memory in the optimizer step, while its weights were "
                "changing, so no checkpoint was saved. Free some memory and restart the same run."
            ) from error

    def _accumulate_gradients(
        self, examples: Sequence[Example], loss: Loss, scale: float
    ) -> tuple[Metrics, list[Scores]]:
        """Run forward and backward over all examples. Returns summed metrics, and the scores."""
        self.optimizer.prepare()
        self.hook.start_update()
        terms: defaultdict[str, list[Tensor]] = defaultdict(list, loss=[])
        forward_backward, device = self.forward_backward, self.network.device

        def compute_loss(batch: MicroBatch, scores: Scores) -> Tensor:
            if not batch.indices:  # A dummy only joins the other ranks' backward pass.
                return 0 * scores.logprob.sum()
            signals = [examples[index].signals for index in batch.indices]
            joined = (
                copy_to_device(torch.cat(column), device) for column in zip(*signals, strict=True)
            )
            segments = ExampleSegments([len(x[0]) for x in signals])
            result = loss(scores, type(signals[0])(*joined), segments)
            if forward_backward.is_reporter:
                for name, value in {"loss": result.loss, **result.metrics}.items():
                    terms[name].append(value.detach())
            return result.loss * (scale * forward_backward.loss_scale)

        units = [example.trajectories for example in examples]
        if router_stats := self._new_router_stats():
            self._enable_router_losses(router_stats, units, scale * forward_backward.aux_loss_scale)
        scores = self._run_micro_batches(units, router_stats, compute_loss)
        metrics = {name: sum((x.item() for x in xs), 0.0) for name, xs in terms.items()}
        if router_stats:
            moe = router_stats.metrics(forward_backward.world.sum(router_stats.sums))
            if forward_backward.world.index == 0:  # Metrics are later summed over ranks.
                metrics["loss"] += router_stats.routers.aux_coef * moe.get("moe/aux_loss", 0)
                metrics["loss"] += router_stats.routers.z_coef * moe.get("moe/z_loss", 0)
                metrics |= moe
        return metrics, scores

    def _enable_router_losses(self, stats: RouterStats, units: Units, scale: float) -> None:
        """Enable the MoE load-balancing loss and z-loss in `stats`, for the update over `units`.

        Both losses need token counts for the whole update, summed over all ranks. For load
        balancing, an extra forward pass counts the tokens that go to each expert.
        """
        forward_backward, device = self.forward_backward, self.network.device
        if stats.routers.aux_coef:
            counts = RouterStats(stats.routers, device, forward_backward.token_weight)
            with torch.no_grad():
                self._run_micro_batches(units, counts)
            stats.enable_aux_loss(forward_backward.world.sum(counts.sums), scale)
        if stats.routers.z_coef:
            # A trajectory's last token is not an input. Ranks that share examples count them once.
            own = sum(len(x.prompt_ids) + len(x.response_ids[:-1]) for unit in units for x in unit)
            tokens = torch.tensor(own if forward_backward.is_reporter else 0, device=device)
            stats.enable_z_loss(int(forward_backward.world.sum(tokens)), scale)

    def weights(self) -> NamedWeights:
        """Iterate over the unsharded weights. All ranks must iterate together."""
        return self.forward_backward.weights.gathered()

    def largest_weight(self) -> float:
        """Return the largest absolute value in this rank's trainable weights. inf if any is NaN."""
        shards = (local(weight) for weight in self.checkpointer.trainable_weights().values())
        extremes = [torch.stack(shard.aminmax()).float() for shard in shards if shard.numel()]
        largest = torch.cat(extremes).abs().max().item() if extremes else 0.0
        return math.inf if math.isnan(largest) else largest

    def save(self, folder: Path) -> None:
        """Write a checkpoint of an unsharded learner."""
        self.checkpointer.save(folder, self.optimizer.state() | self.hook.tensors())

    def tensors(self) -> dict[str, Tensor]:
        """Return all of this rank's tensors that belong in a sharded checkpoint."""
        return self.checkpointer.trainable_weights() | self.optimizer.state() | self.hook.tensors()

    def restore(self, folder: Path) -> None:
        """Load the weights, the optimizer state and the hook's state from a checkpoint."""
        self.checkpointer.restore(folder)
        self.optimizer.restore(folder)
        if hook_state := self.hook.tensors():
            load_optimizer_state(hook_state, folder)

    def export(self, folder: Path) -> None:
        """Write the model in the Hugging Face format."""
        self.checkpointer.export(folder)


@contextmanager
def _deterministic_on_cpu(device: torch.device) -> Iterator[None]:
    """Turn on PyTorch's deterministic algorithms, on a CPU only.

    Otherwise threads sum the gradient of an indexing operation (as in MoE) in no fixed order.
    """
    if device.type != "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings = torch.utils.deterministic
    fill, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fill  # type: ignore[attr-defined]
