"""Loads a model, run or checkpoint for inference only, and generates graded responses with it."""

import gc
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from burnish.config.load import RUN_STAMP
from burnish.config.schema import Config, ModelConfig
from burnish.data.sources import DataSource
from burnish.data.splits import Splits
from burnish.envs.adapter import EnvSpec
from burnish.errors import UserError
from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.launch.build_models import build_sampler
from burnish.launch.prepare_tasks import log_config_warnings, make_chat, prepare_tasks
from burnish.learner.sharded_model import ModelPlacement
from burnish.memory.allocator import keeping_freed_memory
from burnish.model import loading
from burnish.model.device import choose_device, use_device
from burnish.rewards.grading import Grader
from burnish.rollout.collector import RolloutCollector
from burnish.rollout.episode import EpisodeContext
from burnish.runs.checkpoints import Checkpoints, verify_checkpoint
from burnish.runs.formats import CHECKPOINTS, MODEL
from burnish.runs.identity import read_config
from burnish.runs.manifests import CHECKPOINT_MANIFEST
from burnish.tools.export import export
from burnish.types import (
    Group,
    Request,
    ResponseCallback,
    SampleFunction,
    Sampler,
    Sampling,
    Trajectory,
    Weights,
)

log = logging.getLogger(__name__)

_PROGRESS_INTERVAL_SECONDS = 30


@contextmanager
def resolve_models(models: Sequence[ModelConfig]) -> Iterator[list[ModelConfig]]:
    """Yield a copy of each model config whose `name` is a loadable Hugging Face model.

    Every tokenizer is loaded here, so that a wrong name fails before any generation starts.
    Exported checkpoints are deleted on exit.
    """
    with TemporaryDirectory(prefix="burnish-") as scratch:
        resolved = [
            model.model_copy(
                update={"name": _resolve_model(str(model.name), Path(scratch, str(index)))}
            )
            for index, model in enumerate(models)
        ]
        for key, model in zip(("`model.name`", "--against"), resolved, strict=False):
            try:
                loading.load_tokenizer(model)
            except UserError as error:
                raise UserError(str(error).replace("`model.name`", key)) from None
        yield resolved


def _resolve_model(name: str, export_folder: Path) -> str:
    """Turn the path of a run or a checkpoint into a model folder. Other names are unchanged.

    A run means its final model, or its newest intact checkpoint if it has not finished. A LoRA or
    sharded checkpoint is first exported to `export_folder`.
    """
    path = Path(name).expanduser().absolute()
    if (path / RUN_STAMP).is_file():
        checkpoints = Checkpoints(path / CHECKPOINTS)
        saved, steps = checkpoints.latest, read_config(path).train.steps
        if (path / MODEL).is_dir() and saved in (0, steps):
            return str(path / MODEL)
        if not saved:
            raise UserError(f"{name} has saved no checkpoint yet, so it has no model to evaluate.")
        saved = checkpoints.newest_intact()
        log.info("%s has not finished. Its newest checkpoint is of step %d.", name, saved)
        path = checkpoints.path(saved)
    elif (path / CHECKPOINT_MANIFEST).is_file():
        verify_checkpoint(path)
    else:
        return name
    if (path / "config.json").is_file():
        return str(path)
    try:
        export(path, export_folder, as_adapter=False, base=None)
    except UserError as error:
        raise UserError(str(error).replace("--base", "--base to `burnish export`")) from None
    return str(export_folder)


def generate_responses(
    config: Config, sources: list[DataSource], env_spec: EnvSpec, grader: Grader
) -> list[Group]:
    """Load `config.model`, and return one group of graded responses for each task.

    The sampling seed is that of the evaluations during training, so a run's scores are reproduced.
    """
    gc.collect()  # Free the previous model before loading this one.
    placement = ModelPlacement(choose_device(config.run.device))
    with use_device(placement.device):
        module = placement.load(config.model)
        tokenizer = loading.load_tokenizer(config.model)
        chat = make_chat(config, tokenizer, module.generation_config, env_spec)
        prepared = prepare_tasks(Splits([], sources), config, module.config, chat)
        if not prepared.val:
            raise UserError(
                "Every evaluation prompt is over the token limit. Shorten the prompts, or raise "
                "`data.max_prompt_tokens` if it is set."
            )
        log_config_warnings(config, module.generation_config, chat)
        network, cache = build_sampler(config, placement, module, prepared.longest)
        sampling, interactive = config.eval_sampling, config.env.interactive
        total = len(prepared.val) * sampling.samples
        log.info("Evaluating %d tasks, with %d responses in all.", len(prepared.val), total)
        sampler = _ProgressSampler(BuiltinSampler(network, chat, cache))
        episode_context = (
            EpisodeContext(env_spec, chat, prepared.longest, config.grading)
            if interactive
            else None
        )
        with keeping_freed_memory():
            collector = RolloutCollector(sampler, grader, episode_context)
            return collector.collect(prepared.val, sampling, (config.run.seed, 0))


@dataclass
class _ProgressSampler:
    """Wraps a sampler, and periodically logs how many responses have finished."""

    sampler: Sampler
    count: int = 0
    last_logged: float = field(default_factory=time.monotonic)

    def load(self, weights: Weights, version: int) -> None:
        self.sampler.load(weights, version)

    @contextmanager
    def session(self, sampling: Sampling, turns: bool = False) -> Iterator[SampleFunction]:
        with self.sampler.session(sampling, turns) as sample:

            def sample_with_progress(
                requests: Sequence[Request], deliver: ResponseCallback
            ) -> None:
                def deliver_and_count(
                    request_index: int, sample_index: int, trajectory: Trajectory
                ) -> None:
                    deliver(request_index, sample_index, trajectory)
                    self.count += 1
                    if time.monotonic() - self.last_logged > _PROGRESS_INTERVAL_SECONDS:
                        self.last_logged = time.monotonic()
                        log.info("%d %s so far.", self.count, "turns" if turns else "responses")

                sample(requests, deliver_and_count)

            yield sample_with_progress
