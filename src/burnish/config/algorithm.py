"""The `algorithm` and `critic` sections. Each named algorithm is a preset of `algorithm` keys."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, model_validator

from burnish.config.fields import (
    Count,
    Float,
    JsonOptions,
    NonNegative,
    NonNegativeInt,
    Positive,
    Section,
    Text,
    UnitInterval,
)
from burnish.errors import did_you_mean

AboveOne = Annotated[Float, Field(gt=1)]

OFFLINE = ("sft", "dpo", "reward_model")
"""The algorithms that train on responses from the dataset, and sample nothing."""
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
    "sapo": {"loss": "sapo", "aggregation": "sequence_mean"},
    "dppo": {
        "loss": "dppo_tv",
        "clip_low": 0.15,
        "clip_high": 0.15,
        "bypass_mode": True,
        "scale": False,
        "aggregation": "constant",
    },
    "gmpo": {"loss": "gmpo", "aggregation": "sequence_mean", "clip_low": 0.4, "clip_high": 0.4},
    "gpg": {"loss": "reinforce", "scale": False, "rescale_by": "mixed_groups"},
    "gdpo": {"estimator": "gdpo", "whiten": True, "whiten_over": "responses"},
    "rloo": {"leave_one_out": True, "scale": False, "kl_in": "reward"},
    "reinforce_pp": {"estimator": "returns", "whiten": True, "kl_in": "reward"},
    "remax": {"estimator": "greedy", "kl_in": "reward"},
    "ppo": {"estimator": "gae", "whiten": True, "kl_in": "reward"},
    "distill": {"estimator": "teacher"},
    **{name: {} for name in OFFLINE},
}
"""For each algorithm, the keys in which it differs from the defaults, which are GRPO's."""
LOSS_KEYS = {
    "clipped": ("clip_low", "clip_high", "dual_clip"),
    "gspo": ("clip_low", "clip_high", "dual_clip"),
    "cispo": ("clip_low", "clip_high"),
    "sapo": ("tau_pos", "tau_neg"),
    "dppo_tv": ("clip_low", "clip_high", "dual_clip"),
    "dppo_kl": ("clip_low", "clip_high", "dual_clip"),
    "gmpo": ("clip_low", "clip_high"),
    "reinforce": (),
}
"""Each built-in loss, with the `algorithm` keys that it reads."""
_ESTIMATORS = ("group", "gdpo", "returns", "greedy", "gae", "teacher")
_BuiltinAggregation = Literal["token_mean", "sequence_mean", "sequence_sum", "constant"]
_REJECTION_CRITERIA = (
    *(f"{scope}_k{n}" for scope in ("token", "seq_sum", "seq_mean") for n in (1, 2, 3)),
    "seq_max_k2",
    "seq_max_k3",
)


def _one_of(*names: str, allow_custom: bool = True) -> AfterValidator:
    """Make a validator that accepts `names` and, if `allow_custom`, any `file.py:function`."""

    def check(value: str) -> str:
        if value not in names and not (allow_custom and ":" in value):
            hint = " To use your own, write file.py:function" if allow_custom else ""
            advice = f"{did_you_mean(value, names)}{hint}".rstrip(".")
            raise ValueError(f"that name is unknown. {advice}")
        return value

    return AfterValidator(check)


def _check_rejection(limits: dict[str, Any]) -> dict[str, Any]:
    """Return the value of `algorithm.rejection`, or raise `ValueError` if an entry is invalid."""
    for name, limit in limits.items():
        if name not in _REJECTION_CRITERIA:
            hint = did_you_mean(name, _REJECTION_CRITERIA)
            raise ValueError(f"the criterion `{name}` is unknown. {hint}".rstrip("."))
        if not name.endswith("k1"):
            if isinstance(limit, list):
                raise ValueError(f"`{name}` takes one number, its upper limit")
        elif not (
            len(limit) == 2 and limit[0] < limit[1] if isinstance(limit, list) else limit > 1
        ):
            raise ValueError(f"`{name}` limits a ratio. Give a number above 1, or [lower, upper]")
    return limits


RejectionLimits = Annotated[dict[str, Positive | list[Positive]], AfterValidator(_check_rejection)]


