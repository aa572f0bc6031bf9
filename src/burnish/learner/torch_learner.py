"""The learner for one device."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from burnish.config.schema import TrainConfig
from burnish.errors import BurnishError
from burnish.learner.batches import Batch, Budget, pack, split
from burnish.learner.optimizer import allocate_state, load_state, make_optimizer, save_state
from burnish.model.chat import ChatFormat
from burnish.model.device import send
from burnish.model.files import reload_weights, save_model
from burnish.model.head import Recall
from burnish.model.network import Network
from burnish.model.shortage import is_shortage, with_less_if_short
from burnish.model.tape import Tape
from burnish.types import (
    Distribution,
    Example,
    Loss,
    Metrics,
    NamedWeights,
    Scores,
    Signals,
    Trajectory,
    Update,
)

T = TypeVar("T")

_OPTIMIZER_FILE = "optimizer.safetensors"


class TorchScorer:
    def __init__(
        self,
        network: Network,
        distribution: Distribution,
        budget: Budget,
        tape: Tape | None = None,
    ) -> None:
        self._network = network
        self._distribution = distribution
        self._budget = budget
        self._tape = tape or Tape(0)
        self._running: Batch | None = None

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        return self._patiently(lambda: self._run(trajectories, lambda numbers, scores: None))

    def _patiently(self, work: Callable[[], T]) -> T:
        return with_less_if_short(work, self._shrink, self._network.device)

    def _shrink(self) -> str | None:
        self._network.module.zero_grad()
        if self._tape.give_up():
            return "rollout.reuse_tokens=0"
        if self._running is None or (smaller := self._budget.below(self._running)) is None:
            return None
        self._budget, setting = smaller
        return setting

    def _run(
        self, trajectories: Sequence[Trajectory], use: Callable[[list[int], Scores], None]
    ) -> list[Scores]:
        """Each trajectory's scores. `use` gets each micro-batch's, with its trajectories' numbers.

        Nothing is read from the device until the end, so the host packs while it computes.
        """
        longest = max((len(trajectory.prompt_ids) for trajectory in trajectories), default=0)
        share = self._network.shared
        done = []
        for numbers in split(trajectories, self._budget.tokens(longest), share):
            self._running = batch = pack([trajectories[number] for number in numbers], share)
            with self._replaying(batch) as recall:  # a recomputed layer is replayed too
                scores = self._forward(batch, recall)
                use(numbers, scores)
            done.append((numbers, batch.lengths, [column.detach() for column in scores]))
        found: dict[int, Scores] = {}
        for numbers, lengths, columns in done:
            parts = (column.cpu().split(lengths) for column in columns)
            found.update(zip(numbers, map(Scores, *parts), strict=True))
        return [found[number] for number in range(len(trajectories))]

    def _replaying(self, batch: Batch) -> AbstractContextManager[Recall | None]:
        recording = self._tape.recording
        return recording.replaying(batch.tree, batch.sources) if recording else nullcontext()

    def _forward(self, batch: Batch, recall: Recall | None) -> Scores:
        network = self._network
        recompute = torch.is_grad_enabled() and self._budget.recomputes(len(batch.tree.tokens))
        sources, targets = network.ids(batch.sources), network.ids(batch.targets)
        with network.computing():
            features = network.features(batch.tree, recompute).index_select(0, sources)
            return network.head.score(features, targets, self._distribution, recall=recall)


class TorchLearner(TorchScorer):
    def __init__(
        self,
        network: Network,
        distribution: Distribution,
        budget: Budget,
        chat: ChatFormat,
        config: TrainConfig,
        tape: Tape | None = None,
    ) -> None:
        super().__init__(network, distribution, budget, tape)
        self._chat = chat
        self._max_grad_norm = config.max_grad_norm
        self._optimizer = make_optimizer(network.module, config)

    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        with torch.enable_grad(), _repeatable(self._network.device):
            metrics, scores = self._patiently(lambda: self._accumulate(examples, loss))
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
        allocate_state(self._optimizer)
        terms: defaultdict[str, list[Tensor]] = defaultdict(list, loss=[])
        device = self._network.device

        def backward(numbers: list[int], scores: Scores) -> None:
            columns = zip(*(examples[number].signals for number in numbers), strict=True)
            part = loss(scores, Signals(*(send(torch.cat(column), device) for column in columns)))
            part.loss.backward()
            for name, value in {"loss": part.loss, **part.metrics}.items():
                terms[name].append(value.detach())

        scores = self._run([example.trajectory for example in examples], backward)
        return {name: sum((x.item() for x in xs), 0.0) for name, xs in terms.items()}, scores

    def weights(self) -> NamedWeights:
        return self._network.module.named_parameters()

    def save(self, folder: Path) -> None:
        self.export(folder)
        save_state(self._optimizer, self._network.module, folder / _OPTIMIZER_FILE)

    def restore(self, folder: Path) -> None:
        reload_weights(self._network.module, folder)
        load_state(self._optimizer, self._network.module, folder / _OPTIMIZER_FILE)

    def export(self, folder: Path) -> None:
        save_model(self._network.module, self._chat, folder)

    def _step(self, lr: float) -> Tensor:
        """Apply the gradient if it is finite, and clear it. Returns its norm before clipping."""
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        if all(parameter.grad is None for parameter in parameters):
            # Leaving out flat groups must change nothing, and momentum acts on a zero gradient.
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
        norm = _norm([p.grad for p in parameters if p.grad is not None])
        if norm.isfinite():
            if self._max_grad_norm is not None and norm > self._max_grad_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self._max_grad_norm, norm)
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    """Row by row first: in one float32 sum over a whole embedding, the small terms are lost."""
    rows = [torch.linalg.vector_norm(tensor, dim=-1).flatten() for tensor in tensors]
    return torch.linalg.vector_norm(torch.cat(rows), dtype=torch.float64)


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
