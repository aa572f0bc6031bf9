"""The built-in rewards: their names and their base class.

Each reward's module is imported only when a config names it.
"""

import pkgutil
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from burnish.config.schema import Config
from burnish.plugins.options import Builtin
from burnish.types import Task

BUILTIN = {
    name: f"{__name__}.{target}"
    for name, target in {
        "math": "answers:Math",
        "exact": "answers:Exact",
        "choice": "choice:Choice",
        "regex": "answers:Regex",
        "gsm8k": "verl:Gsm8k",
        "dapo_math": "verl:DapoMath",
        "boxed_math": "verl:BoxedMath",
        "verl": "verl:BySource",
        "json_schema": "forms:JsonSchema",
        "format": "forms:Format",
        "length": "forms:Length",
        "code": "code:Code",
        "reward_model": "model:RewardModel",
        "judge": "judge:Judge",
        "reasoning_gym": "gym:ReasoningGym",
    }.items()
}
"""Maps each name that a config may use to the `module:Class` that implements it."""

_FENCE = re.compile(r"(?<!`)`{3,}+ ?([\w+-]*+)[ \t]*+(?:\r?\n|$)")


class BuiltinReward(Builtin):
    """The base class of built-in rewards. Its pydantic fields are the reward's options.

    `__call__` is treated like a user's reward function: it gets the arguments that it names. It
    may also name `reward_input`, which is the whole `RewardInput`.
    """

    in_process: ClassVar[bool] = False
    """Whether the reward is too large to copy to each worker, and so runs in the trainer."""
    column_names: ClassVar[tuple[str, ...]] = ()
    """The dataset columns that the reward reads, so that they are not reported as unused."""
    score_range: ClassVar[tuple[float, float] | None] = None
    """The rewards of a wrong and of a correct response, or None if they are not fixed."""

    @classmethod
    def columns_for(cls, options: Mapping[str, Any]) -> Sequence[str]:
        """Return the dataset columns that the reward reads with these options."""
        return cls.column_names

    def check(self, task: Task) -> None:
        """Raise `ValueError` at start-up if tasks like this one cannot be graded."""


def find_reward_range(config: Config) -> tuple[float, float] | None:
    """Return the total reward of a wrong and of a correct response, or None if it is unknown."""
    if config.is_multi_turn or any(source.reward for source in config.listed_sources):
        return None
    low = high = 0.0
    for part in config.reward:
        scores = part.name in BUILTIN and pkgutil.resolve_name(BUILTIN[part.name]).score_range
        if not scores:
            return None
        weighted = [part.weight * score for score in scores]
        low, high = low + min(weighted), high + max(weighted)
    return (low, high) if high > low else None


def fenced_blocks(text: str) -> list[tuple[str, str]]:
    """Return (language, content) for each closed Markdown code block in `text`."""
    fences = list(_FENCE.finditer(text))
    pairs = zip(fences[::2], fences[1::2], strict=False)
    return [(start[1].lower(), text[start.end() : end.start()]) for start, end in pairs]
