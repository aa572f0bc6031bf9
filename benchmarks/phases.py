"""Measure the sampler and the learner separately, with random weights and fixed lengths."""

import logging
import statistics
from dataclasses import dataclass, replace
from functools import partial

import torch

from benchmarks import shapes
from benchmarks.work import Shape, forward_work, time_call
from benchmarks.workloads import LEARNING_RATE, SAMPLES_PER_PROMPT
from burnish.algorithms.algorithm import Algorithm
from burnish.algorithms.objective import policy_loss
from burnish.chat.chat_format import ChatFormat
from burnish.checks.kernels import choose_kernels
from burnish.checks.parity import choose_tier
from burnish.config.algorithm import AlgorithmConfig, CriticConfig
from burnish.config.schema import TrainConfig
from burnish.distributed.weights import ModelWeights
from burnish.inference.engine import Engine
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.learner.forward_backward import ForwardBackward
from burnish.learner.optimizer import TorchOptimizer
from burnish.learner.torch_learner import TorchLearner
from burnish.memory.token_budget import MicroBatchBudget, measure_token_budget
from burnish.model.device import choose_dtype
from burnish.model.network import Network
from burnish.types import Distribution, Example, LossInputs, Request, Sampling, Trajectory

_TIMED_UPDATES = 2


@dataclass(frozen=True)
class Load:
    """A model shape and a batch size to measure."""

    shape: str
    prompts: int
    prompt_tokens: int
    new_tokens: int
    layers: int | None = None
    """A reduced depth, for a model that would not fit in memory with its optimizer."""


def decoding_rates(load: Load, device: torch.device) -> tuple[float, float]:
    """Return the sampler's tokens per second, and the bytes per second that it had to read.

    Each decode step must read the weights, and the keys and values of each distinct token. The
    time includes prefill and CUDA graph capture.
    """
    network = _network(load, device)
    engine = Engine(network, _chat(load), measure_token_budget(network, copies=1).cache)
    prompts = shapes.random_rows(load.shape, load.prompts, load.prompt_tokens)
    lengths: dict[int, int] = {}

    def sample(new_tokens: int) -> None:
        sampling = Sampling(Distribution(), SAMPLES_PER_PROMPT, new_tokens)
        for n in range(load.prompts * SAMPLES_PER_PROMPT):
            engine.add_request(n, Request(prompts[n // SAMPLES_PER_PROMPT], sampling, (n,)))
        while engine.has_unfinished:
            lengths.update({n: len(chunk.tokens) for n, chunk in engine.step().items()})
        engine.reset()

    sample(new_tokens=4)
    elapsed = time_call(lambda: sample(load.new_tokens), device)

    shape = Shape.of(network.module.config)
    groups = torch.tensor([length for _, length in sorted(lengths.items())]).view(load.prompts, -1)
    steps = (groups - 1).tolist()
    cached = sum(max(ns) * load.prompt_tokens + sum(n * (n + 1) // 2 for n in ns) for ns in steps)
    weights = max(map(max, steps)) * (shape.layer_weights + shape.head_weights)
    read = (weights + cached * shape.cache_width) * network.dtype.itemsize
    return sum(lengths.values()) / elapsed, read / elapsed


def training_rates(load: Load, device: torch.device) -> tuple[float, float]:
    """Return the learner's distinct tokens per second, and its useful FLOP/s.

    Useful FLOPs are three times those of a forward pass, so recomputation does not count. The time
    includes packing and AdamW.
    """
    network = _network(load, device)
    budget = MicroBatchBudget("auto", "auto", measure_token_budget(network, copies=4), device.type)
    forward_backward = ForwardBackward(network)
    learner = TorchLearner(
        forward_backward,
        Distribution(),
        budget,
        ModelCheckpointer(ModelWeights(network.module), _chat(load)),
        TorchOptimizer(forward_backward, TrainConfig(), offload=False),
    )
    prompts = shapes.random_rows(load.shape, load.prompts, load.prompt_tokens) * SAMPLES_PER_PROMPT
    responses = shapes.random_rows(load.shape, len(prompts), load.new_tokens, seed=1)
    pairs, ones = list(zip(prompts, responses, strict=True)), torch.ones(load.new_tokens)
    weight = ones / (len(pairs) * load.new_tokens)
    signals = LossInputs(weight, ones, -ones, -ones, -ones, ones, weight)
    logprobs = (-1.0,) * load.new_tokens
    examples = [
        Example([Trajectory(*pair, logprobs, "", "", "length", 0)], signals) for pair in pairs
    ]
    grpo = Algorithm(AlgorithmConfig(), CriticConfig(), {})
    tokens = len(pairs) * load.new_tokens
    loss = partial(policy_loss, algorithm=grpo, on_policy=True, kl_coef=0, tokens=tokens)
    update = partial(learner.update, examples, loss, LEARNING_RATE)
    elapsed = statistics.median([time_call(update, device) for _ in range(1 + _TIMED_UPDATES)][1:])
    work = forward_work(Shape.of(network.module.config), pairs)
    return work.tokens / elapsed, 3 * work.flops / elapsed


def _network(load: Load, device: torch.device) -> Network:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("burnish").setLevel(logging.INFO)  # The log names the kernels in use.
    changes = {"num_hidden_layers": load.layers} if load.layers else {}
    longest = load.prompt_tokens + load.new_tokens
    network = choose_tier(shapes.make_module(load.shape, device, **changes), "shared", longest)
    return choose_kernels(replace(network, dtype=choose_dtype("auto", device)), longest, True)


def _chat(load: Load) -> ChatFormat:
    return ChatFormat(shapes.make_tokenizer(load.shape), None, None, {})
