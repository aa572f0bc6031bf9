"""Lets a user's function choose the training tasks, from the rewards of earlier steps.

The function changes its `state` while a batch is collected. But that work may be abandoned, or may
run ahead of training. So each step works on its own copy of the state, and checkpoints hold that
copy only after the step has been trained on.

A *queue* is a list of tasks that the function chooses from. There is one for each data source if
the sources have weights, and otherwise one for all of them.
"""

import hashlib
import logging
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from burnish.config.schema import Config
from burnish.data.sources import DataSource
from burnish.data.task_sampler import TaskBatch, TaskSampler, task_in
from burnish.errors import BrokenComponent, first_line
from burnish.plugins.finding import PassedObjects
from burnish.plugins.hook import Hook
from burnish.runs.formats import read_stamped, stamped
from burnish.runs.nested_state import join_state, split_state
from burnish.types import Metrics

log = logging.getLogger(__name__)

_ARGUMENTS = ("tasks", "count", "step", "rng", "state", "chosen", "log_metric")
_BUILTIN = {"curriculum": "burnish.training.curriculum:choose_by_variance"}
_STATE_FILE, _ARRAYS_FILE = "task_sampler.json", "task_sampler-{}.safetensors"


def load_task_sampler(config: Config, given: PassedObjects) -> Hook | None:
    """Find the user's or the built-in task sampler, if the config names one."""
    if not (name := config.task_sampler.name):
        return None
    arguments = _ARGUMENTS if config.algorithm.offline else (*_ARGUMENTS, "results")
    return Hook("task_sampler", name, config.task_sampler.options, given, arguments, _BUILTIN)


def curriculum_columns(config: Config) -> list[str]:
    """Return the column that the built-in curriculum groups the tasks by, if it has one."""
    sampler = config.task_sampler
    column = sampler.options.get("group_by") if sampler.name in _BUILTIN else None
    return [column] if column else []


class _Result(TypedDict):
    """The rewards of one task's responses in one step. A task with an overlong prompt has none."""

    index: int
    step: int
    rewards: list[float | None]


class _SamplerState(NamedTuple):
    """An immutable copy of the function's `state` for one queue of tasks."""

    encoded: Any
    arrays: bytes
    """The state's arrays, in the safetensors format."""
    seen: int
    """The last step whose results the function has been given."""

    @classmethod
    def of(cls, state: dict[Any, Any], seen: int) -> "_SamplerState":
        encoded, arrays = split_state(state, np.ndarray, "")
        # The safetensors library would write the elements of a strided view in the wrong order.
        dense: dict[str, NDArray[Any]] = {k: np.asarray(x, order="C") for k, x in arrays.items()}
        return cls(encoded, save(dense), seen)


class _Pick(NamedTuple):
    queue: int
    index_in_queue: int
    fits: bool


class _Step(NamedTuple):
    """The chosen tasks and the queues' states, for a step that has not been trained on yet."""

    states: list[_SamplerState]
    picks: list[_Pick]
    metrics: Metrics
    """The values that the function has logged."""


