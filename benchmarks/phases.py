"""The sampler and the learner, each alone, on random weights and responses of a set length."""

import logging
import statistics
from dataclasses import dataclass, replace
from functools import partial

import torch

from benchmarks import shapes
from benchmarks.work import Shape, forward_work, seconds
from benchmarks.workloads import LEARNING_RATE, SAMPLES_PER_PROMPT
from burnish.algorithms.algorithm import Algorithm
from burnish.algorithms.objective import policy_loss
from burnish.chat.chat_format import ChatFormat
from burnish.checks.kernels import choose_kernels
from burnish.checks.parity import choose_tier
from burnish.config.algorithm import AlgorithmConfig, CriticConfig
from burnish.config.schema import TrainConfig
from burnish.distributed.weights import ModelWeights
from burnish.inference.builtin_sampler import BuiltinSampler
from burnish.learner.batching import MicroBatchBudget
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.learner.forward_backward import ForwardBackward
from burnish.learner.optimizer import TorchOptimizer
from burnish.learner.torch_learner import TorchLearner
from burnish.memory.token_budget import measure_token_budget
from burnish.model.device import choose_dtype
from burnish.model.network import Network
from burnish.types import Distribution, Example, LossInputs, Request, Sampling, Trajectory

_TIMED = 2


@dataclass(frozen=True)
class Load:
    shape: str
    prompts: int
    prompt_tokens: int
    new_tokens: int
    layers: int | None = None
    """Fewer than the shape has, for one that would not fit with its optimizer."""


def decoding_rates(load: Load, device: torch.device) -> tuple[float, float]:
    """Tokens a second, and bytes a second that had to be read: for each pass the weights, and the
    keys and values of each distinct token. The time includes prefill and capturing graphs."""
    network = _network(load, device)
    sampler = BuiltinSampler(network, _chat(load), measure_token_budget(network, copies=1).cache)
    prompts = shapes.random_rows(load.shape, load.prompts, load.prompt_tokens)
    requests = [Request(prompt, (number,)) for number, prompt in enumerate(prompts)]
    sampling = Sampling(Distribution(), SAMPLES_PER_PROMPT, load.new_tokens)
    sampler.sample(requests, replace(sampling, max_new_tokens=4))
    groups: list[list[Trajectory]] = []
    taken = seconds(lambda: groups.extend(sampler.sample(requests, sampling)), device)

    shape = Shape.of(network.module.config)
    passes = [[len(t.response_ids) - 1 for t in group] for group in groups]
    cached = sum(max(ns) * load.prompt_tokens + sum(n * (n + 1) // 2 for n in ns) for ns in passes)
    weights = max(map(max, passes)) * (shape.layer_weights + shape.head_weights)
    read = (weights + cached * shape.cache_width) * network.dtype.itemsize
    return sum(len(t.response_ids) for group in groups for t in group) / taken, read / taken


def training_rates(load: Load, device: torch.device) -> tuple[float, float]:
    """Distinct tokens a second, and useful FLOP/s: three forward passes' worth, with no credit for
    what is computed again. The time includes packing and AdamW."""
    network = _network(load, device)
    budget = MicroBatchBudget("auto", "auto", measure_token_budget(network, copies=4), device.type)
    passes = ForwardBackward(network)
    learner = TorchLearner(
        passes,
        Distribution(),
        budget,
        ModelCheckpointer(ModelWeights(network.module), _chat(load)),
        TorchOptimizer(passes, TrainConfig(), offload=False),
    )
    prompts = shapes.random_rows(load.shape, load.prompts, load.prompt_tokens) * SAMPLES_PER_PROMPT
    responses = shapes.random_rows(load.shape, len(prompts), load.new_tokens, seed=1)
    pairs, ones = list(zip(prompts, responses, strict=True)), torch.ones(load.new_tokens)
    signals = LossInputs(ones / (len(pairs) * load.new_tokens), ones, -ones, -ones, -ones)
    logprobs = (-1.0,) * load.new_tokens
    examples = [
        Example([Trajectory(*pair, logprobs, "", "", "length", 0)], signals) for pair in pairs
    ]
    grpo = Algorithm(AlgorithmConfig(), CriticConfig(), {})
    tokens = len(pairs) * load.new_tokens
    loss = partial(policy_loss, algorithm=grpo, fresh=True, kl_coef=0, tokens=tokens)
    update = partial(learner.update, examples, loss, LEARNING_RATE)
    taken = statistics.median([seconds(update, device) for _ in range(1 + _TIMED)][1:])
    work = forward_work(Shape.of(network.module.config), pairs)
    return work.tokens / taken, 3 * work.flops / taken


def _network(load: Load, device: torch.device) -> Network:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("burnish").setLevel(logging.INFO)  # says which kernels are measured
    changes = {"num_hidden_layers": load.layers} if load.layers else {}
    longest = load.prompt_tokens + load.new_tokens
    network = choose_tier(shapes.make_module(load.shape, device, **changes), "shared", longest)
    return choose_kernels(replace(network, dtype=choose_dtype("auto", device)), longest, True)


def _chat(load: Load) -> ChatFormat:
    return ChatFormat(shapes.make_tokenizer(load.shape), None, None, {})
