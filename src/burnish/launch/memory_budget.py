"""What a run keeps on a learner's device, and so how many tokens fit beside that."""

from dataclasses import replace
from functools import partial

from torch import nn

from burnish.backends import find_backend
from burnish.config.schema import Config
from burnish.distributed.pipeline_schedule import head_start
from burnish.errors import UserError
from burnish.learner.backend import ParameterCounts
from burnish.learner.sharded_model import ModelPlacement
from burnish.memory.accounting import count_weights
from burnish.memory.token_budget import TokenBudget, measure_token_budget
from burnish.model.network import Network


def measure_learner(
    config: Config,
    holding: ModelPlacement,
    policy: Network,
    teacher: nn.Module | None,
    anchored: bool,
    criticised: bool,
    longest: int,
) -> TokenBudget:
    whole, trained = (count_parameters(policy.module, only) for only in (False, True))
    teacher_count = count_parameters(teacher) if teacher else 0
    weights = count_weights(config, whole, trained, teacher_count, anchored, criticised)
    trained *= 1 + criticised
    census = ParameterCounts(trained / whole, (weights - trained) / whole)
    copies, training = find_backend(config).resident(holding, policy, census)

    measure = partial(
        measure_token_budget, policy, neighbours=holding.neighbours, probing=holding.probing
    )
    if config.samples_on_ranks and not config.sharded:
        return measure(copies, _reusable(config, policy, longest), config.rollout.reuse_tokens)
    layout, room = config.parallel, measure(training, casts=not config.sharded)
    if config.samples_on_ranks and not config.algorithm.offline:
        peers = layout.sampler_tensor
        room = replace(room, cache=measure(copies + 1 / peers, casts=1 / peers).cache * peers)
    # A first stage keeps as many micro-batches as there are stages, so the pipeline saves nothing.
    sharers = layout.context * (layout.tensor if layout.sequence else 1)
    kept = 1 + head_start(layout.pipeline, layout.virtual_stages, 0)
    gain = sharers * layout.pipeline * layout.virtual_stages / kept
    sizes = (int(gain * tokens) for tokens in (room.activations, room.recomputed_activations))
    return holding.agree(TokenBudget(room.cache, *sizes))


def count_parameters(module: nn.Module, trained_only: bool = False) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trained_only)


def _reusable(config: Config, network: Network, longest: int) -> int:
    """The most tokens that a step's rollout could leave for its update."""
    rollout, model = config.rollout, config.model
    able = network.shared and network.float32_on_cpu and model.kernels == "auto"
    if able and not model.lora.rank and not config.algorithm.offline and not config.codec.on:
        each = longest if config.env.interactive else rollout.max_new_tokens
        return rollout.prompts_per_step * (longest + (rollout.samples_per_prompt - 1) * each)
    if rollout.reuse_tokens:
        raise UserError(
            "`rollout.reuse_tokens` needs the shared tier, in float32 on a CPU, with "
            "model.kernels=auto and no LoRA. Set it to null."
        )
    return 0
