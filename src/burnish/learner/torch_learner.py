"""The learner in one process: all of it, or one rank."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest
from pathlib import Path
from typing import TypeVar

import torch
from safetensors.torch import save_file
from torch import Tensor

from burnish.config.schema import TrainConfig
from burnish.errors import BurnishError, OutOfMemory
from burnish.learner.batches import Batch, Budget, pack, split
from burnish.learner.optimizer import (
    allocate_state,
    load_state,
    make_optimizer,
    move_state,
    named_state,
)
from burnish.learner.stores import Store
from burnish.model.device import send
from burnish.model.head import Recall
from burnish.model.network import Network
from burnish.model.shortage import is_shortage, with_less_if_short
from burnish.model.tape import Tape
from burnish.parallel.passes import Passes
from burnish.parallel.shards import local
from burnish.runs.formats import SHARDS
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
_FILLER = Trajectory((1,), (1,), (0.0,), "", "", "stop", 0)
"""What a rank runs while others still have work, since each pass needs every rank's shards."""
_UNSCORED = replace(_FILLER, logprobs=(), observed=frozenset({0}))


class TorchScorer:
    def __init__(
        self,
        passes: Passes,
        distribution: Distribution,
        budget: Budget,
        tape: Tape | None = None,
        within: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Scoring is done `within` a context, such as one that switches an adapter off."""
        self._within = within
        self._passes = passes
        self._network = passes.network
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
        if self._passes.may_repeat:
            return with_less_if_short(work, self._shrink, self._network.device)
        try:
            return work()
        except (RuntimeError, MemoryError) as error:
            if not is_shortage(error):
                raise
            size = len(self._running.tree.tokens) if self._running else 0
            raise OutOfMemory(
                f"A rank ran out of memory, in a pass of {size} tokens. Start the same run again "
                "with a lower `train.micro_batch_tokens`, train.activation_checkpointing=true, a "
                "`parallel.offload`, or more ranks."
            ) from error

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
        sets = split(units, self._budget.tokens(longest), share)
        agreed = self._passes.agree([sum(len(units[n]) for n in numbers) for numbers in sets])
        for index, (numbers, most) in enumerate(zip_longest(sets, agreed), start=1):
            numbers = numbers or []
            members = [trajectory for n in numbers for trajectory in units[n]] or [_FILLER]
            if not share:  # each sequence then goes through the layers on its own
                members += [_UNSCORED] * (most - len(members))
            self._running = batch = replace(pack(members, share), divisible=len(numbers) > 1)
            with self._replaying(batch) as recall:  # a recomputed layer is replayed too
                work = partial(self._forward, batch, recall)
                scores = self._passes.run(work, last=index == len(agreed))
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

    def _forward(self, batch: Batch, recall: Recall | None, network: Network) -> Scores:
        recompute = torch.is_grad_enabled() and self._budget.recomputes(len(batch.tree.tokens))
        sources, targets = network.ids(batch.sources), network.ids(batch.targets)
        with network.computing():
            features = network.features(batch.tree, recompute).index_select(0, sources)
            return network.head.score(features, targets, self._distribution, recall=recall)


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
    ) -> None:
        """With `offload`, the optimizer's state is on the device only while it steps."""
        super().__init__(passes, distribution, budget, tape)
        self.store = store
        self._offload = offload
        self._max_grad_norm = config.max_grad_norm
        self._optimizer = make_optimizer(self._network.module, config)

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
        allocate_state(self._optimizer, self._offload)
        terms: defaultdict[str, list[Tensor]] = defaultdict(list, loss=[])
        device = self._network.device

        def backward(numbers: list[int], scores: Scores) -> None:
            if not numbers:
                (0 * scores.logprob.sum()).backward()
                return
            each = [examples[number].signals for number in numbers]
            joined = (send(torch.cat(column), device) for column in zip(*each, strict=True))
            part = loss(scores, type(each[0])(*joined), Runs([len(x[0]) for x in each]))
            (part.loss * self._passes.ranks).backward()
            for name, value in {"loss": part.loss, **part.metrics}.items():
                terms[name].append(value.detach())

        scores = self._run([example.trajectories for example in examples], backward)
        return {name: sum((x.item() for x in xs), 0.0) for name, xs in terms.items()}, scores

    def weights(self) -> NamedWeights:
        return self._network.module.named_parameters()

    def save(self, folder: Path) -> None:
        self.store.save(folder)
        save_file(named_state(self._optimizer, self._network.module), folder / _OPTIMIZER_FILE)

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
        return named_state(self._optimizer, self._network.module)

    def _step(self, lr: float) -> Tensor:
        """Apply the gradient if it is finite, and clear it. Returns its norm before clipping."""
        parameters = [p for group in self._optimizer.param_groups for p in group["params"]]
        if all(parameter.grad is None for parameter in parameters):
            # Leaving out flat groups must change nothing, and momentum acts on a zero gradient.
            for parameter in parameters:
                parameter.grad = torch.zeros_like(parameter)
        grads = [local(p.grad) for p in parameters if p.grad is not None]
        norm = self._passes.norm_of_all(_norm(grads))
        if norm.isfinite():
            if self._max_grad_norm is not None and norm > self._max_grad_norm:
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
