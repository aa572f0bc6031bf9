"""From a run's parts, wherever they are, to what the loop is given."""

from typing import Any, NamedTuple

from burnish.algorithms.assessment import Scorers
from burnish.launch.fit import Fitted, responses_of
from burnish.launch.inputs import Inputs
from burnish.loops.job import Job, Steps
from burnish.loops.offline import Offline
from burnish.loops.rl import RL
from burnish.model.chat import ChatFormat
from burnish.rewards.grading import Grader
from burnish.rollouts.ahead import Ahead
from burnish.rollouts.collector import Collector
from burnish.rollouts.play import Stage
from burnish.types import Gauges, Sampler, Sampling


class Parts(NamedTuple):
    chat: ChatFormat
    architecture: Any
    sampler: Sampler
    scorers: Scorers
    grader: Grader
    gauges: Gauges


def make_steps(job: Job, inputs: Inputs, fitted: Fitted, parts: Parts) -> Steps:
    config, scorers = job.config, parts.scorers
    if inputs.algorithm is None:
        responses = responses_of(config, parts.architecture, parts.chat)
        return Offline(job, fitted.train, fitted.val, responses, scorers.reference, parts.gauges)
    rollout, train, interactive = config.rollout, config.train, config.env.interactive
    stage = Stage(inputs.setting, parts.chat, fitted.longest, config.grading)
    size, limit = rollout.samples_per_prompt, rollout.max_new_tokens
    return RL(
        job,
        inputs.algorithm,
        fitted.train,
        fitted.val,
        Sampling(rollout.distribution, size, limit, rollout.stop, trained=True),
        Collector(parts.sampler, parts.grader, stage if interactive else None),
        scorers,
        parts.gauges,
        fitted.longest if interactive else limit,
        Ahead(rollout.max_lag, train.steps) if rollout.max_lag else None,
    )
