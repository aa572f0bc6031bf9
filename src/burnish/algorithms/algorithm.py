"""Resolves an RL algorithm into three functions: advantage estimator, loss and aggregation.

Built-in and user-defined functions are called alike, with the arguments that they name. Those names
also decide what a step computes: an estimator that takes `values` gets a critic, for example.
"""

from collections.abc import Mapping
from typing import Any

from burnish.algorithms.loss_check import IndependenceCheck
from burnish.config.algorithm import AlgorithmConfig, CriticConfig
from burnish.errors import BrokenComponent, UserError, did_you_mean, is_out_of_memory
from burnish.plugins.arguments import Signature
from burnish.plugins.faults import describe_fault
from burnish.plugins.finding import PassedObjects, find

_AVAILABLE_ARGUMENTS = {
    "estimator": (
        "rewards task_rewards token_rewards logprobs values greedy_reward teacher_logprobs"
    ),
    "loss": "logprob old_logprob advantage entropy episode_mean",
    "aggregation": "lengths longest",
}
_CONFIG_ONLY_KEYS = {
    "estimator": ("leave_one_out", "scale", "gamma", "lam"),
    "loss": ("clip_low", "clip_high", "dual_clip"),
}
"""Config keys that have an effect only if the function takes `config`."""
_BUILTIN_PATHS = {
    "estimator": "burnish.algorithms.advantages:{}_advantages",
    "loss": "burnish.algorithms.losses:{}",
    "aggregation": "burnish.algorithms.aggregations:{}",
}
"""Where to find a built-in function, given its name in the config."""


class AlgorithmComponent:
    """An estimator, loss or aggregation function, with its signature checked against the config.

    `is_given` is true if it was passed as a Python object. `where` names it in error messages, and
    `names` holds its parameter names.
    """

    def __init__(self, kind: str, config: AlgorithmConfig, given: PassedObjects) -> None:
        self.name: str = getattr(config, kind)
        self.is_builtin = ":" not in self.name
        self.is_given = self.name in given
        self.where = f"The {kind} `{self.name}`"
        builtin = {self.name: _BUILTIN_PATHS[kind].format(self.name)}
        self.function = find(
            self.name, f"algorithm.{kind}", given, builtin if self.is_builtin else {}
        )
        self._signature = Signature(self.function, self.where)
        self.names = self._signature.names
        self._fixed_arguments = {**({} if self.is_builtin else config.options), "config": config}
        available = [*_AVAILABLE_ARGUMENTS[kind].split(), *self._fixed_arguments]
        for name in self._signature.required:
            if name not in available:
                raise UserError(
                    f"{self.where} takes `{name}`, which is neither an argument that Burnish "
                    f"provides nor in `algorithm.options`. {did_you_mean(name, available)}"
                )
        preset = AlgorithmConfig(name=config.name)
        for key in () if "config" in self.names else _CONFIG_ONLY_KEYS.get(kind, ()):
            if getattr(config, key) != getattr(preset, key):
                raise UserError(
                    f"`algorithm.{key}` would do nothing. {self.where} takes no `config`."
                )

    def __call__(self, available: Mapping[str, Any]) -> Any:
        """Call the function with the arguments that it names, out of those `available`."""
        try:
            return self._signature.call({**self._fixed_arguments, **available}, copies=False)
        except Exception as error:
            if self.is_builtin or is_out_of_memory(error):
                raise
            fault = describe_fault(error, self.where)
            raise BrokenComponent(f"{fault.message}\n{fault.traceback}") from error


class Algorithm:
    """An RL algorithm's estimator, loss and aggregation, and the inputs that they need."""

    def __init__(self, config: AlgorithmConfig, critic: CriticConfig, given: PassedObjects) -> None:
        self.config = config
        self.estimator, self.loss, self.aggregation = (
            AlgorithmComponent(k, config, given) for k in _AVAILABLE_ARGUMENTS
        )
        self.parts = (self.estimator, self.loss, self.aggregation)
        accepted = {name for part in self.parts if not part.is_builtin for name in part.names}
        if unused := config.options.keys() - accepted:
            raise UserError(f"`algorithm.options`: none of your functions takes `{min(unused)}`.")
        if self.needs_teacher != bool(config.teacher):
            raise UserError(
                "Set `algorithm.teacher` if, and only if, the estimator takes `teacher_logprobs`."
            )
        if self.kl_in_reward and not {"rewards", "token_rewards"} & {*self.estimator.names}:
            raise UserError(
                f"{self.estimator.where} would not see a KL in the reward, because it takes "
                "neither `rewards` nor `token_rewards`. Set algorithm.kl_in=loss."
            )
        if not self.needs_rewards and (config.dynamic_sampling or config.overlong_buffer):
            raise UserError(
                f"{self.estimator.where} takes no rewards, so `algorithm.dynamic_sampling` should "
                "be false, and `algorithm.overlong_buffer` null."
            )
        if not self.needs_critic and critic.model_dump() != CriticConfig().model_dump():
            raise UserError("`critic` would do nothing: the estimator does not take `values`.")
        self.loss_check = IndependenceCheck(self.loss, self.loss.where, done=self.loss.is_builtin)

    @property
    def needs_critic(self) -> bool:
        return "values" in self.estimator.names

    @property
    def needs_teacher(self) -> bool:
        return "teacher_logprobs" in self.estimator.names

    @property
    def needs_greedy(self) -> bool:
        return "greedy_reward" in self.estimator.names

    @property
    def needs_rewards(self) -> bool:
        return bool({"rewards", "task_rewards", "token_rewards"}.intersection(self.estimator.names))

    @property
    def kl_in_loss(self) -> bool:
        return bool(self.config.kl_coef) and self.config.kl_in == "loss"

    @property
    def kl_in_reward(self) -> bool:
        return bool(self.config.kl_coef) and self.config.kl_in == "reward"

    @property
    def skips_flat(self) -> bool:
        """Whether an episode with zero advantage has no gradient, so that it can be skipped."""
        return self.loss.is_builtin and not self.kl_in_loss and not self.config.entropy_coef
