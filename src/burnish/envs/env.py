"""The public interface for user-defined environments: `Env` and `Step`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any


@dataclass(frozen=True)
class Step:
    """An environment's response to one model reply."""

    observation: Any = None
    """What the model sees next: text, an image, a list of both, or messages. Not needed when
    `done`. An image is a PIL image, a file's bytes or a `Path`."""
    reward: float | None = 0.0
    """The reward for this step. An episode's reward is the sum over its steps. None means that the
    episode cannot be graded."""
    done: bool = False
    """Whether the episode ends with this step."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Extra metrics. An episode reports the last value of each."""


class Env:
    """The base class of environments. Each episode gets its own instance and its own thread.

    Any method may be `async`.
    """

    if TYPE_CHECKING:  # A subclass chooses the arguments, and whether the methods are async.
        reset: Callable[..., Any]
        step: Callable[..., Any]
        close: Callable[..., Any]
    else:

        def reset(self):
            """Start an episode. Return the prompt, as text or messages, or None for the row's own.

            It may take any of `prompt`, `answer` and the row's columns as parameters.
            """

        def step(self, response):
            """Respond to the model's reply with a `Step`."""
            raise NotImplementedError

        def close(self):
            """Release resources. This is called however the episode ended."""
