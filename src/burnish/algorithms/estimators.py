"""From one group's rewards to each episode's advantage: a number, or one for each sampled token.

Each takes what it names, as a user's own does; `docs/algorithms.md` lists what is offered. The
tokens of an episode are only those that the model sampled, so no sum runs through an observation.
"""

from itertools import accumulate

import torch
from torch import Tensor

from burnish.config.algorithm import AlgorithmConfig


def group(rewards: Tensor, task_rewards: Tensor, config: AlgorithmConfig) -> Tensor:
    """GRPO's (r - mean) / (sample std + 1e-6), exactly 0 when the rewards are all the same.

    RLOO takes the mean of the others. The std is always of the whole group: that of the others
    may be 0, and would blow up the one response that differs. Any KL in the rewards is not
    scaled, since in a flat group that would blow it up too.
    """

    def centred(values: Tensor) -> Tensor:
        if values.min() == values.max():
            return torch.zeros_like(values)
        return (values - values.mean()) * (len(values) / (len(values) - config.leave_one_out))

    spread = task_rewards.std() + 1e-6 if config.scale and len(rewards) > 1 else 1
    return centred(task_rewards) / spread + centred(rewards - task_rewards)


def returns(token_rewards: list[Tensor], config: AlgorithmConfig) -> list[Tensor]:
    """REINFORCE++: all that is still to be earned. Whitening then gives it a baseline."""
    return [discounted(rewards, config.gamma) for rewards in token_rewards]


def greedy(
    token_rewards: list[Tensor], greedy_reward: float, config: AlgorithmConfig
) -> list[Tensor]:
    """ReMax: that return, less the reward of the greedy response to the same prompt."""
    return [discounted(rewards, config.gamma) - greedy_reward for rewards in token_rewards]


def gae(token_rewards: list[Tensor], values: list[Tensor], config: AlgorithmConfig) -> list[Tensor]:
    """A_t = sum over k of (gamma lambda)^k d_(t+k), where d_t = r_t + gamma V_(t+1) - V_t.

    The value after an episode's last token is 0, even if a limit ended it.
    """
    following = (torch.nn.functional.pad(value[1:], (0, 1)) for value in values)
    return [
        discounted(rewards + config.gamma * after - value, config.gamma * config.lam)
        for rewards, value, after in zip(token_rewards, values, following, strict=True)
    ]


def teacher(logprobs: list[Tensor], teacher_logprobs: list[Tensor]) -> list[Tensor]:
    """On-policy distillation: log teacher - log student, which lowers each token's reverse KL."""
    return [theirs - ours for ours, theirs in zip(logprobs, teacher_logprobs, strict=True)]


def discounted(values: Tensor, factor: float) -> Tensor:
    """y_t = values_t + factor * y_(t+1)"""
    sums = accumulate(reversed(values.tolist()), lambda later, value: value + factor * later)
    return values.new_tensor([*sums][::-1])


def whitened(advantages: list[Tensor]) -> list[Tensor]:
    """To a mean of 0 and a sample std of 1, over all their tokens."""
    every = torch.cat(advantages)
    if every.min() == every.max():
        return [torch.zeros_like(advantage) for advantage in advantages]
    mean, spread = every.mean(), (every.var() + 1e-8).sqrt()
    return [(advantage - mean) / spread for advantage in advantages]
