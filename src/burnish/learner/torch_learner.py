"""The learner for one device."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from burnish.config.schema import TrainConfig
from burnish.learner.batches import Batch, Budget, pack, split
from burnish.learner.optimizer import load_state, make_optimizer, save_state
from burnish.model.chat import ChatFormat
from burnish.model.files import reload_weights, save_model
from burnish.model.memory import naming_the_remedy
from burnish.model.network import Network
from burnish.types import (
    Distribution,
    Example,
    Loss,
    NamedWeights,
    Scores,
    Signals,
    Trajectory,
    Update,
)

_OPTIMIZER_FILE = "optimizer.safetensors"
_MEMORY_KEY = "`train.micro_batch_tokens`"


class TorchScorer:
    def __init__(self, network: Network, distribution: Distribution, budget: Budget) -> None:
        self._network = network
        self._distribution = distribution
        self._budget = budget

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory]) -> list[Scores]:
        found: dict[int, Scores] = {}
        with naming_the_remedy(_MEMORY_KEY):
            for numbers, batch in self._micro_batches(trajectories):
                found.update(zip(numbers, _unpack(self._forward(batch), batch), strict=True))
        return [found[number] for number in range(len(trajectories))]

    def _micro_batches(
        self, trajectories: Sequence[Trajectory]
    ) -> Iterator[tuple[list[int], Batch]]:
        longest = max((len(trajectory.prompt_ids) for trajectory in trajectories), default=0)
        share = self._network.shared
        for numbers in split(trajectories, self._budget.tokens(longest), share):
            yield numbers, pack([trajectories[number] for number in numbers], share)

    def _forward(self, batch: Batch) -> Scores:
        network = self._network
        recompute = torch.is_grad_enabled() and self._budget.recomputes(len(batch.tree.tokens))
        with network.computing():
            features = network.features(batch.tree, recompute)
            sources = features.index_select(0, network.ids(batch.sources))
            return network.head.score(sources, network.ids(batch.targets), self._distribution)


class TorchLearner(TorchScorer):
    def __init__(
        self,
        network: Network,
        distribution: Distribution,
        budget: Budget,
        chat: ChatFormat,
        config: TrainConfig,
    ) -> None:
        super().__init__(network, distribution, budget)
        self._chat = chat
        self._max_grad_norm = config.max_grad_norm
        self._optimizer = make_optimizer(network.module, config)

    def update(self, examples: Sequence[Example], loss: Loss, lr: float) -> Update:
        totals: defaultdict[str, float] = defaultdict(float, loss=0.0)
        found: dict[int, Scores] = {}
        device = self._network.device
        with naming_the_remedy(_MEMORY_KEY), torch.enable_grad(), _repeatable(device):
            for numbers, batch in self._micro_batches([example.trajectory for example in examples]):
                columns = zip(*(examples[number].signals for number in numbers), strict=True)
                scores = self._forward(batch)
                terms = loss(scores, Signals(*(torch.cat(column).to(device) for column in columns)))
                terms.loss.backward()
                for name, value in {"loss": terms.loss, **terms.metrics}.items():
                    totals[name] += value.item()
                found.update(zip(numbers, _unpack(scores, batch), strict=True))
        norm = self._step(lr)
        return Update(
            metrics={**totals, "grad_norm": norm.item()},
            scores=[found[number] for number in range(len(examples))],
            applied=bool(norm.isfinite()),
        )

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


def _unpack(scores: Scores, batch: Batch) -> list[Scores]:
    parts = (column.detach().cpu().split(batch.lengths) for column in scores)
    return [Scores(*columns) for columns in zip(*parts, strict=True)]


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
