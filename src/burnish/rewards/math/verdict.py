"""Deciding whether a response's final answer equals the reference answer."""

import re
from functools import lru_cache
from typing import Any

from burnish.chat.thinking import after_thinking
from burnish.rewards.math.comparing import MAX_ANSWER_LENGTH, parse_quantity, same_answer
from burnish.rewards.math.extraction import final_answer, marked_answer
from burnish.rewards.math.latex import strip_markup

_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
_MAX_REFERENCE_WORDS = 8
"""A reference with more words than this, or with several words and a calculation, is a worked
solution and not a short answer."""


def is_right(response: str, answer: Any, finish: str = "stop", prompt_text: str = "") -> bool:
    """Return whether the response's final answer equals the reference `answer`."""
    return check_answer(response, answer, finish, prompt_text)[0]


def check_answer(
    response: str, answer: Any, finish: str, prompt_text: str
) -> tuple[bool, str | None]:
    """Return whether the response is correct, and the final answer that was extracted from it.

    Raises `ValueError` if `answer` is not a usable reference, which is not the response's fault.
    """
    if isinstance(answer, list) and len(answer) == 1:
        (answer,) = answer
    if isinstance(answer, list | dict | None):
        raise ValueError(f"the answer should be a number or text, not {answer!r:.60}")
    expected, numeric = _parse_reference(str(answer))
    text = after_thinking(response, prompt_text)
    given = final_answer(text, finish != "stop", numeric) if text else None
    return given is not None and same_answer(given, expected), given


@lru_cache(maxsize=4096)
def _parse_reference(answer: str) -> tuple[str, bool]:
    """Return a reference's short answer, and whether that is a plain number.

    From a worked solution, the marked final answer is extracted.
    """
    short = marked_answer(answer) or answer
    words = len(_WORD.findall(short))
    is_prose = words > _MAX_REFERENCE_WORDS or (words > 3 and re.search(r"\d ?= ?\W*\d", short))
    if len(short) > MAX_ANSWER_LENGTH or is_prose or not strip_markup(short):
        raise ValueError(f"the answer {answer!r:.60} is not short, and marks no final answer")
    return short, any(map(str.isdigit, short)) and parse_quantity(strip_markup(short)) is not None
