"""Detecting rows of different sources that have the same prompt, to keep held-out data clean."""

import re
import unicodedata
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.chat.image_parts import IMAGE_MARK
from burnish.chat.literals import is_blank
from burnish.data.columns import takes_column
from burnish.data.prompts import Tools
from burnish.plugins.calling import to_argument_name
from burnish.types import Message, Prompt, as_messages

_SYSTEM_ROLES = ("system", "developer")
_ASCII_SPACES = "\n\t\r\v\f"
_PLAIN_FORMS = {
    **dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff", ""),
    **dict.fromkeys("\u0085\u2028\u2029", "\n"),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"),
}
# NFKC is applied only to spaces, the micro sign, the ellipsis, ligatures and width variants. On
# whole texts it would also turn the superscript in a power of 2 into an ordinary digit.
_TYPOGRAPHY = re.compile(
    f"[{''.join(_PLAIN_FORMS)}\u00a0\u00b5\u2000-\u200a\u2026\u202f\u205f\u3000"
    "\ufb00-\ufdff\ufe70-\ufefc\uff01-\uffee]"
)
_INDENTATION = re.compile(r"\n( *)(?=\S)")


def with_system_and_tools(prompt: Prompt, system: str | None, tools: Tools) -> Prompt:
    """Prepend `system` and `tools` to a prompt as system messages, so that its hash covers them."""
    texts = [text for text in (system, tools and _canonical(list(tools))) if text]
    context = [Message(role="system", content=text) for text in texts]
    return [*context, *as_messages(prompt)] if context else prompt


def normalize_text(text: str) -> str:
    """Remove the differences in spacing and typography that seldom change what a text asks.

    Case, punctuation, superscripts and the nesting of indented lines can change it, so they stay.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", _TYPOGRAPHY.sub(_plain_form, text))
    text = text.strip()
    if "\n" in text and ("\n  " in text or "\n\t" in text):
        text = _mark_nesting(text.replace("\t", "    "))
    for space in _ASCII_SPACES:
        if space in text:
            text = text.replace(space, " ")
    while "  " in text:
        text = text.replace("  ", " ")
    return text


def _plain_form(match: re.Match[str]) -> str:
    return _PLAIN_FORMS.get(match[0], unicodedata.normalize("NFKC", match[0]))


def _mark_nesting(text: str) -> str:
    """Replace each line's indentation by one NUL for each level, whatever a level's width."""
    widths = sorted({len(match[1]) // 2 for match in _INDENTATION.finditer(text)})
    marks = {width: " " + "\0" * level for level, width in enumerate(widths)}
    return _INDENTATION.sub(lambda match: marks[len(match[1]) // 2], text)


class PromptIndex:
    """The hashes of one source's normalized prompts, for finding rows that another source has too.

    Each entry has a row's number, the hash of its conversation and the hash of its context: the
    system message, the tools, and any columns that an environment receives. A context of 0 means
    none. A row may have several entries, such as its prompt with and without a template.

    An SFT row with several assistant turns has an entry for the conversation before each turn. A
    training row is compared by all of these entries, and a held-out row only by the last.

    Python's `hash` differs between processes, so the hashes must not be saved or used to order
    tasks.
    """

    def __init__(self, has_env: bool = False, env_columns: Collection[str] | None = None) -> None:
        """`env_columns` are the parameters of the environment's `reset`, as in `takes_column`."""
        self._has_env, self._env_columns = has_env, env_columns
        self._rows, self._conversations, self._contexts = array("I"), array("q"), array("q")
        self._is_last = array("B")

    def add(
        self,
        row: int,
        prompt: Prompt,
        answer: Any,
        columns: Mapping[str, Any],
        later_turns: Sequence[Message],
    ) -> None:
        """Add one form of a row's prompt to the index.

        `later_turns` are the messages between the prompt and the row's last trained response.
        """
        inputs = None
        if self._has_env:
            inputs = _normalize_columns({**columns, "answer": answer}, self._env_columns)
            if not inputs and not prompt:  # The environment generates its own tasks.
                inputs = _normalize_columns(columns, None)
        for conversation, context in _hash_prompts(prompt, later_turns):
            self._rows.append(row)
            self._conversations.append(conversation)
            self._contexts.append(hash((context, inputs)) if inputs else context)
            self._is_last.append(False)
        self._is_last[-1] = True

    def shared_rows(
        self, other: "PromptIndex", other_rows: NDArray[Any], *, held_out: bool
    ) -> NDArray[np.uint32]:
        """Return the numbers of the rows whose prompt is also in `other_rows` of `other`.

        If `held_out` is true, this index has the held-out rows and `other` has the training rows.
        Otherwise the roles are reversed.

        Contexts are compared only if both rows have one, and only if there is an environment or the
        contexts vary within either source. A system message that all rows of a source share is an
        instruction, not a part of the task.
        """
        ours, our_contexts = np.asarray(self._conversations), np.asarray(self._contexts)
        chosen = np.isin(np.asarray(other._rows), other_rows, kind="table")
        if not held_out:
            chosen &= np.asarray(other._is_last, bool)
        theirs = np.asarray(other._conversations)[chosen]
        shared = _is_in(ours, theirs)
        if held_out:
            shared &= np.asarray(self._is_last, bool)
        if self._context_varies() or other._context_varies():
            their_contexts = np.asarray(other._contexts)[chosen]
            shared &= (
                (our_contexts == 0)
                | _is_in(ours, theirs[their_contexts == 0])
                | _is_in(ours ^ our_contexts, theirs ^ their_contexts)
            )
        return np.asarray(self._rows)[shared]

    def _context_varies(self) -> bool:
        contexts = np.asarray(self._contexts)
        present = contexts[contexts != 0]
        return self._has_env or bool((present != present[:1]).any())


