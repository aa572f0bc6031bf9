"""Datasets that are generated, not read: the `builtin:`, `gym:` and `verifiers:` sets."""

import random
from collections.abc import Callable, Mapping
from itertools import product
from typing import Literal

from burnish.config.env import VERIFIERS_PREFIX
from burnish.config.syntax import parse_yaml
from burnish.data.readers.rows import Row
from burnish.data.shapes import shape_rows
from burnish.data.verifiers_tasks import read_tasks
from burnish.errors import UserError, did_you_mean, first_line, import_extra

_HELD_OUT = 100
_NAMES = ("Ada", "Ben", "Chloe", "Dev", "Elena", "Farid", "Grace", "Hugo", "Ines", "Jun")
_THINGS = ("apples", "books", "coins", "marbles", "pencils", "shells", "stamps", "stickers")
_STORIES = {
    "+": (
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "There are {a} red {things} and {b} blue {things}. How many {things} are there in total?",
    ),
    "-": (
        "{name} has {a} {things} and gives away {b}. How many {things} are left?",
        "{name} had {a} {things} and lost {b} of them. How many {things} does {name} have left?",
    ),
    "*": (
        "{name} has {a} bags with {b} {things} in each. How many {things} are there in total?",
        "{name} buys {a} boxes of {b} {things} each. How many {things} does {name} buy?",
    ),
}
_BUILTIN: dict[str, Callable[[], list[Row]]] = {
    "builtin:arithmetic-train": lambda: _arithmetic_rows("train"),
    "builtin:arithmetic-test": lambda: _arithmetic_rows("test"),
    "builtin:arithmetic-worked": lambda: _worked_rows(),
    "builtin:compare-train": lambda: _comparison_rows()[200:],
    "builtin:compare-test": lambda: _comparison_rows()[:200],
    "builtin:shapes-train": lambda: shape_rows("train"),
    "builtin:shapes-test": lambda: shape_rows("test"),
    "builtin:seeds": lambda: [{"seed": seed} for seed in range(2000)],
}


def generate_rows(name: str, options: Mapping[str, str], key: str) -> list[Row]:
    """Generate the set `name`, given with its prefix. `key` is the setting that names it."""
    if name.startswith(VERIFIERS_PREFIX):
        return read_tasks(name.removeprefix(VERIFIERS_PREFIX), options, key)
    if name.startswith("gym:"):
        return _gym_rows(name.removeprefix("gym:"), options, key)
    if name not in _BUILTIN:
        raise UserError(f"`{key}`: there is no `{name}`. {did_you_mean(name, _BUILTIN)}")
    if options:
        raise UserError(f"`{key}`: {name} takes no options.")
    return _BUILTIN[name]()


def _gym_rows(name: str, options: Mapping[str, str], key: str) -> list[Row]:
    """Generate the reasoning-gym task `name`. The values of `options` are YAML."""
    gym = import_extra("reasoning_gym", "reasoning-gym", f"`{key}`: gym:{name}")
    if name not in gym.factory.DATASETS:
        hint = did_you_mean(name, gym.factory.DATASETS)
        raise UserError(f"`{key}`: reasoning-gym has no task `{name}`. {hint}")
    given = {option: parse_yaml(text, f"`{key}`") for option, text in options.items()}
    # Task n comes from the seed plus n, so nearby seeds would give the same tasks.
    defaults = {"size": 1000, "seed": 0} if key != "data.val" else {"size": 100, "seed": 10**9}
    try:
        return list(gym.create_dataset(name, **defaults | given))
    except Exception as error:
        raise UserError(f"`{key}`: cannot make gym:{name}: {first_line(error)}") from None


def _comparison_rows() -> list[Row]:
    """Return two-shot questions that ask for the largest or the smallest of six numbers."""
    rng = random.Random(0)
    examples = [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": "Which is largest: 41, 73, 28?"},
        {"role": "assistant", "content": "Answer: 73"},
        {"role": "user", "content": "Which is smallest: 60, 85, 37?"},
        {"role": "assistant", "content": "Answer: 37"},
    ]
    rows: list[Row] = []
    for word, pick in [("largest", max), ("smallest", min)] * 1100:
        numbers = rng.sample(range(10, 100), 6)
        question = f"Which is {word}: {', '.join(map(str, numbers))}?"
        prompt = [*examples, {"role": "user", "content": question}]
        rows.append({"prompt": prompt, "answer": str(pick(numbers))})
    return rows


def _worked_rows() -> list[Row]:
    """Return the arithmetic training problems, each with a worked `completion` for SFT."""
    return [
        {"question": row["question"], "completion": f"{row['expression']} = {row['answer']}"}
        for row in _arithmetic_rows("train")
    ]


def _arithmetic_rows(split: Literal["train", "test"]) -> list[Row]:
    """Return one-step word problems. No expression is repeated, so the splits share none."""
    rng = random.Random(0)
    pairs = [(a, b) for a, b in product(range(2, 21), range(2, 10)) if b <= a]
    sums = [(a, "+", b, a + b) for a, b in pairs]
    sums += [(a, "-", b, a - b) for a, b in pairs if b < a]
    sums += [(a, "*", b, a * b) for a, b in pairs if a <= 12]
    rng.shuffle(sums)

    rows = []
    for a, sign, b, result in sums:
        story = rng.choice(_STORIES[sign])
        question = story.format(name=rng.choice(_NAMES), things=rng.choice(_THINGS), a=a, b=b)
        rows.append({"question": question, "answer": str(result), "expression": f"{a} {sign} {b}"})
    return rows[:_HELD_OUT] if split == "test" else rows[_HELD_OUT:]
