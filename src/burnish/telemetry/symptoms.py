"""What can be wrong with a run that is not learning, how its metrics show it, and the remedy.

Each function looks at the run so far, up to its newest step. `docs/troubleshooting.md` gives the
thresholds, which are rules of thumb.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import NormalDist, fmean, median, pvariance
from typing import NamedTuple

from burnish.config.schema import Config
from burnish.telemetry.labels import evaluation_label
from burnish.types import Metrics

STEPS = 3
"""A symptom must last this long."""
LARGEST_MISMATCH = 1.05
_LEAST_GROUPS = 12
_TREND_STEPS = 20
_USUAL_STDERR = 0.035
"""For a run that did not record its own: that of 200 tasks at 50%."""


class Symptom(NamedTuple):
    title: str
    evidence: str
    remedy: str


@dataclass
class RunHistory:
    config: Config
    records: list[Metrics] = field(default_factory=list)
    highest_entropy: float = 0.0
    evaluations: int = 0
    best: int | None = None
    """The place of the record with the highest held-out score."""

    def add(self, record: Metrics) -> None:
        self.records.append(record)
        if record.get("entropy", 0) > self.highest_entropy:
            self.highest_entropy = record["entropy"]
        self.evaluations += "val/reward" in record
        best = -math.inf if self.best is None else self.records[self.best]["val/reward"]
        if record.get("val/reward", math.nan) >= best:
            self.best = len(self.records) - 1

    @property
    def entropy(self) -> float:
        """Of late. NaN if that is not known."""
        return median(self.recent("entropy") or [math.nan])

    @property
    def narrowed(self) -> bool:
        return self.entropy < self.highest_entropy / 4

    def recent(self, name: str, steps: int = STEPS) -> list[float]:
        """Empty unless all those steps have it."""
        values = [record[name] for record in self.records[-steps:] if name in record]
        return values if len(values) == steps else []


def flat_groups(past: RunHistory) -> Symptom | None:
    config = past.config
    enough = math.ceil(_LEAST_GROUPS / config.rollout.prompts_per_step)
    steps = max(STEPS, min(enough, config.train.steps))
    shares, rewards = (past.recent(name, steps) for name in ("reward/flat_groups", "reward/mean"))
    if config.algorithm.estimator != "group" or not shares or fmean(shares) < 0.95:
        return None
    if not math.isfinite(mean := fmean(rewards)) or _unjudged(past):  # `no_answer` says so
        return None
    evidence = (
        f"In {fmean(shares):.0%} of the groups of {steps} steps, every response got the same "
        f"reward, so there was nothing to learn from. The mean reward was {mean:.3g}."
    )
    full = sum(part.weight for part in config.reward if part.name != "length") or 1
    if past.narrowed and mean < 0.75 * full:
        remedy = (
            "Entropy has fallen far, so the tasks are hardly to blame. Start again with a lower "
            "`train.lr`, or a higher `algorithm.entropy_coef`."
        )
        return Symptom("The model has stopped exploring", evidence, remedy)
    if mean <= 0.25 * full:
        remedy = (
            "Check the reward with `burnish doctor`. Then raise `rollout.samples_per_prompt`, put "
            "easier tasks in `data.train`, or start from a stronger `model`."
        )
        return Symptom("The tasks are too hard", evidence, remedy)
    if mean >= 0.75 * full:
        remedy = (
            "Read some rollouts, in case the reward is gamed. Put harder tasks in `data.train`."
        )
        return Symptom("The tasks are too easy", evidence, remedy)
    remedy = "Raise `rollout.temperature` or `rollout.samples_per_prompt`, or make `reward` finer."
    return Symptom("A task's responses all score alike", evidence, remedy)


def truncation(past: RunHistory) -> Symptom | None:
    shares, config = past.recent("response/truncated"), past.config
    if not shares or min(shares) <= 0.5 or shares[-1] < shares[0] - 0.15:  # it may mend itself
        return None
    limit = f"`rollout.max_new_tokens`, which is {config.rollout.max_new_tokens}"
    more = ", or `env.max_turns` or `env.max_tokens`" * config.env.interactive
    return Symptom(
        "Most responses are cut off",
        f"A limit ended {fmean(shares):.0%} of the responses of {STEPS} steps.",
        f"Raise {limit}{more}. If the model does not know when to stop, set `rollout.stop`.",
    )


def _unjudged(past: RunHistory) -> list[float]:
    """The share of each recent step's responses, if that was always over half."""
    rollout, failed = past.config.rollout, past.recent("reward/failed")
    each_round = rollout.prompts_per_step * rollout.samples_per_prompt
    rounds = past.recent("sampling/rounds") or [1] * len(failed)
    shares = [count / (n * each_round) for count, n in zip(failed, rounds, strict=True)]
    return shares if min(shares, default=0) > 0.5 else []