class AlgorithmConfig(Section):
    """The `algorithm` section: the advantage estimator, the loss, and their hyperparameters."""

    name: Annotated[str, _one_of(*PRESETS, allow_custom=False)] = "grpo"
    """A preset of the keys below: `grpo`, `dapo`, `dr_grpo`, `gspo`, `cispo`, `sapo`, `dppo`,
    `gmpo`, `gpg`, `gdpo`, `rloo`, `reinforce_pp`, `remax`, `ppo` or `distill`. Or an offline
    algorithm, which samples nothing: `sft`, `dpo` or `reward_model`."""
    estimator: Annotated[str, _one_of(*_ESTIMATORS)] = "group"
    """The advantage estimator: `group`, `gdpo`, `returns`, `greedy`, `gae`, `teacher` or
    `file.py:function`."""
    loss: Annotated[str, _one_of(*LOSS_KEYS)] = "clipped"
    """The per-token policy loss: `clipped`, `gspo`, `cispo`, `sapo`, `dppo_tv`, `dppo_kl`, `gmpo`,
    `reinforce` or `file.py:function`."""
    aggregation: Annotated[str, _one_of(*get_args(_BuiltinAggregation))] = "token_mean"
    """How per-token losses are weighted in the total: `token_mean`, `sequence_mean`,
    `sequence_sum`, `constant` or `file.py:function`."""
    regularizer_aggregation: _BuiltinAggregation | None = None
    """How the KL term and the entropy bonus are weighted over tokens in the loss. When null, they
    use `algorithm.aggregation`, as the policy loss does."""
    options: JsonOptions = Field(default={})
    """Keyword arguments for your own estimator, loss or aggregation."""
    leave_one_out: bool = False
    """In `group` and `gdpo`, the baseline is the mean reward of the other responses (RLOO)."""
    scale: bool = True
    """In `group` and `gdpo`, divide advantages by the standard deviation of the group's rewards."""
    reward_weights: dict[str, Float] = Field(default={})
    """For `gdpo`: maps the name of each reward, or of a reward's metric, to its weight. Each one is
    normalized separately within the group. When empty, all rewards are used, each with its own
    `weight`."""
    gamma: UnitInterval = 1.0
    """The per-token discount factor, in `returns`, `greedy` and `gae`."""
    lam: UnitInterval = 1.0
    """GAE's lambda. A lower value relies more on the critic."""
    step_rewards: Literal["auto", "turn", "end"] = "auto"
    """Which tokens get an environment's step rewards, for an estimator that takes `token_rewards`.
    `turn` gives each reward to the last token of its turn. `end` gives their sum to the last token
    of the episode. `auto` is `end` for the built-in estimators, and `turn` for your own."""
    whiten: bool = False
    """Normalize the advantages of a step's tokens to a mean of 0 and a standard deviation of 1."""
    whiten_over: Literal["tokens", "responses"] = "tokens"
    """Whether each token or each response counts once in the statistics of `whiten`."""
    rescale_by: Literal["none", "mixed_groups", "nonzero_rewards"] = "none"
    """GPG's correction: divide the advantages by the fraction of the step's responses that are
    useful. With `mixed_groups`, a response is useful if the rewards in its group differ, as in the
    paper. With `nonzero_rewards`, it is useful if its reward is not 0, as in verl."""
    clip_low: UnitInterval = 0.2
    """The lower clip range: the probability ratio is clipped at 1 - `clip_low`. In `gmpo` it
    limits the log-ratio. In DPPO it limits the divergence of tokens with a negative advantage."""
    clip_high: NonNegative = 0.2
    """The upper clip range: the probability ratio is clipped at 1 + `clip_high`. In `gmpo` it
    limits the log-ratio. In DPPO it limits the divergence of tokens with a positive advantage."""
    dual_clip: AboveOne | None = None
    """Dual-clip PPO: where the advantage is negative, the ratio is also capped at this value. In
    DPPO, it caps the ratio for either sign."""
    tau_pos: Positive = 1.0
    """For `sapo`: the temperature of the soft gate where the advantage is positive."""
    tau_neg: Positive = 1.05
    """For `sapo`: the temperature of the soft gate where the advantage is negative. With a higher
    temperature, the gradient fades faster as the ratio moves away from 1."""
    kl_coef: NonNegative = 0.0
    """The weight of the KL penalty against the reference model, which is the initial model. Above
    0, a second copy of the model is loaded, unless you train with LoRA."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Whether the KL penalty is added to the loss or subtracted from the reward."""
    kl_estimator: Literal["auto", "k1", "k2", "k3"] = "auto"
    """The per-token KL estimator. `auto` is k3 in the loss, and k1 in the reward."""
    kl_clamp: Positive | None = None
    """Clamp each token's KL estimate to plus or minus this value. verl clamps k3 at 10."""
    kl_target: Positive | None = None
    """Adaptive KL control: the weight starts at `algorithm.kl_coef`, and adapts to keep the metric
    `kl` near this value."""
    kl_horizon: Count = 10_000
    """The horizon of adaptive KL control: over this many responses, the weight changes by at most
    about 20%."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    mask_truncated: bool = False
    """Mask truncated responses out of the loss. Their rewards still count in the baseline."""
    overlong_buffer: Count | Literal["auto"] | None = None
    """The length of DAPO's overlong buffer, in tokens. Over this many tokens before the length
    limit, a penalty rises linearly from 0 to `algorithm.overlong_penalty`. `auto` is a fifth of the
    limit."""
    overlong_penalty: Positive = 1.0
    """The size of the overlong penalty at the length limit."""
    dynamic_sampling: bool = False
    """DAPO's dynamic sampling: set aside groups whose rewards are all equal, and sample more tasks
    until the batch is full."""
    dynamic_metric: Literal["reward", "acc"] = "reward"
    """The value that must vary within a group for dynamic sampling to keep the group. `acc` is the
    reward's metric of that name, or the reward itself if it has no such metric."""
    max_rounds: Count = 10
    """The maximum number of batches of `rollout.prompts_per_step` tasks that dynamic sampling
    generates in one step."""
    correction: Literal["none", "token", "sequence"] = "none"
    """Importance sampling correction: weight the loss by the learner's probability divided by the
    sampler's, per token or per response."""
    correction_mode: Literal["truncate", "mask"] = "truncate"
    """`truncate` clamps an importance weight to the cap. `mask` sets it to 0 if it is above the cap
    or below 1 / cap."""
    correction_cap: AboveOne = 2.0
    """The cap on importance weights."""
    correction_normalize: bool = False
    """Divide the importance weights by their mean over the step, or over each update in bypass
    mode. It costs one more forward pass."""
    rejection: RejectionLimits = Field(default={})
    """Rejection sampling: leave out the tokens or responses on which the sampler and the learner
    differ too much. It maps [criteria](algorithms.md#rejection-sampling) to their limits, as in
    `{seq_mean_k3: 0.01}`."""
    bypass_mode: bool = False
    """Use the sampler's log-probs as the old log-probs in the ratio, instead of the learner's from
    the start of the step. Corrections then compare the current policy with the sampler."""
    teacher: Text | None = None
    """For `distill`: the teacher's model id or folder. It must share the model's tokenizer."""
    teacher_clamp: Positive | None = None
    """For `distill`: clamp each token's advantage to plus or minus this value."""
    beta: Positive = 0.1
    """For `dpo`: DPO's beta. A higher value keeps the policy closer to the reference model."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, given: Any) -> Any:
        return PRESETS.get(str(given.get("name")), {}) | given if isinstance(given, dict) else given

    @property
    def offline(self) -> bool:
        return self.name in OFFLINE

    @property
    def kl_in_loss(self) -> bool:
        return self.kl_coef > 0 and self.kl_in == "loss"

    @property
    def kl_in_reward(self) -> bool:
        return self.kl_coef > 0 and self.kl_in == "reward"

    @property
    def has_regularizer(self) -> bool:
        """Whether the loss has a KL term or an entropy bonus."""
        return self.kl_in_loss or self.entropy_coef > 0

    @property
    def places_step_rewards(self) -> bool:
        """Whether each environment step's reward goes to the last token of its own turn.

        Otherwise, the sum of these rewards goes to the last token of the episode.
        """
        return ":" in self.estimator if self.step_rewards == "auto" else self.step_rewards == "turn"

    @property
    def needs_reference(self) -> bool:
        """Whether a KL penalty or DPO needs a reference model, which is the initial policy.

        This does not cover a custom loss that takes `ref_logprob`: see `Algorithm.needs_reference`.
        """
        return self.kl_coef > 0 or self.name == "dpo"


class CriticConfig(Section):
    """The `critic` section: PPO's value model."""

    lr: NonNegative = 1e-5
    """The critic's peak learning rate. It uses the schedule and optimizer of `train`."""
    warmup_steps: NonNegativeInt = 0
    """The number of initial steps in which only the critic is trained."""
    value_clip: Positive | None = 0.2
    """PPO's value clipping: how far a prediction may move within a step before it stops lowering
    the loss. Null turns clipping off."""
