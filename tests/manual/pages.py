"""Reads the manual's pages, and splits their code blocks into examples."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
TEXT = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_COMMAND = re.compile(r"^(?!#)(?:.*<<'END'\n(?s:.*?)^END$|(?:.*\\\n)*.+)", re.MULTILINE)
"""A command with a here-document, or a line with any continuation lines."""


class Example(NamedTuple):
    """One command of a shell block, or a whole block in another language."""

    language: str
    code: str


def page_name(path):
    """Return a page's short name, such as `README` or `guides/agents`."""
    return path.relative_to(ROOT).as_posix().removeprefix("docs/").removesuffix(".md")


def read(name):
    return next(x for x in PAGES if page_name(x) == name).read_text(encoding="utf-8")


def blocks(language, text=TEXT):
    return [code for found, code in _BLOCK.findall(text) if found == language]


def examples(text=TEXT):
    """Return the examples of a page, in order."""
    return [
        Example(language, code)
        for language, block in _BLOCK.findall(text)
        for code in (_COMMAND.findall(block) if language == "sh" else [block])
    ]
