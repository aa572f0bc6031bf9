"""The learner for one device."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from burnish.config.schema import TrainConfig
from burnish.errors import BurnishError
from burnish.learner.batches import Batch, Budget, pack, split
from burnish.learner.optimizer import allocate_state, load_state, make_optimizer, save_state
from burnish.learner.stores import Store
from burnish.model.device import send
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
    Runs,
    Scores,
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
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Scoring is done `within` a context, such as one that switches an adapter off."""
        self._within = within
        self._network = network
        self._distribution = distribution
        self._budget = budget
        self._tape = tape or Tape(0)
        self._running: Batch | None = None

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        units = [[trajectory] for trajectory in trajectories]
        with self._within():
            return self._patiently(lambda: self._run(units, lambda numbers, scores: None))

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
        self, units: Sequence[Sequence[Trajectory]], use: Callable[[list[int], Scores], None]
    ) -> list[Scores]:
        """Each trajectory's scores. `use` gets each micro-batch's, with the numbers of its units.

        Nothing is read from the device until the end, so the host packs while it computes.
        """
        longest = max((len(unit[0].prompt_ids) for unit in units), default=0)
        share = self._network.shared
        done = []
        for numbers in split(units, self._budget.tokens(longest), share):
            batch = pack([trajectory for n in numbers for trajectory in units[n]], share)
            self._running = batch = replace(batch, divisible=len(numbers) > 1)
            with self._replaying(batch) as recall:  # a recomputed layer is replayed too
                scores = self._forward(batch, recall)
                use(numbers, scores)
            done.append((numbers, batch.lengths, [column.detach() for column in scores]))
        found: dict[int, list[Scores]] = {}
        for numbers, lengths, columns in done:
            each = map(Scores, *(column.cpu().split(lengths) for column in columns))
            found |= {number: list(islice(each, len(units[number]))) for number in numbers}
        return [scores for number in range(len(units)) for scores in found[number]]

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
        store: Store,
        config: TrainConfig,
        tape: Tape | None = None,
    ) -> None:
        super().__init__(network, distribution, budget, tape)
        self._store = store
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
            each = [examples[number].signals for number in numbers]
            joined = (send(torch.cat(column), device) for column in zip(*each, strict=True))
            part = loss(scores, type(each[0])(*joined), Runs([len(x[0]) for x in each]))
            part.loss.backward()
            for name, value in {"loss": part.loss, **part.metrics}.items():
                terms[name].append(value.detach())

        scores = self._run([example.trajectories for example in examples], backward)
        return {name: sum((x.item() for x in xs), 0.0) for name, xs in terms.items()}, scores

    def weights(self) -> NamedWeights:
        return self._network.module.named_parameters()

    def save(self, folder: Path) -> None:
        self._store.save(folder)
        save_state(self._optimizer, self._network.module, folder / _OPTIMIZER_FILE)

    def restore(self, folder: Path) -> None:
        self._store.restore(folder)
        load_state(self._optimizer, self._network.module, folder / _OPTIMIZER_FILE)

    def export(self, folder: Path) -> None:
        self._store.export(folder)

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
