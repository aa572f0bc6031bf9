"""Converts what a reward function or an agent returns into a `Grade`."""

import difflib
import logging
import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

from burnish.plugins.calling import extract_metrics, to_finite_float
from burnish.types import Fault, Grade, Metrics

log = logging.getLogger(__name__)

REWARD_KEYS = ("reward", "score")
_DENSE_KEYS = ("token_rewards", "turn_rewards")


def to_grade(
    result: Any,
    subject: str,
    turn_lengths: Sequence[int],
    keys: Sequence[str] = REWARD_KEYS,
    logged: Metrics | None = None,
) -> Grade:
    """Convert a reward function's result to a `Grade`.

    A valid result is a number, None, or a dict. A dict holds the reward under one of `keys`, or
    `token_rewards` or `turn_rewards`, and its other numbers become metrics. Any other result gives
    a fault, whose message starts with `subject`.

    `turn_lengths` has the token count of each reply. `logged` holds further metrics.
    """
    if isinstance(result, Grade):
        return result
    entries = dict(result) if isinstance(result, Mapping) else {"reward": result}
    dense = {name: x for name in _DENSE_KEYS if (x := entries.pop(name, None)) is not None}
    key = next((key for key in keys if key in entries), None)
    for name in (str(name) for name, x in entries.items() if name != key and _is_number_list(x)):
        if meant := _find_intended_key(name):
            problem = f"returned a list of numbers under the unknown key `{name}`"
            return Grade(None, fault=Fault(f"{subject} {problem}. Did you mean `{meant}`?"))
    if key is None and not dense:
        return Grade(None, fault=Fault(f"{subject} returned a dict with no `reward` in it."))
    value = entries.pop(key) if key else 0.0
    reward = to_finite_float(value)
    if reward is None and value is not None:
        problem = f"returned {value!r:.60}, not a finite number or None"
        return Grade(None, fault=Fault(f"{subject} {problem}."))
    try:
        parts = [_read_dense_rewards(name, given, turn_lengths) for name, given in dense.items()]
    except ValueError as error:
        return Grade(None, fault=Fault(f"{subject} returned {error}."))
    if reward is not None and parts:
        reward += math.fsum(x for part in parts for x in part)
    metrics = extract_metrics({**(logged or {}), **entries})
    token_rewards = add_token_rewards(parts)
    return Grade(reward, metrics, extracted=_extracted_answer(entries), token_rewards=token_rewards)


def place_on_turn_ends(rewards: Sequence[float], turn_lengths: Sequence[int]) -> list[float]:
    """Return a reward for each token: each turn's reward on its last token, and 0 elsewhere."""
    pairs = zip(rewards, turn_lengths, strict=True)
    return [x for reward, length in pairs for x in (*[0.0] * (length - 1), reward)]


def add_token_rewards(parts: Sequence[Sequence[float]]) -> tuple[float, ...]:
    """Add per-token rewards, token by token. An empty part counts as zeros."""
    return tuple(map(sum, zip_longest(*parts, fillvalue=0.0)))


def _is_number_list(value: Any) -> bool:
    value = value.tolist() if hasattr(value, "tolist") else value
    return (
        isinstance(value, list | tuple) and bool(value) and None not in map(to_finite_float, value)
    )


@cache
def _find_intended_key(name: str) -> str | None:
    """Return `token_rewards` or `turn_rewards` if the key `name` looks like a misspelling of it.

    Otherwise the list of numbers under `name` may be for debugging, so warn once and return None.
    """
    if nearest := difflib.get_close_matches(name, _DENSE_KEYS, n=1, cutoff=0.8):
        return nearest[0]
    log.warning(
        "A reward's result has a list of numbers under `%s`, which is neither trained on nor "
        "recorded. Did you mean `token_rewards` or `turn_rewards`?",
        name,
    )
    return None


def _read_dense_rewards(key: str, given: Any, turn_lengths: Sequence[int]) -> list[float]:
    """Return `token_rewards` or `turn_rewards` as per-token rewards, or raise `ValueError`."""
    given = given.tolist() if hasattr(given, "tolist") else given
    is_list = isinstance(given, list | tuple)
    rewards = [x for x in map(to_finite_float, given) if x is not None] if is_list else []
    if not is_list or len(rewards) < len(given):
        raise ValueError(f"{given!r:.60} as `{key}`, not a list of finite numbers")
    if not turn_lengths:  # The response is text from a file, so only the total is used.
        return rewards
    per_turn = key == "turn_rewards"
    if len(rewards) != (expected := len(turn_lengths) if per_turn else sum(turn_lengths)):
        unit = "reply of the model" if per_turn else "sampled token, including the end token"
        raise ValueError(f"{len(rewards)} `{key}`, not {expected}: one for each {unit}")
    return place_on_turn_ends(rewards, turn_lengths) if per_turn else rewards


def _extracted_answer(entries: Mapping[Any, Any]) -> str | None:
    """Return a result's `extracted` entry as text, for `Grade.extracted`.

    An entry of True says that an answer was found but not which one, so it gives None, like a
    missing entry.
    """
    if (given := entries.get("extracted", True)) is True:
        return None
    return "" if given is None or given is False else str(given).strip()
