"""Diagnoses a run that is not learning from its metrics, both live and for its report.

Each rule looks at the run up to its latest step, and returns a `Symptom` or None. The thresholds
are heuristics, which `docs/guides/troubleshooting.md` lists. A remedy must suggest only settings
that `config/rules.py` accepts for the run's algorithm.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean, median, pvariance
from typing import NamedTuple

from burnish.config.schema import Config
from burnish.telemetry.console import evaluation_label
from burnish.telemetry.numbers import format_distinctly
from burnish.types import Metrics

_MIN_STEPS = 3
"""How many consecutive steps must show a symptom before it is reported."""
MAX_PROB_ERROR = 1.05
"""The highest acceptable value of the metric `mismatch/prob_error`."""
_MIN_GROUPS = 12
_TREND_STEPS = 20
_MERGE_WINDOW_STEPS = 50
"""The longest gap, in steps, after which a recurring symptom still counts as the same finding."""
_DEFAULT_STDERR = 0.035
"""The standard error assumed if a run recorded none: that of 200 tasks at 50% accuracy."""
_LOSS_TOLERANCE, _MIN_LOSS_CHANGE = 0.02, 0.002
"""The relative and the absolute change that the validation loss must exceed to count."""


class Symptom(NamedTuple):
    """A training problem to show to the user: its name, the metrics that show it, and a fix."""

    title: str
    evidence: str
    remedy: str


@dataclass
class Finding:
    """A diagnosed training problem, with the first and last steps at which it was seen."""

    symptom: Symptom
    """The symptom as it was most recently seen."""
    first: int
    last: int
    ongoing: bool = True

    def __str__(self) -> str:
        title, evidence, remedy = self.symptom
        return f"{title}. {evidence} {remedy}"


class DiagnosisTracker:
    """Checks each step's metrics for training problems, such as entropy collapse."""

    def __init__(
        self,
        config: Config,
        reward_range: tuple[float, float] | None = None,
        earlier: Sequence[Metrics] = (),
    ) -> None:
        """Create a tracker with no findings.

        `reward_range` is (a wrong response's reward, a correct response's reward), if known.
        `earlier` holds the metrics from before a change of the reward, and is used only to find the
        peak entropy.
        """
        self.findings: list[Finding] = []
        peak = max([0.0, *(record.get("entropy", 0.0) for record in earlier)])
        self._history = _RunHistory(config, reward_range, highest_entropy=peak)
        self._latest_by_rule: dict[str, Finding] = {}

    def catch_up(self, records: Sequence[Metrics]) -> list[Finding]:
        """Check the new steps in a run's metrics, and return new problems that still persist."""
        known = len(self.findings)
        for record in records[len(self._history.records) :]:
            self._add(record)
        return [finding for finding in self.findings[known:] if finding.ongoing]

    def _add(self, record: Metrics) -> None:
        self._history.add(record)
        step = int(record["step"])
        # Causes are reported before their effects.
        rules = [_truncation, _no_answer, _flat_groups, _entropy_collapse, _drift, _small_cache]
        # These rules run only on evaluated steps, so their findings persist between evaluations.
        if "val/reward" in record:
            rules.append(_falling_score)
        if "val/loss" in record:
            rules.append(_rising_loss)
        for rule in rules:
            symptom, finding = rule(self._history), self._latest_by_rule.get(rule.__name__)
            if finding:
                is_recent = finding.ongoing or step - finding.last <= _MERGE_WINDOW_STEPS
                if is_recent and symptom and symptom.title == finding.symptom.title:
                    finding.symptom, finding.last, finding.ongoing = symptom, step, True
                    continue
                finding.ongoing = False
            if symptom:
                self._latest_by_rule[rule.__name__] = Finding(symptom, step, step)
                self.findings.append(self._latest_by_rule[rule.__name__])


@dataclass
class _RunHistory:
    """A run's metrics so far, with its peak entropy and its best evaluation."""

    config: Config
    reward_range: tuple[float, float] | None
    records: list[Metrics] = field(default_factory=list)
    highest_entropy: float = 0.0
    evaluations: int = 0
    best: int | None = None
    """The index of the record with the highest validation reward."""
    lowest_loss: Metrics | None = None
    """The record with the lowest validation loss."""

    def add(self, record: Metrics) -> None:
        self.records.append(record)
        if record.get("entropy", 0) > self.highest_entropy:
            self.highest_entropy = record["entropy"]
        self.evaluations += "val/reward" in record
        best = -math.inf if self.best is None else self.records[self.best]["val/reward"]
        if record.get("val/reward", math.nan) >= best:
            self.best = len(self.records) - 1
        lowest = self.lowest_loss["val/loss"] if self.lowest_loss else math.inf
        if record.get("val/loss", math.nan) < lowest:
            self.lowest_loss = record

    @property
    def entropy(self) -> float:
        """The median entropy of the recent steps, or NaN if it is unknown."""
        return median(self.recent("entropy") or [math.nan])

    @property
    def entropy_dropped(self) -> bool:
        return self.entropy < self.highest_entropy / 4

    def recent(self, name: str, steps: int = _MIN_STEPS) -> list[float]:
        """Return a metric's values in the last `steps` steps, or nothing if any step lacks it."""
        values = [record[name] for record in self.records[-steps:] if name in record]
        return values if len(values) == steps else []