def _hash_prompts(prompt: Prompt, later_turns: Sequence[Message]) -> list[tuple[int, int]]:
    """Return a (conversation hash, system message hash) pair for the prompt of each response.

    The responses are the assistant turns in `later_turns`, and the final response after them. Each
    hash is computed from the previous one, so the time is linear in the number of turns. A single
    user message has the same hash as a text prompt with the same text.
    """
    conversation: int | None = None
    system, hashes = 0, []
    if isinstance(prompt, str):
        conversation, prompt = hash(normalize_text(prompt)), []
    for position, message in enumerate([*prompt, *later_turns] if later_turns else prompt):
        role, text = message["role"], normalize_text(message["content"])
        if "images" in message:  # Here, `images` holds the images' digests.
            text = f"{normalize_text(text.replace(IMAGE_MARK, ' '))}\1{message['images']}"
        if role == "assistant" and position >= len(prompt):
            hashes.append((system, 0) if conversation is None else (conversation, system))
        if role not in _SYSTEM_ROLES:
            if role != "user":
                text = f"\1{role}\1{text}{_canonical(message.get('tool_calls') or '')}"
            conversation = hash(text if conversation is None else (conversation, text))
        elif text:
            system = hash((system, text) if system else text)
    hashes.append((system, 0) if conversation is None else (conversation, system))
    return hashes


def _normalize_columns(
    columns: Mapping[str, Any], names: Collection[str] | None
) -> frozenset[tuple[str, str]]:
    """Return the non-blank columns among `names` as (name, text) pairs.

    Values are compared as text, so that a seed from a CSV file equals the same seed from JSON.
    """
    return frozenset(
        (to_argument_name(name), _canonical(value))
        for name, value in columns.items()
        if takes_column(names, name) and not is_blank(value)
    )


def _canonical(value: Any) -> str:
    """Format a value as text that is the same whichever file format it was read from."""
    if isinstance(value, str):
        return normalize_text(value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, dict):  # Parquet gives each row every field that any row has
        pairs = (f"{name}: {_canonical(item)}" for name, item in value.items() if item is not None)
        return f"{{{', '.join(sorted(pairs))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_canonical, value))}]"
    return str(value)


def _is_in(values: NDArray[np.int64], others: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Compute `np.isin` without sorting `values`, which may have millions of entries."""
    if not len(others):
        return np.zeros(len(values), bool)
    others = np.sort(others)
    return others.take(np.searchsorted(others, values), mode="clip") == values
