"""The checks of a config: its data, reward, memory, run folder, disk space and one small step."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from burnish.config.keys import flatten, nest
from burnish.config.schema import DEFAULT_BACKEND, Config
from burnish.data.sources import DataSource
from burnish.errors import UserError
from burnish.launch.inputs import load_inputs, resolve_vision, try_out_code
from burnish.launch.start import start, with_steps
from burnish.rewards.grading import Grader
from burnish.runs.folder import RunFolder
from burnish.runs.fork import check_fork, find_parent
from burnish.runs.formats import CHECKPOINTS
from burnish.runs.recovery import check_ownership
from burnish.telemetry.console import shortened
from burnish.telemetry.diagnoses import MAX_PROB_ERROR, drift_remedy
from burnish.tools.doctor.checks import CheckResult, check_disk, find_existing_folder, format_size
from burnish.training.context import Trainer, TrainingContext
from burnish.types import Grade, Metrics, RewardInput, Task

_MAX_NEW_TOKENS = 64
_SMALL_STEP_SETTINGS = {
    "rollout.prompts_per_step": 2,
    "rollout.screening_samples": None,
    "train.steps": 1,
    "train.passes": None,
    "train.schedule": "constant",
    "train.minibatches": 1,
    "train.epochs": 1,
    "algorithm.dynamic_sampling": False,
    "algorithm.overlong_buffer": None,
    "critic.warmup_steps": 0,
    "run.mirror": None,
    "run.fork_from": None,
    "monitor.port": None,
    "monitor.loggers": (),
}
_UNKNOWN_OPTIMIZER = CheckResult("skipped", "The size of your optimizer's state is not known.")
_MAX_TASKS = 32
_REFERENCE_COLUMN = "reference_response"
_SOLUTION_COLUMNS = (_REFERENCE_COLUMN, "canonical_solution", "solution", "code")
"""Columns that may hold a complete correct response."""
_ANSWER_TEMPLATES = (
    "@",
    "The answer is \\boxed{@}.",
    "#### @",
    "Answer: @",
    "Final answer: @",
    "<answer>@</answer>",
    "<think>So.</think>\n<answer>@</answer>",
    '"@"',
    "**@**",
    "[[@]]",
    "```\n@\n```",
    '{"answer": "@"}',
)
_NON_ANSWERS = ("I do not know.", "")


class DryRun:
    """The checks that `burnish doctor` makes of a config, without starting its run.

    Call `check_data` first, because it loads what the others use. If it fails, call no others.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._folder = Path(config.run.dir or "").expanduser()

    def check_data(self) -> Iterator[CheckResult]:
        """Load the tasks and the user's code, and measure the longest sequence in tokens."""
        from burnish.launch.prepare_tasks import make_chat, prepare_tasks
        from burnish.model import loading

        config = self._config
        if config.model.name is None:
            raise UserError("There is no model. Give one, as in model=NAME.")
        self._inputs = inputs = load_inputs(config, {})
        self._config = config = resolve_vision(config, [*inputs.tasks.train, *inputs.tasks.val])
        try_out_code(inputs)
        model = config.model
        tokenizer, generation = loading.load_tokenizer(model), loading.load_generation(model)
        chat = make_chat(config, tokenizer, generation, inputs.env_spec)
        prepared = prepare_tasks(inputs.tasks, config, loading.load_architecture(model), chat)
        self._task_count, self._max_tokens = sum(map(len, inputs.tasks.train)), prepared.max_seq_len
        tasks = f"{self._task_count} training tasks and {len(prepared.val)} held out."
        length = f"A prompt with its response takes up to {self._max_tokens} tokens."
        yield CheckResult("ok", f"{tasks} {length}")

    def check_reward(self) -> Iterator[CheckResult]:
        """Test the reward on the reference answers of each data source."""
        config, tasks = self._config, self._inputs.tasks
        if config.algorithm.offline:
            yield CheckResult("skipped", f"`{config.algorithm.name}` uses no reward.")
            return
        with Grader(self._inputs.rewards, config.grading) as grader:
            for source in filter(len, (*tasks.train, *(tasks.val if config.data.val else ()))):
                yield from _check_references(source, grader)

    def check_memory(self) -> Iterator[CheckResult]:
        """Compare a process's estimated peak memory with what its device has."""
        from burnish.memory.planner import build_memory_model, detect_device

        config = self._config
        if config.placement.ray or config.train.backend != DEFAULT_BACKEND:
            yield CheckResult("skipped", "Memory is not estimated on Ray, or for another backend.")
            return
        if config.train.has_custom_optimizer:
            yield _UNKNOWN_OPTIMIZER
            return
        if config.algorithm.offline:
            config = _with_overrides(config, {"data.max_tokens": self._max_tokens})
        elif not config.is_multi_turn:
            prompt = self._max_tokens - config.rollout.max_new_tokens
            config = _with_overrides(config, {"data.max_prompt_tokens": max(prompt, 1)})
        estimate = build_memory_model(config, detect_device(config, config.devices))
        available = f"A process has {format_size(estimate.device.memory)}"
        if estimate.fit_error:
            remedy = "`burnish plan` suggests a layout. LoRA or shorter sequences use less memory."
            yield CheckResult("FAILED", f"{available}, and {estimate.fit_error}. {remedy}")
        elif estimate.small_cache_problem:
            yield CheckResult("warning", estimate.small_cache_problem)
        else:
            needed = format_size(estimate.peak)
            yield CheckResult("ok", f"{available}, and needs up to about {needed}.")

    def check_folder(self) -> Iterator[CheckResult]:
        """Check that this config can start or resume a run in `run.dir`."""
        config = _with_overrides(with_steps(self._config, self._task_count), {"run.mirror": None})
        check_ownership(self._folder)
        saved = RunFolder(self._folder, config).resume_point.step
        plan = f"resume after step {saved}" if saved else "start from step 0"
        if config.run.fork_from and not saved:
            parent, algorithm = find_parent(self._config), self._inputs.algorithm
            check_fork(parent, config, bool(algorithm and algorithm.needs_critic))
            plan = f"continue {parent.checkpoint}"
        yield CheckResult("ok", f"The run would {plan} in {self._folder}.")

    def check_disk(self) -> Iterator[CheckResult]:
        """Check that the disk has space for the checkpoints and the final model."""
        from burnish.memory.model_shape import ModelShape

        train, algorithm = self._config.train, self._inputs.algorithm
        if train.has_custom_optimizer:
            yield _UNKNOWN_OPTIMIZER
            return
        shape = ModelShape(self._config.model)
        counts = shape.kinds(self._config.parallel)
        trained = sum(count for kind, count in counts.items() if kind.trained)
        in_muon = shape.hidden_matrices * (train.optimizer == "muon")  # Muon keeps one moment.
        checkpoint_bytes = 4 * (trained * (1 + train.optimizer_states) - in_muon)
        checkpoint_bytes *= 2 if algorithm and algorithm.needs_critic else 1
        periods = filter(None, (train.save_every, train.keep_best and train.eval_every))
        saves = math.inf if train.passes else 1 + sum((train.steps - 1) // x for x in periods)
        # While a checkpoint is being written, there is one more than the run keeps.
        kept = min(train.keep_last + train.keep_best + 1, saves)
        existing = (self._folder / CHECKPOINTS).rglob("*.safetensors")
        needed = kept * checkpoint_bytes + 4 * shape.parameters
        needed -= sum(file.stat().st_size for file in existing)
        yield from check_disk(self._folder, max(needed, checkpoint_bytes))

    def check_trial_step(self, fits: bool) -> Iterator[CheckResult]:
        """Train one small step, and compare the sampler's and the learner's probabilities.

        The step uses the config's own ranks and samplers, and nothing is saved. `fits` says whether
        the memory check passed. If it did not, this check is skipped.
        """
        if not fits:
            yield CheckResult("skipped", "The model may not fit in memory.")
            return
        config, metrics = self._config, Metrics()

        def run_one_step(context: TrainingContext, trainer: Trainer, _: Metrics) -> None:
            with context.signals.stoppable():
                metrics.update(trainer.update(trainer.collect_batch(1), 1))

        rollout, parent = config.rollout, find_existing_folder(self._folder)
        with TemporaryDirectory(prefix=".burnish-", dir=parent) as scratch:
            small = _SMALL_STEP_SETTINGS | {
                "rollout.samples_per_prompt": min(rollout.samples_per_prompt, 4),
                "rollout.max_new_tokens": min(rollout.max_new_tokens, _MAX_NEW_TOKENS),
                "run.dir": scratch,
            }
            start(_with_overrides(config, small), {}, run_one_step)
        error = metrics.get("mismatch/prob_error", 0)
        found = f"the sampler's and the learner's probabilities differ by a factor of {error:.4f}"
        if metrics["skipped_updates"]:
            yield CheckResult("FAILED", "The gradient is not finite. Try model.dtype=float32.")
        elif "mismatch/prob_error" not in metrics:
            yield CheckResult("ok", f"A small step ran, with a loss of {metrics['loss']:.3g}.")
        elif error <= MAX_PROB_ERROR:
            yield CheckResult("ok", f"In a small step, {found} on average.")
        else:
            remedy = drift_remedy(_with_overrides(config, {"rollout.max_lag": 0}))
            yield CheckResult("FAILED", f"On the same weights, {found} on average. {remedy}")


def _with_overrides(config: Config, changes: dict[str, object]) -> Config:
    """Copy a config with some keys changed, skipping the check for keys that have no effect."""
    return Config.model_validate(nest(flatten(config.model_dump()) | changes))


class _GradedPair(NamedTuple):
    """A task's correct response and a wrong one in the same format, with their grades."""

    task: Task
    responses: tuple[str, str]
    right: Grade
    wrong: Grade

    @property
    def passed(self) -> bool:
        return self.right.reward is not None and self.right.reward > (self.wrong.reward or 0)


def _check_references(source: DataSource, grader: Grader) -> Iterator[CheckResult]:
    """Check that a reward accepts any text, and scores reference answers above wrong ones.

    Uses up to `_MAX_TASKS` evenly spaced tasks. The answer format that the reward expects is
    unknown, so a task passes if its reference answer scores above a wrong answer in any one of the
    formats in `_ANSWER_TEMPLATES`.
    """
    rewards = grader.rewards[source.name]
    if not rewards:
        yield CheckResult("skipped", f"{source.name} has no `reward`.")
        return
    tasks = list(islice(source, 0, None, -(-len(source) // _MAX_TASKS)))
    answer_key = ".".join(source.row_format.answer or ())
    reads_answers = any(reward.reads_answers(answer_key) for reward in rewards)
    testable = (task for task in tasks if reads_answers or task.columns.get(_REFERENCE_COLUMN))
    by_task = [pairs for task in testable if (pairs := list(_grade_pairs(task, grader)))]
    grades = [grade for task in tasks for grade in _grade_responses(task, _NON_ANSWERS, grader)]
    grades += [grade for pair in chain(*by_task) for grade in (pair.right, pair.wrong)]

    tested = f"{len(by_task)} tasks of {source.name}"
    if faults := [grade.fault for grade in grades if grade.fault]:
        found = f"Grading failed on {len(faults)} of {len(grades)} texts. {faults[0].message}"
        remedy = "A reward should return a number for any text, even an empty one."
        yield CheckResult("FAILED", f"{found} {remedy}")
    elif not by_task:
        found = f"The reward of {source.name} runs, but there is no reference answer to test it on."
        if len({grade.reward for grade in grades}) == 1 and not any(x.builtin for x in rewards):
            yield CheckResult("warning", f"{found} It gave {grades[0].reward} to all test texts.")
        else:
            yield CheckResult("skipped", found)
    elif failures := [pairs[0] for pairs in by_task if not pairs[-1].passed]:
        task, (right_text, wrong_text), right, wrong = failures[0]
        yield CheckResult(
            "FAILED" if len(failures) == len(by_task) else "warning",
            f"On {len(failures)} of {tested}, the reference earns no more than a wrong answer. On "
            f"{task.origin}, {shortened(right_text, 80)!r} gets {right.reward}, and {wrong_text!r} "
            f"gets {wrong.reward}. Fix `reward` or `data.answer_key`. If the reward is correct but "
            f"expects its own format, put a correct response in a column `{_REFERENCE_COLUMN}`.",
        )
    else:
        yield CheckResult("ok", f"On {tested}, the reference earns more than a wrong answer.")


def _grade_pairs(task: Task, grader: Grader) -> Iterator[_GradedPair]:
    """Grade a correct and a wrong response in each answer format, and yield each pair.

    It stops once the correct response scores higher, or the reward fails on either response.
    """
    for pair in _response_pairs(task):
        yield (graded := _GradedPair(task, pair, *_grade_responses(task, pair, grader)))
        if graded.passed or graded.right.fault or graded.wrong.fault:
            return


def _grade_responses(task: Task, responses: Sequence[str], grader: Grader) -> list[Grade]:
    with grader.batch(len(responses)) as batch:
        for index, response in enumerate(responses):
            batch.add((0, index), RewardInput(task, response))
        return [grade for _, grade in sorted(batch.grades().items())]


def _response_pairs(task: Task) -> Iterator[tuple[str, str]]:
    """Yield (correct, wrong) responses: the row's full solutions, then each answer template."""
    answers = [task.answer, *task.answer[:1]] if isinstance(task.answer, list) else [task.answer]
    answers = [answer for answer in answers if answer is not None]
    texts = [x if isinstance(x, str) else json.dumps(x, default=str) for x in answers]
    wrong = next((x for x in ("9876543", "-10201") if not any(t in x for t in texts)), "none")
    for solution in map(task.columns.get, _SOLUTION_COLUMNS):
        if isinstance(solution, str) and solution.strip():
            yield solution, wrong
    for text, template in product(texts, _ANSWER_TEMPLATES):
        yield template.replace("@", text), template.replace("@", wrong)