def _flat_groups(history: _RunHistory) -> Symptom | None:
    """Detect that nearly all groups have equal rewards, and so no advantage, and infer why."""
    config = history.config
    enough = math.ceil(_MIN_GROUPS / config.rollout.prompts_per_step)
    steps = max(_MIN_STEPS, min(enough, config.train.steps))
    fractions = history.recent("reward/flat_groups", steps)
    if (
        config.algorithm.estimator not in ("group", "gdpo")
        or not fractions
        or fmean(fractions) < 0.95
    ):
        return None
    mean = fmean(history.recent("reward/mean", steps))
    if not math.isfinite(mean) or _ungraded_fractions(history):  # `_no_answer` reports that.
        return None
    evidence = (
        f"In {fmean(fractions):.0%} of the groups of {steps} steps, every response got the same "
        f"reward, so there was nothing to learn from. The mean reward was {mean:g}."
    )
    if history.reward_range is None:
        remedy = (
            "If that is a low reward, raise `rollout.samples_per_prompt` or add easier tasks. If "
            "it is a high one, check for reward hacking, and add harder tasks. Otherwise, raise "
            "`rollout.temperature`, or use a more fine-grained `reward`."
        )
        if history.entropy_dropped:
            remedy += " Entropy has fallen too, so a lower `train.lr` may help."
        return Symptom("All responses to a task get the same reward", evidence, remedy)
    low, high = history.reward_range
    share = (mean - low) / (high - low)
    if history.entropy_dropped and share < 0.75:
        remedy = (
            f"Entropy fell from {history.highest_entropy:.3g} to {history.entropy:.2g}, so the "
            "likely cause is that the samples in a group are too similar. Start again with a lower "
            "`train.lr`, or a higher `algorithm.entropy_coef`."
        )
        return Symptom("The model has stopped exploring", evidence, remedy)
    if share <= 0.25:
        remedy = (
            "Check the reward with `burnish doctor`. Then raise `rollout.samples_per_prompt`, put "
            "easier tasks in `data.train`, or start from a stronger `model`."
        )
        return Symptom("The tasks are too hard", evidence, remedy)
    if share >= 0.75:
        remedy = "Read some rollouts to check for reward hacking. Put harder tasks in `data.train`."
        return Symptom("The tasks are too easy", evidence, remedy)
    remedy = (
        "Raise `rollout.temperature` or `rollout.samples_per_prompt`, or use a more fine-grained "
        "`reward`."
    )
    return Symptom("All responses to a task get the same reward", evidence, remedy)


def _truncation(history: _RunHistory) -> Symptom | None:
    """Detect that most responses hit a length limit."""
    fractions, config = history.recent("response/truncated"), history.config
    # If the fraction is falling fast, the model is already learning to stop.
    if not fractions or min(fractions) <= 0.5 or fractions[-1] < fractions[0] - 0.15:
        return None
    limit = f"`rollout.max_new_tokens`, which is {config.rollout.max_new_tokens}"
    more = ", or `env.max_turns` or `env.max_tokens`" * config.is_multi_turn
    return Symptom(
        "Most responses are truncated",
        f"In the last {_MIN_STEPS} steps, {fmean(fractions):.0%} of responses were truncated.",
        f"Raise {limit}{more}. If the model does not know when to stop, set `rollout.stop`.",
    )


def _ungraded_fractions(history: _RunHistory) -> list[float]:
    """Return the fraction of responses that got no reward, for each recent step.

    Returns an empty list unless every one of those fractions is over 0.5.
    """
    rollout, failed = history.config.rollout, history.recent("reward/failed")
    group_size = rollout.screening_samples or rollout.samples_per_prompt
    each_round = rollout.prompts_per_step * group_size
    rounds = history.recent("sampling/rounds") or [1] * len(failed)
    fractions = [count / (n * each_round) for count, n in zip(failed, rounds, strict=True)]
    return fractions if min(fractions, default=0) > 0.5 else []


