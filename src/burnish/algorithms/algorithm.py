"""Resolves an RL algorithm into three functions: advantage estimator, loss and aggregation.

Built-in and user-defined functions are called in the same way: each gets the arguments that its
signature names. Those names also decide what a step computes: an estimator that takes `values` gets
a critic, for example.
"""

from collections.abc import Mapping
from typing import Any

from burnish.algorithms.loss_check import BATCH_INPUTS, IndependenceCheck
from burnish.config.algorithm import AlgorithmConfig, CriticConfig
from burnish.errors import UserError, did_you_mean
from burnish.plugins.calling import Signature, to_argument_name
from burnish.plugins.finding import PassedObjects, find
from burnish.types import Task

_AVAILABLE_ARGUMENTS = {
    "estimator": (
        "rewards task_rewards token_rewards logprobs values greedy_reward teacher_logprobs "
        "reward_scores reward_weights prompt_ids response_ids turn_lengths step"
    ),
    "loss": (
        "logprob old_logprob ref_logprob advantage entropy old_entropy episode_mean step "
        + " ".join(BATCH_INPUTS)
    ),
    "aggregation": "lengths longest",
}
_CONFIG_ONLY_KEYS = {
    "estimator": ("leave_one_out", "scale", "gamma", "lam", "teacher_clamp"),
    "loss": ("clip_low", "clip_high", "dual_clip", "tau_pos", "tau_neg"),
}
"""The `algorithm` settings that an estimator or a loss can read only through a `config` parameter.
Changing one for a function without that parameter is an error."""
_BUILTIN_PATHS = {
    "estimator": "burnish.algorithms.advantages:{}_advantages",
    "loss": "burnish.algorithms.losses:{}",
    "aggregation": "burnish.algorithms.losses:{}",
}
"""Where to find a built-in function, given its name in the config."""


class Algorithm:
    """An RL algorithm's estimator, loss and aggregation, and the inputs that they need."""

    def __init__(self, config: AlgorithmConfig, critic: CriticConfig, given: PassedObjects) -> None:
        self.config = config
        self.parts = [AlgorithmComponent(kind, config, given) for kind in _AVAILABLE_ARGUMENTS]
        self.estimator, self.loss, self.aggregation = self.parts
        self.regularizer_aggregation = self.aggregation
        if name := config.regularizer_aggregation:
            with_other = config.model_copy(update={"aggregation": name})
            self.regularizer_aggregation = AlgorithmComponent("aggregation", with_other, given)
        self.loss_check = IndependenceCheck(self.loss, self.loss.where, done=self.loss.is_builtin)

        inputs = set(self.estimator.names)
        self.needs_critic = "values" in inputs
        self.needs_greedy = "greedy_reward" in inputs
        takes_totals = bool(inputs & {"rewards", "task_rewards", "token_rewards"})
        self.needs_rewards = takes_totals or "reward_scores" in inputs
        loss_inputs = {BATCH_INPUTS.get(name, name) for name in self.loss.names}
        self.needs_reference = "ref_logprob" in loss_inputs
        self.needs_old_entropy = "old_entropy" in loss_inputs

        accepted = {name for part in self.parts if not part.is_builtin for name in part.names}
        if unused := config.options.keys() - accepted:
            raise UserError(f"`algorithm.options`: none of your functions takes `{min(unused)}`.")
        if ("teacher_logprobs" in inputs) != bool(config.teacher):
            raise UserError(
                "Set `algorithm.teacher` if, and only if, the estimator takes `teacher_logprobs`."
            )
        if config.kl_in_reward and not inputs & {"rewards", "token_rewards"}:
            raise UserError(
                f"{self.estimator.where} would not see a KL in the reward, because it takes "
                "neither `rewards` nor `token_rewards`. Set algorithm.kl_in=loss."
            )
        if config.step_rewards != "auto" and "token_rewards" not in inputs:
            raise UserError(
                f"`algorithm.step_rewards` would do nothing. {self.estimator.where} takes no "
                "`token_rewards`."
            )
        if not self.needs_rewards and (config.dynamic_sampling or config.overlong_buffer):
            raise UserError(
                f"{self.estimator.where} takes no rewards, so `algorithm.dynamic_sampling` should "
                "be false, and `algorithm.overlong_buffer` null."
            )
        if config.reward_weights and "reward_scores" not in inputs:
            raise UserError(
                f"`algorithm.reward_weights` would do nothing. {self.estimator.where} takes no "
                "`reward_scores`."
            )
        if config.overlong_buffer and not takes_totals:
            raise UserError(
                f"{self.estimator.where} would not see the overlong penalty, because it reads only "
                "each reward's own score. Use the `length` reward instead of the penalty."
            )
        if config.bypass_mode and config.correction != "none" and "old_logprob" in self.loss.names:
            raise UserError(
                f"{self.loss.where} takes its ratio against the sampler in bypass mode, so "
                "`algorithm.correction` would apply that ratio twice. Remove it, or set "
                "algorithm.bypass_mode=false."
            )
        if not self.needs_critic and critic.model_dump() != CriticConfig().model_dump():
            raise UserError("`critic` would do nothing: the estimator does not take `values`.")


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
        builtin = {self.name: _BUILTIN_PATHS[kind].format(self.name)} if self.is_builtin else {}
        self.function = find(self.name, f"algorithm.{kind}", given, builtin)
        self._signature = Signature(self.function, self.where)
        self.names = self._signature.names
        self._fixed_arguments = {**({} if self.is_builtin else config.options), "config": config}
        self._available = [*_AVAILABLE_ARGUMENTS[kind].split(), *self._fixed_arguments]
        if kind != "estimator":  # An estimator is checked once the data's columns are known.
            self.check_arguments()
        preset = AlgorithmConfig(name=config.name)
        for key in () if "config" in self.names else _CONFIG_ONLY_KEYS.get(kind, ()):
            if getattr(config, key) != getattr(preset, key):
                raise UserError(
                    f"`algorithm.{key}` would do nothing. {self.where} takes no `config`."
                )

    def check_arguments(self, task: Task | None = None) -> None:
        """Raise `UserError` if the function requires an argument that cannot be supplied.

        With a `task`, that row's columns count as available arguments too.
        """
        columns = task_arguments(task) if task else {}
        available = [*self._available, *map(to_argument_name, columns), *columns]
        for name in self._signature.required:
            if name not in available:
                in_row = f", nor a column of {task.origin}," if task else ""
                raise UserError(
                    f"{self.where} takes `{name}`, which is neither an argument that Burnish "
                    f"provides{in_row} nor in `algorithm.options`. {did_you_mean(name, available)}"
                )

    def __call__(self, available: Mapping[str, Any]) -> Any:
        """Call the function, passing those `available` arguments that its signature lists."""
        offered = {**available, **self._fixed_arguments}
        if self.is_builtin:
            return self._signature.call(offered, copies=False)
        return self._signature.call_component(offered)


def task_arguments(task: Task) -> dict[str, Any]:
    """Return the estimator's arguments that come from a group's row of data."""
    return {**task.columns, "columns": task.columns, "prompt": task.prompt, "answer": task.answer}
