"""Loading a model, a run or a checkpoint, with no learner, and having it answer."""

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
from burnish.launch.prepare_tasks import announce, make_chat, prepare_tasks
from burnish.learner.sharded_model import ModelPlacement
from burnish.memory.allocator import keeping_freed_memory
from burnish.model import loading
from burnish.model.device import choose_device, selected
from burnish.rewards.grading import Grader
from burnish.rollout.collector import RolloutCollector
from burnish.rollout.episode import EpisodeContext
from burnish.runs.checkpoints import Checkpoints, verify_checkpoint
from burnish.runs.formats import CHECKPOINTS, MODEL
from burnish.runs.identity import read_config
from burnish.runs.manifests import CHECKPOINT_MANIFEST
from burnish.tools.export import export
from burnish.types import Deliver, Group, Request, Round, Sampler, Sampling, Trajectory, Weights

log = logging.getLogger(__name__)

_QUIET_SECONDS = 30


@contextmanager
def prepared(models: Sequence[ModelConfig]) -> Iterator[list[ModelConfig]]:
    """Each as a whole model. A wrong name is refused before the first is asked anything."""
    with TemporaryDirectory(prefix="burnish-") as scratch:
        whole = [
            model.model_copy(update={"name": _whole(str(model.name), Path(scratch, str(number)))})
            for number, model in enumerate(models)
        ]
        for key, model in zip(("`model.name`", "--against"), whole, strict=False):
            try:
                loading.load_tokenizer(model)
            except UserError as error:
                raise UserError(str(error).replace("`model.name`", key)) from None
        yield whole


def _whole(name: str, spare: Path) -> str:
    """A run stands for its final model, or else for its newest intact checkpoint."""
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
        export(path, spare, as_adapter=False, base=None)
    except UserError as error:
        raise UserError(str(error).replace("--base", "--base to `burnish export`")) from None
    return str(spare)


def ask(config: Config, sources: list[DataSource], setting: EnvSpec, grader: Grader) -> list[Group]:
    """With the random numbers of a run's own evaluations."""
    gc.collect()  # the model that was asked before
    holding = ModelPlacement(choose_device(config.run.device))
    with selected(holding.device):
        module = holding.load(config.model)
        tokenizer = loading.load_tokenizer(config.model)
        chat = make_chat(config, tokenizer, module.generation_config, setting)
        fitted = prepare_tasks(Splits([], sources), config, module.config, chat)
        if not fitted.val:
            raise UserError("No held-out prompt fits the limit. Raise it, or shorten them.")
        announce(config, module.generation_config, chat)
        network, cache = build_sampler(config, holding, module, fitted.longest)
        sampling, interactive = config.eval_sampling, config.env.interactive
        total = len(fitted.val) * sampling.samples
        log.info("Asking %d tasks, for %d responses.", len(fitted.val), total)
        sampler = _Counting(BuiltinSampler(network, chat, cache))
        stage = (
            EpisodeContext(setting, chat, fitted.longest, config.grading) if interactive else None
        )
        with keeping_freed_memory():
            collector = RolloutCollector(sampler, grader, stage)
            return collector.collect(fitted.val, sampling, (config.run.seed, 0))


@dataclass
class _Counting:
    """Says now and then how far it has come."""

    sampler: Sampler
    count: int = 0
    said: float = field(default_factory=time.monotonic)

    def load(self, weights: Weights, version: int) -> None:
        self.sampler.load(weights, version)

    @contextmanager
    def session(self, sampling: Sampling, turns: bool = False) -> Iterator[Round]:
        with self.sampler.session(sampling, turns) as sample:

            def counted(requests: Sequence[Request], deliver: Deliver) -> None:
                def note(place: int, number: int, trajectory: Trajectory) -> None:
                    deliver(place, number, trajectory)
                    self.count += 1
                    if time.monotonic() - self.said > _QUIET_SECONDS:
                        self.said = time.monotonic()
                        log.info("%d %s so far.", self.count, "turns" if turns else "responses")

                sample(requests, note)

            yield counted