def _no_answer(history: _RunHistory) -> Symptom | None:
    """Detect that the reward function cannot grade most responses, or finds no answer in them."""
    ungraded = _ungraded_fractions(history)
    if ungraded and history.config.is_graded:
        return Symptom(
            "The grader finds no answer",
            f"In the last {_MIN_STEPS} steps, {fmean(ungraded):.0%} of responses got no reward, "
            "not even 0. They are left out of training, so nothing discourages them.",
            "Make the reward function return 0 for a response with no answer, and ask for the "
            "answer format that it expects in `data.prompt_template`.",
        )
    fractions, truncated = history.recent("reward/no_answer"), history.recent("response/truncated")
    if not fractions or fractions[-1] < fractions[0] - 0.15:
        return None
    if any(x <= max(0.2, (1 - y) / 2) for x, y in zip(fractions, truncated, strict=True)):
        return None
    return Symptom(
        "The grader finds no answer",
        f"The reward function found no answer in {fmean(fractions) / (1 - fmean(truncated)):.0%} "
        f"of the finished responses of the last {_MIN_STEPS} steps.",
        "Ask for the answer format that it expects, in `data.prompt_template` or "
        "`data.system_prompt`, or choose a `reward` that can parse what the model writes.",
    )


def _entropy_collapse(history: _RunHistory) -> Symptom | None:
    """Detect that entropy has fallen from its peak to nearly zero."""
    if not (history.entropy_dropped and history.entropy < 0.05):
        return None
    config = history.config
    if config.algorithm.offline:
        alternative = "train for fewer steps: the model may be memorizing the data"
    else:
        alternative = "raise `algorithm.entropy_coef`"
        alternative += " or `algorithm.kl_coef`" if _accepts_kl_coef(config) else ""
    return Symptom(
        "Entropy has collapsed",
        f"Entropy fell from {history.highest_entropy:.3g} to {history.entropy:.2g} nats per token, "
        "so the model's output is almost deterministic.",
        f"Lower `train.lr`, which is {config.train.lr:g}, or {alternative}.",
    )


def _accepts_kl_coef(config: Config) -> bool:
    """Return whether the config is sure to accept a KL penalty, so that a remedy may suggest one.

    A KL penalty in the reward is rejected if the advantage estimator has no `rewards` argument. A
    user's own estimator may lack that argument.
    """
    estimator = config.algorithm.estimator
    return config.algorithm.kl_in == "loss" or not (
        estimator in ("teacher", "gdpo") or ":" in estimator
    )


def _drift(history: _RunHistory) -> Symptom | None:
    """Detect a persistent mismatch between the sampler's and the learner's probabilities."""
    errors, config = history.recent("mismatch/prob_error"), history.config
    if not errors or any(error <= MAX_PROB_ERROR for error in errors):
        return None
    smallest = min(math.inf if math.isnan(error) else error for error in errors)
    return Symptom(
        "The sampler and the learner are drifting apart",
        f"In each of the last {_MIN_STEPS} steps, their token probabilities differed on average by "
        f"a factor of {smallest:.3g} or more. That biases the gradient.",
        drift_remedy(config),
    )


def drift_remedy(config: Config) -> str:
    """Suggest the settings that could reduce the sampler-learner mismatch under this config."""
    if config.rollout.max_lag:
        return "Lower `rollout.max_lag` or `train.lr`: the sampler's weights are stale."
    remedies = {
        "model.dtype=float32": config.model.dtype != "float32",
        "rollout.engine=builtin with no `engine` section": config.rollout.engine != "builtin",
        "model.kernels=plain": config.may_switch_to_plain_kernels,
        "algorithm.correction=token": config.may_add_correction,
    }
    applicable = [remedy for remedy, applies in remedies.items() if applies]
    return f"Try {', or '.join(applicable) or 'another model'}."


def _small_cache(history: _RunHistory) -> Symptom | None:
    """Detect a KV cache so small that requests are often preempted, or few run at once."""
    counts, rollout = history.recent("sampler/preemptions"), history.config.rollout
    sizes, usages = history.recent("sampler/batch_size"), history.recent("sampler/cache_usage")
    responses = rollout.prompts_per_step * rollout.samples_per_prompt
    if counts and min(counts) > responses / 2:
        finding = (
            f"the sampler preempted requests {fmean(counts):.0f} times per step of {responses} "
            "responses. Recomputing them slows sampling down"
        )
    elif sizes and usages and min(usages) > 0.9 and max(sizes) < min(8, responses / 4):
        finding = f"it was full with {fmean(sizes):.1f} of a step's {responses} responses running"
    else:
        return None
    if rollout.cache_tokens:
        remedy = f"Raise `rollout.cache_tokens`, which is {rollout.cache_tokens}."
    else:
        remedy = "If there is memory to spare, set `rollout.cache_tokens` above its automatic size."
    return Symptom(
        "The KV cache is too small", f"In the last {_MIN_STEPS} steps, {finding}.", remedy
    )


