"""A config, tried out: its data, reward, memory and one small step."""

import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from burnish.config.keys import flatten, nest
from burnish.config.schema import DEFAULT_BACKEND, Config
from burnish.errors import UserError
from burnish.launch.inputs import load_inputs, try_out_code
from burnish.launch.start import start, with_steps
from burnish.rewards.grading import Grader
from burnish.runs.folder import RunFolder
from burnish.runs.formats import CHECKPOINTS
from burnish.runs.ownership import check_ownership
from burnish.telemetry.symptoms import LARGEST_MISMATCH, drift_remedy
from burnish.tools.doctor.machine import check_disk, nearest_folder
from burnish.tools.doctor.references import check_references
from burnish.tools.doctor.results import CheckResult, gigabytes
from burnish.training.context import Trainer, TrainingContext
from burnish.types import Metrics

if TYPE_CHECKING:
    from burnish.memory.model_shape import ModelShape

_TOKENS = 64
_SMALL = {
    "rollout.prompts_per_step": 2,
    "train.steps": 1,
    "train.passes": None,
    "train.minibatches": 1,
    "train.epochs": 1,
    "algorithm.dynamic_sampling": False,
    "algorithm.overlong_buffer": None,
    "critic.warmup_steps": 0,
    "run.mirror": None,
    "monitor.port": None,
    "monitor.loggers": (),
}


class DryRun:
    """Its checks are to be made in order, and none after the data's has failed."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._folder = Path(config.run.dir or "").expanduser()

    def data(self) -> Iterator[CheckResult]:
        from burnish.launch.prepare_tasks import make_chat, prepare_tasks
        from burnish.model import loading

        config = self._config
        if config.model.name is None:
            raise UserError("There is no model. Give one, as in model=NAME.")
        inputs = load_inputs(config, {})
        try_out_code(inputs)
        self._inputs = inputs
        tokenizer, generation = (
            loading.load_tokenizer(config.model),
            loading.load_generation(config.model),
        )
        chat = make_chat(config, tokenizer, generation, inputs.setting)
        fitted = prepare_tasks(inputs.tasks, config, loading.load_architecture(config.model), chat)
        self._longest = fitted.longest
        yield CheckResult(
            "ok",
            f"{sum(map(len, inputs.tasks.train))} training tasks and {len(fitted.val)} held out. A "
            f"prompt with its response takes up to {fitted.longest} tokens.",
        )

    def reward(self) -> Iterator[CheckResult]:
        config, tasks = self._config, self._inputs.tasks
        if config.algorithm.offline:
            yield CheckResult("skipped", f"`{config.algorithm.name}` has none.")
            return
        with Grader(self._inputs.rewards, config.grading) as grader:
            for source in filter(len, (*tasks.train, *(tasks.val if config.data.val else ()))):
                yield from check_references(source, grader)

    def memory(self) -> Iterator[CheckResult]:
        from burnish.memory.planner import device_here, estimate_for

        config = self._config
        if config.placement.ray or config.train.backend != DEFAULT_BACKEND:
            yield CheckResult(
                "skipped", "It is known only for the default backend, on this machine."
            )
            return
        if config.algorithm.offline:
            config = _changed(config, {"data.max_tokens": self._longest})
        elif not config.env.interactive:
            prompt = self._longest - config.rollout.max_new_tokens
            config = _changed(config, {"data.max_prompt_tokens": max(prompt, 1)})
        estimate = estimate_for(config, device_here(config, config.devices))
        room = f"A process has {gigabytes(estimate.device.memory)}"
        if estimate.obstacle:
            remedy = "`burnish plan` suggests a layout. LoRA, or shorter sequences, need less."
            yield CheckResult("FAILED", f"{room}, and {estimate.obstacle}. {remedy}")
        else:
            yield CheckResult("ok", f"{room}, and needs up to about {gigabytes(estimate.peak)}.")

    def folder(self) -> Iterator[CheckResult]:
        config = with_steps(self._config, sum(map(len, self._inputs.tasks.train)))
        check_ownership(self._folder)
        saved = RunFolder(self._folder, _changed(config, {"run.mirror": None})).resume_point.step
        plan = f"resume after step {saved}" if saved else "start afresh"
        yield CheckResult("ok", f"The run would {plan} in {self._folder}.")

    def disk(self) -> Iterator[CheckResult]:
        """One more checkpoint than is kept stands while the newest is written."""
        train, anatomy, algorithm = self._config.train, self._anatomy, self._inputs.algorithm
        kinds = anatomy.kinds(self._config.parallel)
        trained = sum(count for kind, count in kinds.items() if kind.trained)
        each = trained * (12 if train.optimizer == "adamw" else 4)
        each *= 2 if algorithm and algorithm.needs_critic else 1
        periods = [
            period for period in (train.save_every, train.keep_best and train.eval_every) if period
        ]
        saves = math.inf if train.passes else 1 + sum((train.steps - 1) // x for x in periods)
        needed = each * min(train.keep_last + train.keep_best + 1, saves) + 4 * anatomy.parameters
        there = sum(
            file.stat().st_size for file in (self._folder / CHECKPOINTS).rglob("*.safetensors")
        )
        yield from check_disk(self._folder, max(needed - there, each))

    def step(self) -> Iterator[CheckResult]:
        """On the config's own ranks and samplers. Nothing is saved."""
        config, metrics = self._config, Metrics()

        def once(job: TrainingContext, steps: Trainer, _: Metrics) -> None:
            with job.signals.stoppable():
                metrics.update(steps.learn(steps.gather(1), 1))

        rollout = config.rollout
        with TemporaryDirectory(prefix=".burnish-", dir=nearest_folder(self._folder)) as scratch:
            small = _SMALL | {
                "rollout.samples_per_prompt": min(rollout.samples_per_prompt, 4),
                "rollout.max_new_tokens": min(rollout.max_new_tokens, _TOKENS),
                "run.dir": scratch,
            }
            start(_changed(config, small), {}, once)
        error = metrics.get("mismatch/prob_error")
        if metrics["skipped_updates"]:
            yield CheckResult("FAILED", "The gradient is not finite. Try model.dtype=float32.")
        elif error is None:
            yield CheckResult("ok", f"A small step ran, with a loss of {metrics['loss']:.3g}.")
        else:
            found = (
                f"the sampler's and the learner's probabilities differ by a factor of {error:.4f}"
            )
            if error <= LARGEST_MISMATCH:
                yield CheckResult("ok", f"In a small step, {found} on average.")
            else:
                remedy = drift_remedy(_changed(config, {"rollout.max_lag": 0}))
                yield CheckResult("FAILED", f"On the same weights, {found} on average. {remedy}")

    @cached_property
    def _anatomy(self) -> "ModelShape":
        from burnish.memory.model_shape import ModelShape

        return ModelShape(self._config.model)


def _changed(config: Config, changes: dict[str, object]) -> Config:
    """Keys that this leaves idle are not refused."""
    return Config.model_validate(nest(flatten(config.model_dump()) | changes))
