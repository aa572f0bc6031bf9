"""Describes the task of a stored group: its identity, its prompt, and a preview for the list."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

from burnish.chat.image_parts import IMAGE_MARK
from burnish.redaction import redact_settings, replace_known
from burnish.runs.formats import digest_json
from burnish.telemetry.console import shortened
from burnish.tools.report import JsonObject

MAX_CHARACTERS = 8000
"""The longest prompt, answer or undecoded response that the page holds in full."""
_PREVIEW_CHARACTERS = 160
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s+|\n+")


def describe_task(rows: Sequence[JsonObject], secrets: Mapping[str, str]) -> JsonObject:
    """Build the JSON of the task that a group's rows share, with the `secrets` redacted.

    In the result, `task` is a digest of the whole data row and its images, because many tasks may
    share a prompt and differ only in an image or an environment's `seed`. The digest is None if the
    table did not store the data row.
    """
    stored = json.loads(rows[0].get("task") or "{}")
    messages = [(role, replace_known(text, secrets)) for role, text in _read_messages(rows)]
    questions = [text for role, text in messages if role == "user"] or [messages[-1][1]]
    prompt = "\n".join(f"{role}: {text}" if role else text for role, text in messages)
    # A row with no prompt of its own is recognizable only by its other columns.
    columns = {} if stored.get("prompt") else redact_settings(stored.get("columns", {}))
    listed = (f"{name}: {json.dumps(x, ensure_ascii=False)}" for name, x in columns.items())
    # Prefer the images that the model saw, which may come from an environment and not the data row.
    seen: list[str] = next((row["images"] for row in rows if row.get("images")), [])
    images = seen[: prompt.count(IMAGE_MARK)] or stored.get("images", [])
    return {
        # The source is a path, which may differ between two runs of the same data.
        "task": digest_json(stored | {"source": None}) if stored else None,
        "prompt": shortened(prompt.replace(IMAGE_MARK, "[image]"), MAX_CHARACTERS),
        "answer": shortened(replace_known(rows[0]["answer"] or "", secrets), MAX_CHARACTERS),
        "columns": shortened(", ".join(listed), _PREVIEW_CHARACTERS),
        "preview": shortened(questions[-1].replace(IMAGE_MARK, ""), MAX_CHARACTERS),
        "images": list(map(str, images)),
    }


def _read_messages(rows: Sequence[JsonObject]) -> list[tuple[str, str]]:
    """Return the role and text of each message of the prompt. A text prompt has the role ""."""
    # If an environment wrote the prompt, it is stored with the rewards' input.
    inputs = (json.loads(row.get("reward_input") or "null") for row in rows)
    prompt = next((fields.get("prompt") for fields in inputs if fields), None)
    prompt = prompt or next((row["prompt"] for row in rows if row["prompt"]), "")
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        is_json = isinstance(prompt, str) and prompt.startswith('[{"')
        if isinstance(messages := json.loads(prompt) if is_json else prompt, list):
            return [(str(m["role"]), _message_text(m)) for m in messages]
    return [("", str(prompt))]


def _message_text(message: JsonObject) -> str:
    content, calls = message["content"] or "", message.get("tool_calls")
    return f"{content}{json.dumps(calls, ensure_ascii=False) if calls else ''}"


def shorten_previews(groups: Sequence[JsonObject]) -> None:
    """Shorten each group's `preview`, which is its last user message, to the question in it.

    A prompt template puts the same instructions or examples around every question. So sentences
    that many of the run's messages share are removed from the start and end of a long message.
    """
    sentences = {x["preview"]: _SENTENCE_END.split(x["preview"].strip()) for x in groups}
    counts = Counter(sentence for each in sentences.values() for sentence in set(each))
    common = {sentence for sentence, n in counts.items() if n > max(1, len(sentences) / 5)}
    for group in groups:
        kept = sentences[group["preview"]]
        if len(group["preview"]) > _PREVIEW_CHARACTERS:
            kept = _find_question(kept, common)
        group["preview"] = shortened(" ".join(kept), _PREVIEW_CHARACTERS)


def _find_question(sentences: list[str], common: set[str]) -> list[str]:
    """Strip the `common` sentences from both ends of a message, but keep its question."""
    if not (own := [n for n, sentence in enumerate(sentences) if sentence not in common]):
        return sentences
    before, kept, after = (
        sentences[: own[0]],
        sentences[own[0] : own[-1] + 1],
        sentences[own[-1] + 1 :],
    )
    if any(map(_is_question, kept)):
        return kept
    if question := next(filter(_is_question, after), None):
        return [*kept, question]
    # An earlier question may belong to a solved example, so only the adjacent sentence counts.
    if before and _is_question(before[-1]):
        return [before[-1], *kept]
    # The task may be a command, such as "Find the total."
    wider = ([*before[-1:], *kept, *after[:1]], [*kept, *after[:1]], [*before[-1:], *kept])
    return next((x for x in wider if len(" ".join(x)) <= _PREVIEW_CHARACTERS), kept)


def _is_question(sentence: str) -> bool:
    return sentence.endswith(("?", "\N{FULLWIDTH QUESTION MARK}"))
