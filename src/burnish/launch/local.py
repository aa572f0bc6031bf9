"""A whole run in this process, as plain objects."""

from pathlib import Path

from burnish.algorithms.assessment import Scorers
from burnish.config.load import config_tree
from burnish.config.schema import Config
from burnish.data import splits
from burnish.launch.fit import Fitted, announce, fit_tasks, make_chat, responses_of
from burnish.launch.inputs import Inputs
from burnish.launch.models import Models, build_models, load_teacher
from burnish.loops import loop
from burnish.loops.job import Job, Steps
from burnish.loops.offline import Offline
from burnish.loops.rl import RL
from burnish.loops.signals import Signals
from burnish.loops.state import State
from burnish.model import files
from burnish.model.allocator import keeping_freed_memory
from burnish.model.device import choose_device, selected
from burnish.rewards.grading import Grader
from burnish.rollouts.collector import Collector
from burnish.rollouts.play import Stage
from burnish.runs.folder import open_folder
from burnish.runs.identity import Identity
from burnish.telemetry.progress import Progress
from burnish.types import Distribution, Sampling


def run_locally(config: Config, inputs: Inputs, progress: Progress) -> Path:
    """Train to the end, and return the run folder."""
    device = choose_device(config.run.device)
    tokenizer = files.load_tokenizer(config.model)
    with open_folder(config) as folder, selected(device):
        module = files.load_module(config.model, device)
        chat = make_chat(config, tokenizer, module.generation_config.eos_token_id, inputs.setting)
        fitted = fit_tasks(inputs.tasks, config, module.config, chat)
        announce(config, module, chat)
        teacher = load_teacher(config, module, chat) if config.algorithm.teacher else None
        fingerprints = {
            "model.name": files.fingerprint(module, chat),
            "data.train": splits.fingerprint(inputs.tasks.train),
            "data.val": splits.fingerprint(inputs.tasks.val),
            **({"algorithm.teacher": files.fingerprint(teacher, chat)} if teacher else {}),
        }
        identity = Identity(config_tree(config), fingerprints, inputs.code_digests())
        models = build_models(config, module, teacher, chat, inputs.algorithm, fitted.longest)
        state = State(models.policy, models.critic, config.algorithm.kl_coef)

        grader = Grader(inputs.rewards, config.grading)
        with keeping_freed_memory(), Signals() as signals, progress, grader:
            job = Job(config, state, folder, progress, signals)
            steps = _steps(job, inputs, fitted, models, grader)
            loop.run(job, steps, folder.begin(identity, state))
    return folder.path


def _steps(job: Job, inputs: Inputs, fitted: Fitted, models: Models, grader: Grader) -> Steps:
    config, sampler = job.config, models.sampler
    if inputs.algorithm is None:
        responses = responses_of(config, sampler.network.module.config, sampler.chat)
        return Offline(job, fitted.train, fitted.val, responses, models.reference)
    rollout, train, interactive = config.rollout, config.train, config.env.interactive
    distribution = Distribution(rollout.temperature, rollout.top_p, rollout.top_k)
    stage = Stage(inputs.setting, sampler.chat, fitted.longest, config.grading)
    # A correction sets the learner's first log-probs against the sampler's. One update has them.
    rescored = config.algorithm.correction != "none" and train.minibatches * train.epochs > 1
    return RL(
        job,
        inputs.algorithm,
        fitted.train,
        fitted.val,
        Sampling(
            distribution, rollout.samples_per_prompt, rollout.max_new_tokens, rollout.stop, True
        ),
        Collector(sampler, grader, stage if interactive else None),
        Scorers(
            models.reference, models.critic, models.teacher, models.policy if rescored else None
        ),
        fitted.longest if interactive else rollout.max_new_tokens,
    )
