"""The `algorithm` and `critic` sections. An algorithm is a preset of the former's keys."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from burnish.config.entries import storable
from burnish.config.fields import Count, Float, Int, Section, Share, Text
from burnish.errors import did_you_mean

OFFLINE = ("sft", "dpo", "reward_model")
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dapo": {
        "clip_high": 0.28,
        "dual_clip": 10.0,
        "dynamic_sampling": True,
        "overlong_buffer": "auto",
    },
    "dr_grpo": {"scale": False, "aggregation": "constant"},
    "gspo": {"loss": "gspo", "aggregation": "sequence_mean", "clip_low": 3e-4, "clip_high": 4e-4},
    "cispo": {"loss": "cispo", "clip_low": 1.0, "clip_high": 4.0},
    "rloo": {"leave_one_out": True, "scale": False, "kl_in": "reward"},
    "reinforce_pp": {"estimator": "returns", "whiten": True, "kl_in": "reward"},
    "remax": {"estimator": "greedy", "kl_in": "reward"},
    "ppo": {"estimator": "gae", "whiten": True, "kl_in": "reward"},
    "distill": {"estimator": "teacher"},
    **{name: {} for name in OFFLINE},
}
"""Where each differs from the defaults."""


def _one_of(*names: str, or_own: bool = True) -> AfterValidator:
    def check(value: str) -> str:
        if value not in names and not (or_own and ":" in value):
            own = " Name your own as file.py:function" if or_own else ""
            raise ValueError(f"there is no such one. {did_you_mean(value, names)}{own}".rstrip("."))
        return value

    return AfterValidator(check)


NotNegative = Annotated[Float, Field(ge=0)]
Positive = Annotated[Float, Field(gt=0)]
AboveOne = Annotated[Float, Field(gt=1)]


class AlgorithmConfig(Section):
    name: Annotated[str, _one_of(*PRESETS, or_own=False)] = "grpo"
    """A preset of the keys below: `grpo`, `dapo`, `dr_grpo`, `gspo`, `cispo`, `rloo`,
    `reinforce_pp`, `remax`, `ppo` or `distill`. Or, with no sampling, `sft`, `dpo` or
    `reward_model`."""
    estimator: Annotated[str, _one_of("group", "returns", "greedy", "gae", "teacher")] = "group"
    """From rewards to advantages: `group`, `returns`, `greedy`, `gae`, `teacher` or
    `file.py:function`."""
    loss: Annotated[str, _one_of("clipped", "gspo", "cispo")] = "clipped"
    """Each token's loss: `clipped`, `gspo`, `cispo` or `file.py:function`."""
    aggregation: Annotated[
        str, _one_of("token_mean", "sequence_mean", "sequence_sum", "constant")
    ] = "token_mean"
    """Each token's weight: `token_mean`, `sequence_mean`, `sequence_sum`, `constant` or
    `file.py:function`."""
    options: Annotated[dict[str, Any], AfterValidator(storable)] = Field(default={})
    """Arguments for your own estimator, loss or aggregation."""
    leave_one_out: bool = False
    """The `group` estimator's baseline is the mean of the other responses."""
    scale: bool = True
    """The `group` estimator divides by the group's standard deviation."""
    gamma: Share = 1.0
    """The discount for each token, in `returns`, `greedy` and `gae`."""
    lam: Share = 1.0
    """GAE's lambda. Lower trusts the critic more."""
    whiten: bool = False
    """Give the advantages of a step's tokens a mean of 0 and a standard deviation of 1."""
    clip_low: Share = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: NotNegative = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    dual_clip: AboveOne | None = None
    """Where the advantage is negative, the ratio is also clipped above at this."""
    kl_coef: NotNegative = 0.0
    """The weight of the KL divergence from the initial model. Above 0, and without LoRA, a second
    copy is loaded."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Where it is paid."""
    kl_estimator: Literal["auto", "k1", "k2", "k3"] = "auto"
    """`auto` is k3 in the loss, and k1 in the reward."""
    kl_clamp: Positive | None = None
    """Each token's KL estimate is clamped to plus or minus this. verl clamps k3 at 10."""
    kl_target: Positive | None = None
    """If set, the weight starts at `algorithm.kl_coef`, and adapts to hold the metric `kl` here."""
    kl_horizon: Count = 10_000
    """Over this many responses, the weight adapts by about a fifth at most."""
    entropy_coef: NotNegative = 0.0
    """The weight of a bonus for the policy's entropy."""
    mask_truncated: bool = False
    """Do not train responses that a limit ended. They still count in their group's baseline."""
    overlong_buffer: Count | Literal["auto"] | None = None
    """A penalty rises from 0 in so many tokens before the limit. `auto` is a fifth of it."""
    overlong_penalty: Positive = 1.0
    """That penalty at the limit."""
    dynamic_sampling: bool = False
    """Put flat groups aside, and sample more tasks until the step is full."""
    dynamic_metric: Literal["reward", "acc"] = "reward"
    """What must differ within a group for dynamic sampling to keep it. `acc` is the reward's metric
    of that name, or the reward itself if it has no such metric."""
    max_rounds: Count = 10
    """The most times that it samples `rollout.prompts_per_step` tasks in a step."""
    correction: Literal["none", "token", "sequence"] = "none"
    """Weigh the loss by the learner's probability over the sampler's, of each token or response."""
    correction_mode: Literal["truncate", "mask"] = "truncate"
    """A weight over the cap is the cap; or one over the cap, or under its inverse, is 0."""
    correction_cap: AboveOne = 2.0
    """That cap."""
    teacher: Text | None = None
    """For `distill`: a model id or folder, with the same tokenizer."""
    beta: Positive = 0.1
    """For `dpo`: how tightly the policy is held to the initial model."""

    @model_validator(mode="before")
    @classmethod
    def _over_its_preset(cls, given: Any) -> Any:
        return PRESETS.get(str(given.get("name")), {}) | given if isinstance(given, dict) else given

    @property
    def offline(self) -> bool:
        return self.name in OFFLINE

    @property
    def anchored(self) -> bool:
        """Whether it needs the initial model, as a reference."""
        return self.kl_coef > 0 or self.name == "dpo"


class CriticConfig(Section):
    lr: NotNegative = 1e-5
    """The peak learning rate. Its schedule and optimizer are those of `train`."""
    warmup_steps: Annotated[Int, Field(ge=0)] = 0
    """Steps at the start in which only the critic is trained."""
    value_clip: Positive | None = 0.2
    """Within a step, a value gains nothing by moving further than this. Null turns that off."""
