"""A whole run in this process, as plain objects."""

from pathlib import Path
from typing import NamedTuple

from burnish.algorithms.assessment import Scorers
from burnish.config.schema import Config
from burnish.launch.codec import with_boundaries
from burnish.launch.fit import announce, fit_tasks
from burnish.launch.inputs import Inputs
from burnish.launch.models import Models, build_models, load_models
from burnish.launch.provenance import Provenance, fingerprint_model_files
from burnish.launch.steps import Parts, make_steps
from burnish.loops.job import Drive, Job
from burnish.loops.signals import Signals
from burnish.loops.state import State
from burnish.model import files
from burnish.model.allocator import keeping_freed_memory
from burnish.model.device import choose_device, selected
from burnish.parallel.codecs.coder import codec_metrics
from burnish.parallel.holding import Holding
from burnish.rewards.grading import Grader
from burnish.runs.folder import open_folder
from burnish.telemetry.progress import Progress
from burnish.types import Metrics


def run_locally(
    config: Config, inputs: Inputs, provenance: Provenance, progress: Progress, drive: Drive
) -> Path:
    """Train to the end, and return the run folder."""
    holding = Holding(choose_device(config.run.device))
    tokenizer = files.load_tokenizer(config.model)
    config = with_boundaries(config)
    with open_folder(config) as folder, selected(holding.device):
        loaded = load_models(config, holding, tokenizer, inputs.setting)
        module, chat = loaded.module, loaded.chat
        fitted = fit_tasks(inputs.tasks, config, module.config, chat)
        announce(config, module.generation_config, chat)
        models = build_models(config, holding, loaded, inputs.algorithm, fitted.longest)
        state = State(models.policy, models.critic, config.algorithm.kl_coef)
        scorers = Scorers(models.reference, models.critic, models.teacher, models.policy)
        assert models.sampler

        grader = Grader(inputs.rewards, config.grading)
        with keeping_freed_memory(), Signals() as signals, progress, grader:
            job = Job(config, state, folder, progress, signals)
            parts = Parts(
                chat, module.config, models.sampler, scorers, grader, _Gauges(config, models)
            )
            steps = make_steps(job, inputs, fitted, parts)
            identity = provenance.identity(
                config, loaded.fingerprints | fingerprint_model_files(config)
            )
            drive(job, steps, folder.begin(identity, provenance.code, state))
    return folder.path


class _Gauges(NamedTuple):
    config: Config
    models: Models

    def begin(self, step: int) -> None:
        self.models.begin(step)

    def report(self) -> Metrics:
        return codec_metrics(self.config.codec, self.models.tally())
