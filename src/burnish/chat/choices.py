"""Parses multiple-choice options, labels them with letters, and finds the correct one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from burnish.chat.literals import parse_literal
from burnish.types import Task

Choices = Mapping[str, str]
"""Maps each option's label in the data to its text, in order. A prompt may show other letters."""

_LABELED_ITEM = re.compile(r"\(?([A-Za-z]) ?[).:] *(.*)", re.DOTALL)
_MATHQA_SEPARATOR = re.compile(r" , (?=[a-z] \) )")
_MAPPING_LABELS = re.compile(r"[A-Z]*|\d+|a[a-z]*")
"""Matches a mapping's sorted and joined keys if they are option labels, such as `ABCD` or `1234`.
It does not match for `{"x": 3, "y": 4}`, which holds variables."""
_LETTER_IN_PROMPT = r"(?<!\w)(?:([A-Z]) ?[).:]|([a-z]) ?[).])[\s*]*"
_WHOLE_NUMBER = re.compile(r"(\d{1,9})(?:\.0+)?")


@dataclass(frozen=True, kw_only=True)
class MultipleChoiceTask(Task):
    """A task whose prompt shows lettered options. Its `answer` stays as the data has it."""

    answer_letter: str
    """The letter that the prompt shows for the right option."""


def parse_choices(value: Any) -> Choices:
    """Parse a cell of options, in one of the forms that `docs/reference/dataset-formats.md` lists.

    An empty list or mapping gives no options. Raises `ValueError` with a message that completes a
    sentence about the column.
    """
    if isinstance(value, str):
        value = _MATHQA_SEPARATOR.split(value) if value.startswith("a ) ") else parse_literal(value)
    labels, texts = _labels_and_texts(value)
    choices = {str(x).upper(): str(text).strip() for x, text in zip(labels, texts, strict=False)}
    is_text = all(isinstance(text, str | int | float) for text in texts)
    if not (is_text and len(texts) == len(choices) <= len(ascii_uppercase)):
        raise ValueError(f"should be a list of up to 26 choices as text, not {value!r:.80}")
    return choices


def format_choices(choices: Choices) -> str:
    """Return a line for each option, starting with "A. ", "B. " and so on."""
    lettered = zip(ascii_uppercase, choices.values(), strict=False)
    return "\n".join(f"{letter}. {text}" for letter, text in lettered)


def with_choices(question: str, choices: Choices) -> str:
    """Append the lettered options to a question, unless it already gives each one a letter."""
    if format_choices(choices) in question or _find_letters(question, choices):
        return question
    return f"{question}\n\n{format_choices(choices)}"


def find_choice(answer: Any, choices: Choices, kind: str) -> int | None:
    """Return the position of the option that `answer` names, or None if it names none.

    `kind` says how to read the answer. It is a value of `data.choice_answers`.
    """
    text, number = str(answer).strip(), whole_number(answer)
    if kind == "label":
        names, wanted = list(choices), [text.strip("().").upper(), str(number)]
    elif kind == "text":
        names, wanted = list(choices.values()), [text] if number is None else [text, str(number)]
        # The options have lost any leading labels, which the answer may still have.
        labeled = _LABELED_ITEM.fullmatch(text)
        if labeled and choices.get(labeled[1].upper()) == labeled[2]:
            wanted.append(labeled[2])
    else:
        first = int(kind.removeprefix("from_"))
        names, wanted = [str(first + n) for n in range(len(choices))], [str(number)]
    return next((names.index(name) for name in wanted if name in names), None)


def answer_letter(answer: Any, choices: Choices, kind: str, prompt: str) -> str | None:
    """Return the letter that `prompt` shows for the option that `answer` names, if it shows one."""
    if (position := find_choice(answer, choices, kind)) is None:
        return None
    if format_choices(choices) in prompt:
        return ascii_uppercase[position]
    if not (letters := _find_letters(prompt, choices)):
        return None
    # If the dataset's prompt has its own letters, an answer that is a letter refers to those.
    label = list(choices)[position]
    return label if kind == "label" and label in letters else letters[position]


def whole_number(answer: Any) -> int | None:
    """Parse an answer as a non-negative integer, or return None. It accepts pandas' 1.0 for 1."""
    found = _WHOLE_NUMBER.fullmatch(str(answer).strip())
    return int(found[1]) if found else None


def _labels_and_texts(value: Any) -> tuple[list[Any], list[Any]]:
    match value:
        case {"label": list() | None as labels, "text": list() | None as texts}:  # ARC
            return labels or [], texts or []
        case dict():
            keys = sorted((key for key in value if value[key] is not None), key=str)
            joined = "".join(map(str, keys))
            if len(joined) == len(keys) and _MAPPING_LABELS.fullmatch(joined):
                return keys, [value[key] for key in keys]
        case list() if all(isinstance(item, dict) for item in value):
            return (
                [item.get("label", item.get("key")) for item in value],
                [item.get("text", item.get("value")) for item in value],
            )
        case list():
            letters = list(ascii_uppercase[: len(value)])
            labeled = list(filter(None, (_LABELED_ITEM.fullmatch(str(item)) for item in value)))
            has_labels = [item[1].upper() for item in labeled] == letters
            return letters, [item[2] for item in labeled] if has_labels else value
    raise ValueError(f"should be a list of choices, or a mapping from letters, not {value!r:.80}")


def _find_letters(prompt: str, choices: Choices) -> list[str] | None:
    """Return the letter that comes before each option in a prompt, as in "(a) fir (b) elm".

    Returns None unless the letters are the options' labels, or A, B, C and so on, in any order.
    """
    texts = list(choices.values())
    if not all(text in prompt for text in texts):
        return None
    letters = [""] * len(texts)
    # The longest option is matched first, since a shorter one may be the start of it.
    for position in sorted(range(len(texts)), key=lambda n: -len(texts[n])):
        matches = re.finditer(rf"{_LETTER_IN_PROMPT}{re.escape(texts[position])}(?!\w)", prompt)
        found = ((match[1] or match[2]).upper() for match in matches)
        letters[position] = next((letter for letter in found if letter not in letters), "")
    return letters if set(letters) in (set(choices), set(ascii_uppercase[: len(texts)])) else None
