"""The config of the user's own functions in the training loop: callbacks and a task sampler."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from burnish.config.fields import JsonOptions, OneOrMany, PluginConfig, Section, Text

_Callbacks = Annotated[tuple[PluginConfig, ...], OneOrMany]


def builtin_or_named(*builtin: str) -> BeforeValidator:
    """Return a validator that accepts a `builtin` name, `file.py:name` or `module:name`."""

    def check(name: Any) -> Any:
        if not (isinstance(name, str) and (name in builtin or ":" in name)):
            choices = ", ".join(map(repr, builtin))
            raise ValueError(f"should be {choices}, or a function or class as file.py:name")
        return name

    return BeforeValidator(check)


class CallbacksConfig(Section):
    """The `callbacks` section: functions that the training loop calls."""

    on_step_end: _Callbacks = ()
    """[Callbacks](../guides/hooks.md#callbacks) to call after each step's updates:
    `file.py:function` or `module:function`; or a list of those, or of `{name: ..., OPTION:
    ...}`."""
    on_evaluate: _Callbacks = ()
    """Callbacks to call after each evaluation, in the same forms as `callbacks.on_step_end`."""
    on_save: _Callbacks = ()
    """Callbacks to call after each checkpoint is complete, in the same forms as
    `callbacks.on_step_end`."""

    @property
    def by_event(self) -> dict[str, Sequence[PluginConfig]]:
        """Maps each event, such as `on_save`, to its callbacks. Events with none are left out."""
        return {event: callbacks for event, callbacks in self if callbacks}


class TaskSamplerConfig(Section):
    """The `task_sampler` section: a function that chooses each step's training tasks."""

    name: Text | None = None
    """[`curriculum`](../guides/curriculum.md), or [your own task
    sampler](../guides/hooks.md#task-sampler) as `file.py:function` or `module:function`. When null,
    the run reads the tasks in ordinary passes (epochs)."""
    options: JsonOptions = Field(default={})
    """Keyword arguments for the task sampler. The curriculum takes `explore` and `group_by`."""
