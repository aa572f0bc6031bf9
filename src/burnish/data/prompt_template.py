"""Finds and fills the `{name}` fields of `data.prompt_template`."""

import re
from collections.abc import Callable
from typing import Any

from burnish.chat.literals import to_text
from burnish.data.columns import Column, ColumnFinder
from burnish.errors import UserError, did_you_mean

_FIELD = re.compile(r"\{\{([\w. ]*)\}\}|(\\[a-zA-Z]+|[\^_])?\{([^\W\d][\w. ]*)(:letters)?\}")


def template_fields(template: str) -> list[str]:
    """Return the names of the fields that a prompt template uses."""
    names: list[str] = []
    fill_template(template, lambda name, _: names.append(name))
    return names


def find_latex_fields(template: str, columns: ColumnFinder) -> list[Column]:
    """Return the columns whose `{name}` in a template is read as LaTeX, and so is not filled in."""
    names = (match[3] for match in _FIELD.finditer(template) if match[2])
    return [(name,) for name in names if name in columns.names and name not in columns.skipped]


def template_column(
    name: str, columns: ColumnFinder, prompt: Column | None, answer: Column | None
) -> Column:
    key = "data.prompt_template"
    column = prompt if name == "prompt" and prompt else columns.find(name, key)
    advice = f"For the text itself, write {{{{{name}}}}}."
    if column is None:
        hint = did_you_mean(name, columns.names)
        raise UserError(f"`{key}`: {columns.path} has no column `{name}`. {hint} {advice}")
    if column == answer:
        raise UserError(f"`{key}`: {{{name}}} would show the model the answer. {advice}")
    return column


def fill_template(template: str, value_of: Callable[[str, bool], Any]) -> str:
    r"""Replace each `{name}` in a prompt template with `value_of(name, has_letters)`.

    `{{name}}` gives a literal `{name}`, and LaTeX arguments such as `\boxed{x}` are left alone. A
    list becomes one item per line, labeled "A. ", "B. " and so on with `{name:letters}`.
    """

    def replacement(match: re.Match[str]) -> str:
        escaped, command, name, letters = match.groups()
        if escaped is not None:
            return f"{{{escaped}}}"
        if command and command != r"\n":
            return match[0]
        value = value_of(name, bool(letters))
        if isinstance(value, list):
            labels = (f"{chr(ord('A') + n)}. " if letters else "" for n in range(len(value)))
            value = "\n".join(f"{label}{item}" for label, item in zip(labels, value, strict=True))
        elif isinstance(value, dict):
            value = to_text(value)
        return f"{command or ''}{value}"

    return _FIELD.sub(replacement, template)
