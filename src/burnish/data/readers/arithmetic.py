"""Generates the quick start's dataset of one-step arithmetic word problems."""

import random
from itertools import product
from typing import Literal

from burnish.data.readers.rows import Row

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


def worked_rows() -> list[Row]:
    """The training problems, each with a response to learn."""
    return [
        {"question": row["question"], "completion": f"{row['expression']} = {row['answer']}"}
        for row in arithmetic_rows("train")
    ]


def arithmetic_rows(split: Literal["train", "test"]) -> list[Row]:
    """Each sum stands once, in one order: no held-out sum is trained on in any wording."""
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
