"""Small ways to build the product's parts, for tests that need less than a whole run."""

import json
import zlib

from burnish import Env, Step
from burnish.algorithms.algorithm import Algorithm
from burnish.chat.chat_format import ChatFormat
from burnish.checks.parity import choose_tier
from burnish.config.algorithm import AlgorithmConfig, CriticConfig
from burnish.config.schema import TrainConfig
from burnish.distributed.weights import ModelWeights
from burnish.learner.checkpoint import ModelCheckpointer
from burnish.learner.forward_backward import ForwardBackward
from burnish.learner.optimizer import TorchOptimizer
from burnish.learner.torch_learner import TorchLearner
from burnish.memory.token_budget import MicroBatchBudget, TokenBudget
from burnish.types import Distribution, Episode, Grade, Group, Task, Trajectory
from tests.support import tiny


def hash_reward(response_ids):
    return zlib.crc32(bytes(response_ids)) / 2**32


class Echo(Env):
    """Three turns, each answered with the length of the reply."""

    def reset(self, prompt):
        self.turns = 0
        return prompt

    def step(self, reply):
        self.turns += 1
        return Step(f"{len(reply)}?", zlib.crc32(reply.encode()) / 2**32, self.turns == 3)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def make_network(family="llama", tier="auto", **changes):
    return choose_tier(tiny.make_module(family, **changes), tier, max_seq_len=64)


def make_chat(tokenizer=None, ends=(), system_prompt=None, **template_kwargs):
    tokenizer = tiny.make_tokenizer() if tokenizer is None else tokenizer
    return ChatFormat(tokenizer, ends, system_prompt, template_kwargs)


def make_learner(network, micro_batch_tokens=1000, checkpointing=False, **train):
    budget = MicroBatchBudget(
        micro_batch_tokens, checkpointing, TokenBudget(1000, 1000, 1000), "cpu"
    )
    config = TrainConfig(**{"optimizer": "sgd", "max_grad_norm": None} | train)
    forward_backward = ForwardBackward(network)
    return TorchLearner(
        forward_backward,
        Distribution(),
        budget,
        ModelCheckpointer(ModelWeights(network.module), make_chat()),
        TorchOptimizer(forward_backward, config, offload=False),
    )


def make_task(prompt="p", answer="1", **columns):
    return Task(prompt, answer, columns, "tasks.jsonl, line 1")


def make_trajectory(prompt=(7, 8, 9), response=(10, 11), logprob=-1.0):
    return Trajectory(
        tuple(prompt), tuple(response), (logprob,) * len(response), "<user>", "", "stop", 0
    )


def make_algorithm(name="grpo", **settings):
    return Algorithm(AlgorithmConfig(name=name, **settings), CriticConfig(), {})


def make_group(trajectories, rewards):
    pairs = zip(trajectories, rewards, strict=True)
    return Group(make_task(), [Episode([t], Grade(reward), t.finish) for t, reward in pairs])
