"""reasoning-gym's own scorers, for its tasks."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from burnish.plugins.clock import off_the_clock
from burnish.plugins.extras import import_extra
from burnish.rewards.builtin.base import BuiltinReward
from burnish.thinking import after_thinking
from burnish.types import Task


class ReasoningGym(BuiltinReward):
    partial: bool = False
    """Whether a score under 1 counts. Many scorers give some to any text that holds the answer."""

    def check(self, task: Task) -> None:
        _scorer(_task_name(task.columns.get("metadata")))

    def __call__(
        self, response: str, finish: str, prompt_text: str, columns: dict[str, Any]
    ) -> dict[str, Any]:
        score_answer = _scorer(_task_name(columns.get("metadata")))
        text = after_thinking(response, prompt_text) or ""
        tagged = re.fullmatch(r"(.*?)</answer>.*", text.rpartition("<answer>")[2], re.DOTALL)
        given = (tagged[1] if tagged else text if finish == "stop" else "").strip()
        score = score_answer(given, columns) if given else 0.0
        return {
            "reward": score if self.partial else score >= 1,
            "gym_score": score,
            "extracted": given,
        }


def _task_name(metadata: Any) -> str:
    if not isinstance(metadata, dict) or "source_dataset" not in metadata:
        raise ValueError("it has no `metadata.source_dataset`. Use data such as gym:countdown")
    return metadata["source_dataset"]


@cache
def _scorer(name: str) -> Callable[[str, dict[str, Any]], float]:
    with off_the_clock():
        gym = import_extra("reasoning_gym", "reasoning-gym", "The reward `reasoning_gym`")
        return gym.get_score_answer_fn(name)
