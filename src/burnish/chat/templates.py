"""Applying a chat template, with the date that it sees pinned for the length of a run.

Templates such as Llama 3's and SmolLM3's write `strftime_now` into the prompt. Without a pin, the
prompts would change at midnight and on a resume. The pin is process-wide because the policy's and
a reward model's templates are applied on several threads. Workers only ever receive tokens.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from string import ascii_letters
from typing import Any

from jinja2 import TemplateError

REFUSALS = (TemplateError, TypeError, ValueError)
"""What a template raises for messages that it does not accept."""
THINKING_SWITCHES = {"enable_thinking": True, "thinking": True}
"""The template variables that turn thinking mode on. DeepSeek's templates use `thinking`."""

_MACRO = """\
{% macro strftime_now(format) %}
    {% set values = VALUES %}
    {% set pieces = format.replace("%%", "%~").split("%") %}
    {{- pieces[0] -}}
    {% for piece in pieces[1:] %}
        {% set code = piece[:2] if piece[:2] in values else piece[:1] %}
        {{- values.get(code, "%" ~ code) ~ piece[code | length :] -}}
    {% endfor %}
{% endmacro %}
"""

_pinned: list[datetime] = []


@contextmanager
def pinned_date(date: str | None) -> Iterator[str]:
    """Fix the date and time that chat templates see, within this block.

    `date` is a local time in ISO format, or None for now. Yields the pinned time in ISO format.
    """
    moment = datetime.fromisoformat(date) if date else datetime.now().replace(microsecond=0)
    _pinned.append(moment)
    try:
        yield moment.isoformat()
    finally:
        _pinned.remove(moment)


def apply_template(
    tokenizer: Any, messages: Sequence[Any], generate: bool, variables: Mapping[str, Any]
) -> str:
    """Render `messages` as text, with the pinned date if there is one."""
    options = {**variables, "add_generation_prompt": generate}
    template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    if _pinned and "strftime_now" in template:
        options["chat_template"] = _strftime_macro(_pinned[-1]) + template
    return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)


@cache
def _strftime_macro(moment: datetime) -> str:
    """Return a Jinja macro that overrides `strftime_now` to format `moment`.

    A macro is needed because `transformers` has no way to pass a function to a template.
    """
    directives = (flag + letter for flag in ("", *"-_0^") for letter in ascii_letters)
    values = {directive: moment.strftime(f"%{directive}") for directive in directives}
    return _MACRO.replace("VALUES", json.dumps(values | {"~": "%"}))
