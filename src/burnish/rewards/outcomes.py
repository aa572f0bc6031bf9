"""Combining the grades of several rewards, and handling timeouts and grading failures."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from burnish.config.schema import GradingConfig
from burnish.errors import BrokenReward
from burnish.rewards.reward_function import RewardFunction
from burnish.types import Episode, Fault, Grade, Group

log = logging.getLogger(__name__)


def combine_rewards(parts: Mapping[RewardFunction, Grade]) -> Grade:
    """Return the weighted sum of a response's rewards. With several, each is also a metric."""
    short_names = [reward.config.name.rpartition(":")[2] for reward in parts]
    full_names = [reward.config.name for reward in parts]
    terms = []
    for number, (reward, part) in enumerate(parts.items()):
        if part.reward is None:
            if part.fault or not reward.convention.abstains:
                terms.append(part)
            continue
        name = (
            short_names[number]
            if short_names.count(short_names[number]) == 1
            else full_names[number]
        )
        if full_names.count(full_names[number]) > 1:
            name += f"#{full_names[: number + 1].count(full_names[number])}"
        metrics = {**part.metrics, name: part.reward} if len(parts) > 1 else part.metrics
        terms.append(replace(part, reward=reward.config.weight * part.reward, metrics=metrics))
    return add(terms)


def add(terms: Sequence[Grade]) -> Grade:
    """Sum grades and merge their metrics. If any term has no reward, the sum has none."""
    rewards = [term.reward for term in terms if term.reward is not None]
    return Grade(
        sum(rewards) if terms and len(rewards) == len(terms) else None,
        {name: value for term in terms for name, value in term.metrics.items()},
        next((term.fault for term in terms if term.fault), None),
        any(term.timed_out for term in terms),
        next((term.extracted for term in terms if term.extracted is not None), None),
    )


def timeout_grade(config: GradingConfig, subject: str) -> Grade:
    """Return the grade for a timeout, as `grading.timeout_reward` defines it.

    `subject` starts the error message, as in "On tasks.jsonl, line 1, the reward `f`".
    """
    fault = Fault(f"{subject} ran out of time.") if config.timeout_reward is None else None
    reward = 0.0 if config.timeout_reward == "auto" else config.timeout_reward
    return Grade(reward, fault=fault, timed_out=True)


def lower_timeout_rewards(groups: Sequence[Group]) -> list[Group]:
    """Lower each timed-out episode's reward to the lowest in its group that did not time out.

    If the whole group timed out, use the lowest reward from the same source.
    """

    def in_time(group: Group) -> list[float]:
        grades = (episode.grade for episode in group.episodes)
        return [g.reward for g in grades if g.reward is not None and not g.timed_out]

    def lowered(episode: Episode, others: Sequence[float]) -> Episode:
        grade = episode.grade
        if not grade.timed_out or grade.reward is None:
            return episode
        return replace(episode, grade=replace(grade, reward=min([grade.reward, *others])))

    by_source: defaultdict[str, list[float]] = defaultdict(list)
    for group in groups:
        by_source[group.task.source] += in_time(group)
    result = []
    for group in groups:
        others = in_time(group) or by_source[group.task.source]
        result.append(replace(group, episodes=[lowered(e, others) for e in group.episodes]))
    return result


def check_failures(grades: Sequence[Grade], max_error_rate: float, remedy: str) -> None:
    """Warn about failed grades, or raise `BrokenReward` if they exceed `max_error_rate`.

    `remedy` is the advice that the error ends with.
    """
    if faults := [grade.fault for grade in grades if grade.fault]:
        first = faults[0]
        finding = f"Grading failed on {len(faults)} of {len(grades)} responses. {first.message}"
        if len(faults) > max_error_rate * len(grades):
            trace = (
                f"\nThe first failure's traceback:\n{first.traceback}" if first.traceback else ""
            )
            raise BrokenReward(f"{finding} {remedy}{trace}")
        log.warning("%s They are left out.", finding)
    elif all(grade.reward is None for grade in grades):
        log.warning("The reward returned None for all %d responses.", len(grades))
    if timed_out_count := sum(grade.timed_out and not grade.fault for grade in grades):
        log.warning(
            "%d of %d responses ran out of time, and count as wrong.", timed_out_count, len(grades)
        )