def _falling_score(history: _RunHistory) -> Symptom | None:
    """Detect that the validation score falls while the training reward rises.

    The score must be below its best by more than chance explains. The training reward must have
    risen since the start, and not fallen since that best score. The last step must be evaluated.
    """
    records, now = history.records, history.records[-1]
    if history.best is None:
        return None
    best, steps = records[history.best], min((len(records) - 1 - history.best) // 2, _TREND_STEPS)
    train = history.config.train
    planned = 1 + train.steps // (train.eval_every or train.steps or 1)
    fall, evaluations = best["val/reward"] - now["val/reward"], max(history.evaluations, planned)
    if not steps or not fall > min_significant_gap(best, now, evaluations):
        return None
    early, then, late = (
        [record.get("reward/mean", math.nan) for record in records[first : first + steps]]
        for first in (1, history.best + 1, len(records) - steps)
    )
    if not math.isfinite(sum(early + then + late)):
        return None
    noise = 2 * math.sqrt((pvariance(early) + pvariance(late)) / steps)
    if fmean(late) <= fmean(early) + max(noise, 0.05) or fmean(late) < fmean(then) - noise:
        return None
    kind = evaluation_label(now)
    start, end = format_distinctly(fmean(early), fmean(late))
    peak, score = format_distinctly(best["val/reward"], now["val/reward"])
    raise_kl = "raise `algorithm.kl_coef`, " if _accepts_kl_coef(history.config) else ""
    return Symptom(
        f"Training reward rises while the {kind} score falls",
        f"The training reward rose from {start} to {end}, but since step "
        f"{best['step']} the {kind} score has fallen from {peak} to {score}.",
        "Read some rollouts to check for reward hacking. Put more varied tasks in `data.train`, "
        f"{raise_kl}lower `train.lr`, or train for fewer steps.",
    )


def _rising_loss(history: _RunHistory) -> Symptom | None:
    """Detect that the validation loss of an offline algorithm has risen above its lowest value."""
    best, now = history.lowest_loss, history.records[-1]
    if not best or not is_clearly_higher_loss(now["val/loss"], best["val/loss"]):
        return None
    evidence = (
        f"Since step {best['step']}, the {evaluation_label(now)} loss has risen from "
        f"{best['val/loss']:.3g} to {now['val/loss']:.3g}"
    )
    lower_lr = f"`train.lr`, which is {history.config.train.lr:g}"
    if not is_overfitting(history.records, now):
        remedy = f"Lower {lower_lr}. If the rise continues, check that the two data sets are alike."
        return Symptom("The evaluation loss is rising", f"{evidence}.", remedy)
    remedy = f"Train for fewer steps, add more data, or lower {lower_lr}."
    if history.config.train.keep_best and best is not history.records[0]:
        remedy += " `burnish export --best` exports the checkpoint with the lowest held-out loss."
    return Symptom("The model is overfitting", f"{evidence}, while the training loss fell.", remedy)


def is_clearly_higher_loss(loss: float, other: float) -> bool:
    """Return whether one validation loss exceeds another by enough to matter."""
    return loss - other > max(_LOSS_TOLERANCE * other, _MIN_LOSS_CHANGE)


def is_overfitting(records: Sequence[Metrics], evaluation: Metrics) -> bool:
    """Return whether overfitting explains a rise in the validation loss of `evaluation`.

    That requires held-out validation tasks, and a training loss that has fallen and is now below
    the validation loss.
    """
    losses = [record["loss"] for record in records if math.isfinite(record.get("loss", math.nan))]
    if not losses or evaluation.get("val/trained_on"):
        return False
    fifth = max(1, len(losses) // 5)
    return fmean(losses[-fifth:]) < min(fmean(losses[:fifth]), evaluation["val/loss"])


def min_significant_gap(first: Metrics, second: Metrics, among: int = 2) -> float:
    """Return the smallest significant difference between two evaluations' scores.

    The level is 5%, with a Bonferroni correction for choosing the pair from `among` evaluations.
    """
    errors = (record.get("val/stderr", _DEFAULT_STDERR) for record in (first, second))
    return -NormalDist().inv_cdf(0.025 / math.comb(among, 2)) * math.hypot(*errors)
