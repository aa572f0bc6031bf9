"""Derive a learner's token budgets from what the run keeps on its device."""

from dataclasses import replace
from functools import partial

from torch import nn

from burnish.backends import find_backend
from burnish.config.schema import Config
from burnish.distributed.pipeline_schedule import warmup_forwards
from burnish.errors import UserError
from burnish.learner.backend import ParameterCounts
from burnish.learner.sharded_model import ModelPlacement
from burnish.memory.accounting import count_weights
from burnish.memory.token_budget import TokenBudget, measure_token_budget
from burnish.model.network import Network


def measure_learner_budget(
    config: Config,
    placement: ModelPlacement,
    policy: Network,
    teacher: nn.Module | None,
    has_reference: bool,
    has_critic: bool,
    longest: int,
) -> TokenBudget:
    """Measure the learner's token budgets. Every rank must call this, and all get the same result.

    `longest` is the length of the longest prompt plus response.
    """
    total, trained = (count_parameters(policy.module, only) for only in (False, True))
    teacher_count = count_parameters(teacher) if teacher else 0
    weights = count_weights(config, total, trained, teacher_count, has_reference, has_critic)
    trained *= 1 + has_critic
    counts = ParameterCounts(trained / total, (weights - trained) / total)
    sampling, training = find_backend(config).resident(placement, policy, counts)

    measure = partial(
        measure_token_budget, policy, neighbors=placement.neighbors, probing=placement.probing
    )
    if config.samples_on_ranks and not config.sharded:
        reusable = _max_reusable_tokens(config, policy, longest)
        return measure(sampling, reusable, config.rollout.reuse_tokens)
    layout, budget = config.parallel, measure(training, casts=not config.sharded)
    if config.samples_on_ranks and not config.algorithm.offline:
        ranks = layout.sampler_tensor
        budget = replace(budget, cache=measure(sampling + 1 / ranks, casts=1 / ranks).cache * ranks)
    # The measurement was of the whole model on one rank. Context and sequence parallelism split
    # the tokens. A pipeline splits the layers, but its first stage keeps as many micro-batches in
    # flight as there are stages, which cancels that saving.
    token_ranks = layout.context * (layout.tensor if layout.sequence else 1)
    in_flight = 1 + warmup_forwards(layout.pipeline, layout.virtual_stages, 0)
    gain = token_ranks * layout.pipeline * layout.virtual_stages / in_flight
    sizes = (int(gain * tokens) for tokens in (budget.activations, budget.recomputed_activations))
    return placement.min_across_ranks(TokenBudget(budget.cache, *sizes))


def count_parameters(module: nn.Module, trained_only: bool = False) -> int:
    """Count a module's parameters (elements, not tensors), or only the trainable ones."""
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trained_only)


def _max_reusable_tokens(config: Config, network: Network, longest: int) -> int:
    """Return the most tokens that a step could put in the activation cache, or 0 if unsupported."""
    rollout, model = config.rollout, config.model
    supported = network.has_paged_cache and network.float32_on_cpu and model.kernels == "auto"
    if supported and not model.lora.rank and not config.algorithm.offline and not config.codec.on:
        each = longest if config.env.interactive else rollout.max_new_tokens
        return rollout.prompts_per_step * (longest + (rollout.samples_per_prompt - 1) * each)
    if rollout.reuse_tokens:
        raise UserError(
            "`rollout.reuse_tokens` needs the shared tier, in float32 on a CPU, with "
            "model.kernels=auto and no LoRA. Set it to null."
        )
    return 0
