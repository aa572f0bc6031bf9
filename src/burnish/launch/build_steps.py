"""From a run's parts, wherever they are, to what the loop is given."""

from typing import Any, NamedTuple

from burnish.algorithms.advantages import Scorers
from burnish.chat.chat_format import ChatFormat
from burnish.launch.inputs import RunInputs
from burnish.launch.prepare_tasks import PreparedTasks, responses_of
from burnish.rewards.grading import Grader
from burnish.rollout.buffer import RolloutBuffer
from burnish.rollout.collector import RolloutCollector
from burnish.rollout.episode import EpisodeContext
from burnish.training.context import Trainer, TrainingContext
from burnish.training.offline import OfflineTrainer
from burnish.training.rl import RLTrainer
from burnish.types import Sampler, Sampling, StepMetrics


class RunComponents(NamedTuple):
    chat: ChatFormat
    architecture: Any
    sampler: Sampler
    scorers: Scorers
    grader: Grader
    gauges: StepMetrics


def make_steps(
    job: TrainingContext, inputs: RunInputs, fitted: PreparedTasks, parts: RunComponents
) -> Trainer:
    config, scorers = job.config, parts.scorers
    if inputs.algorithm is None:
        responses = responses_of(config, parts.architecture, parts.chat)
        return OfflineTrainer(
            job, fitted.train, fitted.val, responses, scorers.reference, parts.gauges
        )
    rollout, train, interactive = config.rollout, config.train, config.env.interactive
    stage = EpisodeContext(inputs.setting, parts.chat, fitted.longest, config.grading)
    size, limit = rollout.samples_per_prompt, rollout.max_new_tokens
    return RLTrainer(
        job,
        inputs.algorithm,
        fitted.train,
        fitted.val,
        Sampling(rollout.distribution, size, limit, rollout.stop, trained=True),
        RolloutCollector(parts.sampler, parts.grader, stage if interactive else None),
        scorers,
        parts.gauges,
        fitted.longest if interactive else limit,
        RolloutBuffer(rollout.max_lag, train.steps) if rollout.max_lag else None,
    )
