"""The `verl` reward, which picks a scoring rule for each row by its `data_source`, as verl does."""

import logging
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from burnish.plugins.arguments import Signature
from burnish.rewards.builtin import BuiltinReward
from burnish.rewards.builtin.answers import Math
from burnish.rewards.builtin.code import Code
from burnish.rewards.builtin.verl import BoxedMath, DapoMath, Gsm8k
from burnish.types import Task

log = logging.getLogger(__name__)

_RULES: dict[Callable[[], BuiltinReward], str] = {
    Gsm8k: "openai/gsm8k",
    BoxedMath: "lighteval/MATH DigitalLearningGmbH/MATH-lighteval HuggingFaceH4/MATH-500",
    DapoMath: "math_dapo math math_dapo_reasoning aime*",
    Math: "numina_*",
    Code: "codecontests apps codeforces taco",
}
"""Each reward, with the space-separated `data_source` patterns that it grades. `Math` and `Code`
are Burnish's own graders, and replace the ones that verl takes from PRIME."""


class BySource(BuiltinReward):
    """The `verl` reward: the equivalent of verl's `default_compute_score`."""

    column: str = "data_source"

    def check(self, task: Task) -> None:
        rule = self._rule(task.columns)
        rule.check(task)
        if isinstance(rule, Math | Code):
            source, own = task.columns[self.column], type(rule).__name__.lower()
            log.warning(
                "`%s` is judged by Burnish's `%s`, so scores may differ from verl's.", source, own
            )

    def __call__(self, answer: Any, columns: Mapping[str, Any], **offered: Any) -> Any:
        rule: Any = self._rule(columns)
        return Signature(rule, "The reward").call({**offered, "answer": answer, "columns": columns})

    def _rule(self, columns: Mapping[str, Any]) -> BuiltinReward:
        if self.column not in columns:
            raise ValueError(f"it has no column `{self.column}`, which says how it is judged")
        return _rule_for(str(columns[self.column]))


@cache
def _rule_for(source: str) -> BuiltinReward:
    for rule, names in _RULES.items():
        if any(fnmatchcase(source, name) for name in names.split()):
            return rule()
    known = ", ".join(" ".join(_RULES.values()).split())
    raise ValueError(f"there is no rule for the source `{source}`, only for {known}")
