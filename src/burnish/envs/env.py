"""What a user's environment is. Both names are public."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any


@dataclass(frozen=True)
class Step:
    """An environment's answer to one reply."""

    observation: str | list[dict[str, Any]] | None = None
    """What the model is told next: the user's text, or messages. Not needed when `done`."""
    reward: float | None = 0.0
    """An episode's reward is the sum of its steps'. With None, it cannot be judged."""
    done: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Of each name, an episode reports its last value."""


class Env:
    """One episode. Each gets an instance and a thread of its own. Any method may be `async`."""

    if TYPE_CHECKING:  # a subclass chooses their arguments, and whether they are awaited
        reset: Callable[..., Any]
        step: Callable[..., Any]
        close: Callable[..., Any]
    else:

        def reset(self):
            """Takes what it names of `prompt`, `answer` and the row's columns.

            Returns the prompt, as text or messages, or None for the row's own.
            """

        def step(self, response):
            """From the model's reply, to a `Step`."""
            raise NotImplementedError

        def close(self):
            """Called when the episode has ended, however it ended."""
