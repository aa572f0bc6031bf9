"""The learner in one process: all of it, or one rank."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from burnish.config.schema import TrainConfig
from burnish.errors import BurnishError
from burnish.learner.batches import Budget
from burnish.learner.optimizer import (
    allocate_state,
    load_state,
    make_optimizer,
    move_state,
    named_state,
)
from burnish.learner.scorer import TorchScorer
from burnish.learner.stores import Store
from burnish.model.device import send
from burnish.model.routing import Routers
from burnish.model.shortage import is_shortage
from burnish.model.tape import Tape
from burnish.parallel.codecs.coder import Coder
from burnish.parallel.passes import Passes
from burnish.parallel.shards import local
from burnish.runs.formats import SHARDS
from burnish.types import Distribution, Example, Loss, Metrics, NamedWeights, Runs, Scores, Update

_OPTIMIZER_FILE = "optimizer.safetensors"


class TorchLearner(TorchScorer):
    def __init__(
        self,
        passes: Passes,
        distribution: Distribution,
        budget: Budget,
        store: Store,
        config: TrainConfig,
        tape: Tape | None = None,
        offload: bool = False,
        routers: Routers | None = None,
        coder: Coder | None = None,
    ) -> None:
        """With `offload`, the optimizer's state is on the device only while it steps."""
        super().__init__(passes, distribution, budget, tape, routers=routers, coder=coder)
        self.store = store
        self._offload = offload
        self._max_grad_norm = config.max_grad_norm
        self._optimizer = make_optimizer(self._network.module, config)

    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        with torch.enable_grad(), _repeatable(self._network.device):
            metrics, scores = self._patiently(lambda: self._accumulate(examples, loss))
        if self.coder:
            self.coder.finish_update()
        if self._tape.recording:
            metrics |= self._tape.recording.tally.metrics()
        self._tape.recording = None  # of weights that are about to change
        try:
            norm = self._step(lr)
        except RuntimeError as error:
            if not is_shortage(error):
                raise
            raise BurnishError(
                "The device ran out of memory while its weights were changing, so they are not "
                "saved. Free some, and start the same run again."
            ) from error
        return Update({**metrics, "grad_norm": norm.item()}, scores, applied=bool(norm.isfinite()))

    def _accumulate(self, examples: Sequence[Example], loss: Loss) -> tuple[Metrics, list[Scores]]:
        """Leave the gradient in the parameters. Returns the sums of the loss's terms."""
        allocate_state(self._optimizer, self._offload)
        if self.coder:
            self.coder.start_update()
        terms: defaultdict[str, list[Tensor]] = defaultdict(list, loss=[])
        passes, device = self._passes, self._network.device

        def loss_of(numbers: list[int], scores: Scores) -> Tensor:
            if not numbers:
                return 0 * scores.logprob.sum()
            each = [examples[number].signals for number in numbers]
            joined = (send(torch.cat(column), device) for column in zip(*each, strict=True))
            part = loss(scores, type(each[0])(*joined), Runs([len(x[0]) for x in each]))
            for name, value in (
                {"loss": part.loss, **part.metrics}.items() if passes.reports else ()
            ):
                terms[name].append(value.detach())
            return part.loss * passes.loss_scale

        units, load = [example.trajectories for example in examples], self._new_load()
        if load and load.routers.aux_coef and (counted := self._new_load()):
            with torch.no_grad():
                self._run(units, lambda numbers, scores: None, counted)
            load.balance(passes.world.sum(counted.sums), passes.sum_scale)
        scores = self._run(units, loss_of, load)
        metrics = {name: sum((x.item() for x in xs), 0.0) for name, xs in terms.items()}
        if load:
            found = load.metrics(passes.world.sum(load.sums))
            if passes.world.index == 0:  # the ranks' metrics are added up
                metrics["loss"] += load.routers.aux_coef * found.get("moe/aux_loss", 0)
                metrics |= found
        return metrics, scores

    def weights(self) -> NamedWeights:
        return self._passes.weights.gathered()

    def save(self, folder: Path) -> None:
        self.store.save(folder)
        state = named_state(self._optimizer, self._passes.weights)
        save_file(state | self._of_codec(), folder / _OPTIMIZER_FILE)

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint in shards holds."""
        return {**self.store.trained(), **self._state()}

    def restore(self, folder: Path) -> None:
        self.store.restore(folder)
        if (folder / SHARDS).is_dir():
            from burnish.parallel import shardfiles

            shardfiles.read(self._state(), folder / SHARDS)
        else:
            load_state(self._state(), folder / _OPTIMIZER_FILE)

    def export(self, folder: Path) -> None:
        self.store.export(folder)

    def _state(self) -> dict[str, Tensor]:
        allocate_state(self._optimizer, self._offload)
        return named_state(self._optimizer, self._passes.weights) | self._of_codec()

    def _of_codec(self) -> dict[str, Tensor]:
        return self.coder.tensors() if self.coder else {}

    def _step(self, lr: float) -> Tensor:
        """Apply the gradient if it is finite, and clear it. Returns its norm before clipping."""
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        if all(parameter.grad is None for parameter in parameters):
            # Leaving out flat groups must change nothing, and momentum acts on a zero gradient.
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
        norm = self._passes.weights.finish_gradients()
        grads = [local(p.grad) for p in parameters if p.grad is not None]
        if norm.isfinite():
            if grads and self._max_grad_norm is not None and norm > self._max_grad_norm:
                scale = self._max_grad_norm / (norm + 1e-6)
                torch._foreach_mul_(grads, scale.to(grads[0].device))
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            if self._offload:
                move_state(self._optimizer, self._network.device)
            self._optimizer.step()
            if self._offload:
                move_state(self._optimizer, torch.device("cpu"))
        self._optimizer.zero_grad()
        return norm


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """On a CPU, threads add up the gradient of an indexing (as in experts) in no fixed order."""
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
