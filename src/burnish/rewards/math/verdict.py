"""Whether a response's final answer is the reference answer."""

import re
from functools import lru_cache
from typing import Any

from burnish.chat.thinking import after_thinking
from burnish.rewards.math.comparing import LONGEST_ANSWER, quantity, same_answer
from burnish.rewards.math.extraction import final_answer, marked_answer
from burnish.rewards.math.latex import bare

_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
_MOST_WORDS = 8
"""In a reference. With more, or with a sum among them, it is a worked solution."""


def is_right(response: str, answer: Any, finish: str = "stop", prompt_text: str = "") -> bool:
    return verdict(response, answer, finish, prompt_text)[0]


def verdict(response: str, answer: Any, finish: str, prompt_text: str) -> tuple[bool, str | None]:
    """Whether it is right, and the final answer that it gave.

    Raises `ValueError` if `answer` is no reference, which is no fault of the response.
    """
    if isinstance(answer, list) and len(answer) == 1:
        (answer,) = answer
    if isinstance(answer, list | dict | None):
        raise ValueError(f"the answer should be a number or text, not {answer!r:.60}")
    expected, numeric = _reference(str(answer))
    text = after_thinking(response, prompt_text)
    given = final_answer(text, finish != "stop", numeric) if text else None
    return given is not None and same_answer(given, expected), given


@lru_cache(maxsize=4096)
def _reference(answer: str) -> tuple[str, bool]:
    """The short answer, also of a worked solution, and whether it is a plain number."""
    short = marked_answer(answer) or answer
    words = len(_WORD.findall(short))
    is_prose = words > _MOST_WORDS or (words > 3 and re.search(r"\d ?= ?\W*\d", short))
    if len(short) > LONGEST_ANSWER or is_prose or not bare(short):
        raise ValueError(f"the answer {answer!r:.60} is not short, and marks no final answer")
    return short, any(map(str.isdigit, short)) and quantity(bare(short)) is not None