def no_answer(past: RunHistory) -> Symptom | None:
    if (unjudged := _unjudged(past)) and (past.config.reward or past.config.env.name):
        return Symptom(
            "The grader finds no answer",
            f"It gave no reward, not even 0, to {fmean(unjudged):.0%} of the responses of {STEPS} "
            "steps. Those are left out, so nothing discourages them.",
            "Have `reward` return 0 for a response with no answer, and ask for the form that it "
            "reads in `data.prompt_template`.",
        )
    shares, cut = past.recent("reward/no_answer"), past.recent("response/truncated")
    if not shares or any(x <= max(0.2, (1 - y) / 2) for x, y in zip(shares, cut, strict=True)):
        return None
    if shares[-1] < shares[0] - 0.15:
        return None
    return Symptom(
        "The grader finds no answer",
        f"It found none in {fmean(shares) / (1 - fmean(cut)):.0%} of the finished responses of "
        f"{STEPS} steps.",
        "Ask for the form that it reads, in `data.prompt_template` or `data.system_prompt`, or "
        "choose a `reward` that reads what the model writes.",
    )


def entropy_collapse(past: RunHistory) -> Symptom | None:
    if not (past.narrowed and past.entropy < 0.05):
        return None
    return Symptom(
        "Entropy has collapsed",
        f"It fell from {past.highest_entropy:.3g} to {past.entropy:.2g} nats a token, so the "
        "model tries hardly anything new.",
        f"Lower `train.lr`, which is {past.config.train.lr:g}, or raise `algorithm.entropy_coef` "
        "or `algorithm.kl_coef`.",
    )


def drift(past: RunHistory) -> Symptom | None:
    errors, config = past.recent("mismatch/prob_error"), past.config
    if not errors or any(error <= LARGEST_MISMATCH for error in errors):
        return None
    least = min(math.inf if math.isnan(error) else error for error in errors)
    return Symptom(
        "The sampler and the learner are drifting apart",
        f"In each of {STEPS} steps, their probabilities of a token differed on average by a factor "
        f"of {least:.3g} or more. That biases the gradient.",
        drift_remedy(config),
    )


def drift_remedy(config: Config) -> str:
    if config.rollout.max_lag:
        return "Lower `rollout.max_lag` or `train.lr`: the sampler's weights are older."
    remedies = {
        "model.dtype=float32": config.model.dtype != "float32",
        "rollout.engine=builtin": config.rollout.engine != "builtin",
        "model.kernels=plain": config.model.kernels != "plain",
        "algorithm.correction=token": config.algorithm.correction == "none",
    }
    return f"Try {', or '.join(x for x, open_ in remedies.items() if open_) or 'another model'}."


def overfitting(past: RunHistory) -> Symptom | None:
    """The held-out score is below its best by more than chance would explain. The training reward
    has risen since the start, and has not fallen since that best."""
    records, now = past.records, past.records[-1]
    if past.best is None or "val/reward" not in now:
        return None
    best, steps = records[past.best], min((len(records) - 1 - past.best) // 2, _TREND_STEPS)
    train = past.config.train
    looks = max(past.evaluations, 1 + train.steps // (train.eval_every or train.steps or 1))
    if not steps or not best["val/reward"] - now["val/reward"] > chance_gap(best, now, looks):
        return None
    early, then, late = (
        [record.get("reward/mean", math.nan) for record in records[first : first + steps]]
        for first in (1, past.best + 1, len(records) - steps)
    )
    if not math.isfinite(sum(early + then + late)):
        return None
    noise = 2 * math.sqrt((pvariance(early) + pvariance(late)) / steps)
    if fmean(late) <= fmean(early) + max(noise, 0.05) or fmean(late) < fmean(then) - noise:
        return None
    kind = evaluation_label(now)
    return Symptom(
        f"Training reward rises while the {kind} score falls",
        f"The reward has gone from {fmean(early):.3g} to {fmean(late):.3g}, and since step "
        f"{best['step']} the {kind} score from {best['val/reward']:.3g} to "
        f"{now['val/reward']:.3g}.",
        "Read some rollouts, in case the reward is gamed. Put more varied tasks in `data.train`, "
        "raise `algorithm.kl_coef`, or lower `train.lr` or `train.steps`.",
    )


def chance_gap(first: Metrics, second: Metrics, among: int = 2) -> float:
    """What chance would put between some two of so many evaluations, in one run of twenty."""
    errors = (record.get("val/stderr", _USUAL_STDERR) for record in (first, second))
    return -NormalDist().inv_cdf(0.025 / math.comb(among, 2)) * math.hypot(*errors)


Rule = Callable[[RunHistory], Symptom | None]
RULES: tuple[Rule, ...] = (truncation, no_answer, flat_groups, entropy_collapse, drift, overfitting)
"""Causes come before their effects."""