class CustomTaskSampler(TaskSampler):
    """A task sampler that calls the user's function to choose the tasks.

    The function is called separately for each queue's share of a batch, so source weights still
    hold.
    """

    def __init__(self, default: TaskSampler, hook: Hook, config: Config) -> None:
        super().__init__(default._sources, default._length_filter, config.run.seed)
        self.start_at(default._start)
        self._hook, self._lag = hook, config.rollout.max_lag
        self._has_results = not config.algorithm.offline
        self._states = [_SamplerState.of({}, 0) for _ in self._queues]
        """Each queue's state after the last step that was trained on."""
        self._results: list[list[_Result]] = [[] for _ in self._queues]
        """Each queue's results that have not yet been passed to the function."""
        self._open_steps: dict[int, _Step] = {}

    def batch_at(self, step: int, count: int, refills: int = 0) -> TaskBatch:
        """Call the user's function to choose a batch of `count` tasks for `step`.

        Dynamic sampling may call this several times in one step. All calls for a step must come
        before any call for the next step.
        """
        if step not in self._open_steps:
            previous = self._open_steps.get(step - 1)
            states = previous.states if previous else self._states
            self._open_steps[step] = _Step([*states], [], {})
        slots, picks = self._slots(step + refills, count), self._open_steps[step].picks
        counts = sorted(Counter(queue for queue, _ in slots).items())
        indices = {queue: self._choose_indices(step, queue, share) for queue, share in counts}
        tasks, skipped = [], 0
        for queue, position in slots:
            chosen = next(indices[queue])
            tokenized, index, misses = self._fit(queue, position, chosen)
            picks += [_Pick(queue, chosen, fits=False)] if misses else []
            picks.append(_Pick(queue, index, fits=True))
            tasks.append(tokenized)
            skipped += misses
        return TaskBatch(tasks, skipped)

    def finish_step(self, step: int, rewards: Sequence[list[float | None]]) -> Metrics:
        states, picks, metrics = self._open_steps[step]
        results = [
            [result for result in pending if result["step"] > state.seen]
            for pending, state in zip(self._results, states, strict=True)
        ]
        # Dynamic sampling may leave the last picks unsampled.
        sampled = zip((pick for pick in picks if pick.fits), rewards, strict=False)
        overlong = [pick for pick in picks if self._has_results and not pick.fits]
        for pick, own in [*sampled, *((pick, []) for pick in overlong)]:
            results[pick.queue].append({"index": pick.index_in_queue, "step": step, "rewards": own})
        # Later steps read these from other threads, so they are replaced and never modified.
        self._states, self._results = states, results
        del self._open_steps[step]
        return metrics

    def save(self, folder: Path) -> None:
        queues = [
            {"state": state.encoded, "seen": state.seen, "results": results}
            for state, results in zip(self._states, self._results, strict=True)
        ]
        fields = self._identity() | {"queues": queues}
        (folder / _STATE_FILE).write_text(stamped(fields), encoding="utf-8")
        for queue, state in enumerate(self._states):
            (folder / _ARRAYS_FILE.format(queue)).write_bytes(state.arrays)

    def restore(self, folder: Path) -> None:
        fields = read_stamped(folder / _STATE_FILE) if (folder / _STATE_FILE).exists() else {}
        if any(fields.get(name) != value for name, value in self._identity().items()):
            log.warning(
                "The checkpoint has no state of this task sampler for these tasks, so it starts "
                "with an empty one."
            )
            return
        for queue, saved in enumerate(fields["queues"]):
            arrays = (folder / _ARRAYS_FILE.format(queue)).read_bytes()
            self._states[queue] = _SamplerState(saved["state"], arrays, saved["seen"])
            self._results[queue] = saved["results"]

    def _identity(self) -> dict[str, Any]:
        """Return the function's name and a digest of the tasks, which a saved state must match."""
        digests = [hashlib.sha256(prompts).hexdigest() for prompts in self._prompt_digests()]
        return {"name": self._hook.name, "tasks": digests}

    def _choose_indices(self, step: int, queue: int, count: int) -> Iterator[int]:
        """Have the user's function choose `count` tasks from a queue, and store its new `state`."""
        states, picks, metrics = self._open_steps[step]
        encoded, arrays, seen = states[queue]
        state = join_state(encoded, {name: x.copy() for name, x in load(arrays).items()})
        # With `rollout.max_lag`, steps after `finished` may have finished too. Their results are
        # withheld, so that the choice of tasks does not depend on timing.
        finished = max(seen, step - 1 - self._lag)
        results = [
            result | {"rewards": [*result["rewards"]]}
            for result in self._results[queue]
            if seen < result["step"] <= finished
        ]
        tasks = _TaskRows(self._queues[queue])
        returned = self._hook.call(
            tasks=tasks,
            count=count,
            step=step,
            rng=np.random.default_rng([self._seed or 0, step, queue, len(picks)]),
            state=state,
            chosen=[pick.index_in_queue for pick in picks if pick.queue == queue],
            log_metric=lambda name, value: metrics.update({f"task_sampler/{name}": float(value)}),
            **({"results": results} if self._has_results else {}),
        )
        indices = self._read_indices(returned, count, len(tasks))
        try:
            states[queue] = _SamplerState.of(state, finished)
        except (TypeError, ValueError, RecursionError, SafetensorError) as error:
            raise BrokenComponent(
                f"{self._hook.where} left a `state` that cannot be saved: {first_line(error)}. Use "
                "numbers, text, None, lists, tuples, dicts and NumPy arrays of numbers."
            ) from None
        return iter(indices)

    def _read_indices(self, returned: Any, count: int, total: int) -> list[int]:
        expected = f"{self._hook.where} should return {count} integers from 0 to {total - 1}"
        try:
            indices = list(map(operator.index, returned))
        except Exception as error:  # A generator runs the user's code here.
            raise BrokenComponent(f"{expected}, but {first_line(error)}.") from error
        if len(indices) != count:
            raise BrokenComponent(f"{expected}, but returned {len(indices)}.")
        if outside := [index for index in indices if not 0 <= index < total]:
            raise BrokenComponent(f"{expected}, but one of them is {outside[0]}.")
        return indices


class _TaskRows(Sequence[dict[str, Any]]):
    """A queue's tasks as the function sees them. A row is read only when it is accessed."""

    def __init__(self, sources: Sequence[DataSource]) -> None:
        self._sources = sources

    def __len__(self) -> int:
        return sum(map(len, self._sources))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(position := range(len(self))[index], range):
            return [self[each] for each in position]
        task = task_in(self._sources, position)
        own = {"prompt": task.prompt, "answer": task.answer}
        return {"source": task.source, **task.columns, **own}
