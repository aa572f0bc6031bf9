"""A whole run in this process, as plain objects."""

import copy
import logging
from dataclasses import replace
from pathlib import Path

from burnish.config.load import config_tree
from burnish.config.schema import Config
from burnish.data import splits
from burnish.errors import UserError
from burnish.launch.fit import announce, fit_tasks, make_chat
from burnish.launch.inputs import Inputs
from burnish.learner.batches import Budget
from burnish.learner.optimizer import STATES_PER_PARAMETER
from burnish.learner.torch_learner import TorchLearner, TorchScorer
from burnish.loops import rl
from burnish.loops.job import Job
from burnish.loops.signals import Signals
from burnish.model import adapter, files
from burnish.model.allocator import keeping_freed_memory
from burnish.model.chat import ChatFormat
from burnish.model.device import choose_device, choose_dtype, describe, selected
from burnish.model.memory import measure_room
from burnish.model.network import Network
from burnish.model.parity import choose_tier
from burnish.model.selfcheck import choose_kernels
from burnish.model.tape import Tape
from burnish.rewards.grading import Grader
from burnish.rollouts.collector import Collector
from burnish.rollouts.play import Stage
from burnish.runs.folder import open_folder
from burnish.runs.identity import Identity
from burnish.samplers.builtin import BuiltinSampler
from burnish.telemetry.progress import Progress
from burnish.types import Distribution, Sampling

log = logging.getLogger(__name__)


def run_locally(config: Config, inputs: Inputs, progress: Progress) -> Path:
    """Train to the end, and return the run folder."""
    device = choose_device(config.run.device)
    tokenizer = files.load_tokenizer(config.model)
    with open_folder(config) as folder, selected(device):
        module = files.load_module(config.model, device)
        tasks, rewards, setting = inputs
        chat = make_chat(config, tokenizer, module.generation_config.eos_token_id, setting)
        train, val, longest = fit_tasks(tasks, config, module.config, chat)
        announce(config, module, chat)
        identity = Identity(
            settings=config_tree(config),
            inputs={
                "model.name": files.fingerprint(module, chat),
                "data.train": splits.fingerprint(tasks.train),
                "data.val": splits.fingerprint(tasks.val),
            },
            rewards=inputs.code_digests(),
        )

        dtype = choose_dtype(config.model.dtype, device)
        network = replace(choose_tier(module, config.model.tier, longest), dtype=dtype)
        log.info("Training on %s, in %s.", describe(device), str(dtype).removeprefix("torch."))
        if config.model.kernels == "auto":
            network = choose_kernels(network, longest, config.model.compile)
        sampling = _sampling(config)
        sampler, learner, reference = _workers(config, network, chat, sampling, longest)

        stage = Stage(setting, chat, longest, config.grading) if config.env.interactive else None
        grader = Grader(rewards, config.grading)

        with keeping_freed_memory(), Signals() as signals, progress, grader:
            collector = Collector(sampler, grader, stage)
            job = Job(
                config,
                train,
                val,
                sampling,
                collector,
                learner,
                reference,
                folder,
                progress,
                signals,
            )
            rl.run(job, folder.begin(identity, learner))
    return folder.path


def _workers(
    config: Config, network: Network, chat: ChatFormat, sampling: Sampling, longest: int
) -> tuple[BuiltinSampler, TorchLearner, TorchScorer | None]:
    """Call this before a checkpoint is restored: the reference is a copy of the initial model."""
    train, cache_tokens = config.train, config.rollout.cache_tokens
    if cache_tokens is not None and cache_tokens < longest:
        raise UserError(
            f"`rollout.cache_tokens` is {cache_tokens}, but the longest prompt with its response "
            f"takes {longest}. Raise it."
        )
    anchored = config.algorithm.kl_coef > 0
    copies = 2 + STATES_PER_PARAMETER[train.optimizer] + anchored
    reusable = _reusable_tokens(config, network, longest)
    room = measure_room(network, copies, reusable, config.rollout.reuse_tokens)
    tape = Tape(room.tape)
    budget = Budget(
        train.micro_batch_tokens, train.activation_checkpointing, room, network.device.type
    )
    if train.activation_checkpointing is True and not adapter.decoder_layers(network.module):
        raise UserError("`train.activation_checkpointing`: this model marks no layers for it.")
    return (
        BuiltinSampler(network, chat, cache_tokens or room.cache, tape),
        TorchLearner(network, sampling.distribution, budget, chat, train, tape),
        TorchScorer(copy.deepcopy(network), sampling.distribution, budget) if anchored else None,
    )


def _reusable_tokens(config: Config, network: Network, longest: int) -> int:
    """The most that a step's rollout could leave for its update."""
    rollout = config.rollout
    if network.shared and network.float32_on_cpu and config.model.kernels == "auto":
        each = longest if config.env.interactive else rollout.max_new_tokens
        more_responses = (rollout.samples_per_prompt - 1) * each
        return rollout.prompts_per_step * (longest + more_responses)
    if rollout.reuse_tokens:
        raise UserError(
            "`rollout.reuse_tokens` needs the shared tier, in float32 on a CPU, with "
            "model.kernels=auto. Set it to null."
        )
    return 0


def _sampling(config: Config) -> Sampling:
    rollout = config.rollout
    distribution = Distribution(rollout.temperature, rollout.top_p, rollout.top_k)
    return Sampling(
        distribution, rollout.samples_per_prompt, rollout.max_new_tokens, rollout.stop, trained=True
    )
