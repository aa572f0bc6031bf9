"""The learner in one process: all of it, or one rank."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from burnish.codecs.coder import CodecState
from burnish.distributed.dtensor import local
from burnish.errors import BurnishError, is_shortage
from burnish.learner.batching import MicroBatchBudget
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.learner.forward_backward import ForwardBackward
from burnish.learner.optimizer import Optimizer, load_state
from burnish.learner.scorer import TorchScorer
from burnish.model.activation_cache import ActivationCache
from burnish.model.device import send
from burnish.model.moe_routing import Routers
from burnish.runs.formats import SHARDS
from burnish.types import (
    Distribution,
    Example,
    ExampleSegments,
    Loss,
    Metrics,
    NamedWeights,
    Scores,
    Update,
)

_OPTIMIZER_FILE = "optimizer.safetensors"


class TorchLearner(TorchScorer):
    def __init__(
        self,
        passes: ForwardBackward,
        distribution: Distribution,
        budget: MicroBatchBudget,
        store: ModelCheckpointer,
        optimizer: Optimizer,
        tape: ActivationCache | None = None,
        routers: Routers | None = None,
        coder: CodecState | None = None,
    ) -> None:
        super().__init__(passes, distribution, budget, tape, routers=routers, coder=coder)
        self.store = store
        self._optimizer = optimizer

    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        with torch.enable_grad(), _repeatable(self._network.device):
            metrics, scores = self._patiently(lambda: self._accumulate(examples, loss))
        if self.coder:
            self.coder.finish_update()
        if self._tape.recording:
            metrics |= self._tape.recording.tally.metrics()
        self._tape.recording = None  # of weights that are about to change
        try:
            norm = self._optimizer.step(lr)
        except (RuntimeError, MemoryError) as error:
            if not is_shortage(error):
                raise
            raise BurnishError(
                "The device ran out of memory while its weights were changing, so they are not "
                "saved. Free some, and start the same run again."
            ) from error
        return Update({**metrics, "grad_norm": norm.item()}, scores, applied=bool(norm.isfinite()))

    def _accumulate(self, examples: Sequence[Example], loss: Loss) -> tuple[Metrics, list[Scores]]:
        """Leave the gradient in the parameters. Returns the sums of the loss's terms."""
        self._optimizer.prepare()
        if self.coder:
            self.coder.start_update()
        terms: defaultdict[str, list[Tensor]] = defaultdict(list, loss=[])
        passes, device = self._passes, self._network.device

        def loss_of(numbers: list[int], scores: Scores) -> Tensor:
            if not numbers:
                return 0 * scores.logprob.sum()
            each = [examples[number].signals for number in numbers]
            joined = (send(torch.cat(column), device) for column in zip(*each, strict=True))
            part = loss(scores, type(each[0])(*joined), ExampleSegments([len(x[0]) for x in each]))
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

    def largest_weight(self) -> float:
        parts = (local(weight) for weight in self.store.trained().values())
        extremes = [torch.stack(part.aminmax()).float() for part in parts if part.numel()]
        largest = torch.cat(extremes).abs().max().item() if extremes else 0.0
        return math.inf if math.isnan(largest) else largest

    def save(self, folder: Path) -> None:
        self.store.save(folder)
        save_file(self._optimizer.state() | self._of_codec(), folder / _OPTIMIZER_FILE)

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint in shards holds."""
        return self.store.trained() | self._optimizer.state() | self._of_codec()

    def restore(self, folder: Path) -> None:
        self.store.restore(folder)
        with self._optimizer.overwriting() as state:
            if (folder / SHARDS).is_dir():
                from burnish.distributed import sharded_checkpoint

                sharded_checkpoint.read(state | self._of_codec(), folder / SHARDS)
            else:
                load_state(state | self._of_codec(), folder / _OPTIMIZER_FILE)

    def export(self, folder: Path) -> None:
        self.store.export(folder)

    def _of_codec(self) -> dict[str, Tensor]:
        return self.coder.tensors() if self.coder else {}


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
