"""From one group's rewards to each episode's advantage: a number, or one for each sampled token.

Each takes what it names, as a user's own does; `docs/algorithms.md` lists what is offered. The
tokens of an episode are only those that the model sampled, so no sum runs through an observation.
"""

from itertools import accumulate

import torch
from torch import Tensor

from burnish.config.algorithm import AlgorithmConfig


def group(rewards: Tensor, task_rewards: Tensor, config: AlgorithmConfig) -> Tensor:
    """GRPO's advantage: (r - mean) / (sample std + 1e-6), and exactly 0 if all rewards are equal.

    RLOO uses the mean of the other responses. The std is always that of the whole group, because
    the others' may be 0, which would blow up the one response that differs. `rewards` is
    `task_rewards` minus any KL penalty. The penalty is not scaled, because in a flat group it would
    blow up too.
    """

    def center(values: Tensor) -> Tensor:
        if values.min() == values.max():
            return torch.zeros_like(values)
        return (values - values.mean()) * (len(values) / (len(values) - config.leave_one_out))

    std = task_rewards.std() + 1e-6 if config.scale and len(rewards) > 1 else 1
    return center(task_rewards) / std + center(rewards - task_rewards)


def returns(token_rewards: list[Tensor], config: AlgorithmConfig) -> list[Tensor]:
    """REINFORCE++'s advantage: the discounted reward-to-go. Whitening then supplies a baseline."""
    return [discounted_sum(rewards, config.gamma) for rewards in token_rewards]


def greedy(
    token_rewards: list[Tensor], greedy_reward: float, config: AlgorithmConfig
) -> list[Tensor]:
    """ReMax's advantage: the reward-to-go minus the reward of the greedy response to the prompt."""
    return [discounted_sum(rewards, config.gamma) - greedy_reward for rewards in token_rewards]


def gae(token_rewards: list[Tensor], values: list[Tensor], config: AlgorithmConfig) -> list[Tensor]:
    """Generalized advantage estimation, for PPO.

        A_t = sum over k of (gamma lambda)^k d_(t+k), where d_t = r_t + gamma V_(t+1) - V_t

    The value after an episode's last token is 0, even if the episode was truncated.
    """
    next_values = (torch.nn.functional.pad(value[1:], (0, 1)) for value in values)
    return [
        discounted_sum(rewards + config.gamma * next_value - value, config.gamma * config.lam)
        for rewards, value, next_value in zip(token_rewards, values, next_values, strict=True)
    ]


def teacher(logprobs: list[Tensor], teacher_logprobs: list[Tensor]) -> list[Tensor]:
    """On-policy distillation's advantage: log teacher - log student, to lower the reverse KL."""
    return [q - p for p, q in zip(logprobs, teacher_logprobs, strict=True)]


def discounted_sum(values: Tensor, factor: float) -> Tensor:
    """Return the discounted suffix sums: y_t = values_t + factor * y_(t+1)."""
    sums = accumulate(reversed(values.tolist()), lambda later, value: value + factor * later)
    return values.new_tensor([*sums][::-1])


def whiten(advantages: list[Tensor]) -> list[Tensor]:
    """Normalize the advantages to a mean of 0 and a sample std of 1, over all their tokens."""
    tokens = torch.cat(advantages)
    if tokens.min() == tokens.max():
        return [torch.zeros_like(advantage) for advantage in advantages]
    mean, std = tokens.mean(), (tokens.var() + 1e-8).sqrt()
    return [(advantage - mean) / std for advantage in advantages]
