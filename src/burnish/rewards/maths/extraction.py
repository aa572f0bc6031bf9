"""The final answer that a response commits to."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from burnish.rewards.maths import prose
from burnish.rewards.maths.comparing import LONGEST_ANSWER, quantity
from burnish.rewards.maths.latex import bare, closing_brace, respell, unworded

_MARKER = re.compile(
    r"(?=[\\<#a\u7b54])"  # only for speed
    r"(?:(?P<box>\\(?:boxed|fbox|framebox)(?![a-z])\s*)"
    r"|(?P<tag><answer>)|(?P<hashes>(?<!#)####(?!#))"
    r"|\banswers?\**(?: to (?:the|this|your) \w+)?"
    r"(?: ?[:=]| (?:is|are|(?:should|must|would|will) be)\b)"
    r"|(?-i:^A:)|\u7b54\u6848[\u662f\u4e3a:])",
    re.IGNORECASE | re.MULTILINE,
)
_HEADING = re.compile(r" *(?:\**\d+[.)] +\**[^\W\d]|\**[^\W\d_]{2})")
_ONLY_LINKS = re.compile(
    r"(?:[\W_]|\\[a-z]+|\b(?:or|and|also|maybe|perhaps|possibly|the|it|is|\w"
    r"|(?:option|guess|candidate|possibility) \w+)\b)*",
    re.IGNORECASE,
)
_GUESSING = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|might|could|may|also|alternatively|another|guess|either)\b"
    r"[^.\n]*$",
    re.IGNORECASE,
)
_SUPPOSED = re.compile(r"\b(?:if|suppose|assume|assuming|whether)(?: that)? (?:the|our|my) $", re.I)
_BEFORE_A_PART = re.compile(r"(?:(?<![\w-])-|[\^/]\{?|\\(?:frac|sqrt)\{|\}\{)$")
_AFTER_A_PART = re.compile(r"\^(?!\\circ)|/\d| ?\\(?:sqrt|pi)\b")
_MOST_MARKERS = 200


class Claim(NamedTuple):
    """Something marked as the answer. Its text is None if the mark was left unfinished."""

    text: str | None
    start: int
    end: int
    closed: bool
    """Whether it is known to be whole, even in a response that was cut off."""


def final_answer(text: str, cut_off: bool, numeric: bool) -> str | None:
    """`text` is what follows the thinking. `numeric` says that a plain number is expected."""
    text = respell(text)
    claims = [c for c in _claims(text, numeric) if c.closed or not cut_off]
    if claims:
        return _last_claim(text, claims)
    return None if cut_off else _unmarked(text, numeric)


def marked_answer(solution: str) -> str | None:
    """Of a reference, which is taken at its word."""
    text = respell(solution)
    claims = [claim for claim in _claims(text, numeric=False) if claim.text]
    if not claims:
        return None
    return _last_claim(text[: claims[-1].end], claims) or claims[-1].text


def _claims(text: str, numeric: bool) -> Iterator[Claim]:
    place = 0
    for _ in range(_MOST_MARKERS):
        marker = _MARKER.search(text, place)
        if marker is None:
            return
        place = marker.end()
        claim: Claim | None
        if marker["box"]:
            claim = _box(text, marker)
        elif marker["tag"]:
            claim = _tag(text, marker, numeric)
        else:
            claim = _phrase(text, marker, numeric)
        if claim:
            place = claim.end
            yield claim
    yield Claim(None, place, len(text), closed=True)


def _box(text: str, marker: re.Match[str]) -> Claim | None:
    """None for an empty one, which only echoes the prompt."""
    start = marker.end()
    if text.startswith("{", start) and (end := closing_brace(text, start + 1)):
        inside, before = text[start + 1 : end], text[max(0, marker.start() - 8) : marker.start()]
        part = _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(text, end + 1)
        claim = Claim(None if part else inside, marker.start(), end + 1, closed=True)
        return claim if inside.strip() else None
    if braceless := re.compile(r"-?[\d.]*\d(?=\$|\.?\s|\.?$)").match(text, start):
        return Claim(braceless[0], marker.start(), braceless.end(), closed=False)
    return Claim(None, marker.start(), len(text), closed=True)


def _tag(text: str, marker: re.Match[str], numeric: bool) -> Claim:
    end = text.find("</answer>", marker.end())
    if end < 0:
        return Claim(None, marker.start(), len(text), closed=True)
    inside = text[marker.end() : end].replace("<answer>", "")
    found = final_answer(f"Answer: {inside}", cut_off=False, numeric=numeric)
    return Claim(found, marker.start(), end + len("</answer>"), closed=True)


def _phrase(text: str, marker: re.Match[str], numeric: bool) -> Claim | None:
    """None where the marker introduces no answer: a heading, or "the answer is correct"."""
    titled = marker["hashes"] and _HEADING.match(text, marker.end())
    if titled and (numeric or "\n" in text[marker.end() :].strip()):
        return None
    found = prose.opening_answer(text, marker.end())
    if found is None or _MARKER.search(found[0]):
        return None
    answer, end = found
    if _SUPPOSED.search(text[max(0, marker.start() - 30) : marker.start()]):
        return None
    if not marker["hashes"] and prose.is_working(text, marker.end(), end):
        return None
    closed = "\n" in text[end : end + 3] or text[end:].startswith(". ")
    wordy = re.match(r"[^\W\d_]{2,}\b(?! ?[=(])", answer)
    if wordy and re.match(r"not\b|wrong|incorrect", answer):
        return Claim(None, marker.start(), end, closed)
    if wordy and (numeric or re.match(r"correct|right|the |as |in |given|shown", answer)):
        return None
    return Claim(answer, marker.start(), end, closed)


def _last_claim(text: str, claims: list[Claim]) -> str | None:
    """Claims side by side are one answer, a list. A later one otherwise replaces an earlier."""
    last = claims[-1]
    if last.text is None or prose.is_doubted(text, last.start, last.end):
        return None
    listed = {normal_form(last.text): last.text}
    for later, earlier in pairwise(reversed(claims)):
        between = text[earlier.end : later.start]
        if earlier.text is None:
            break
        if len(between) < 80 and _ONLY_LINKS.fullmatch(between):
            listed.setdefault(normal_form(earlier.text), earlier.text)
        elif normal_form(earlier.text) not in listed and _GUESSING.search(between[-200:]):
            return None
        else:
            break
    return ", ".join(reversed(listed.values()))


def normal_form(answer: str) -> str:
    """Equal for one answer that is stated twice. A number is a fraction in its lowest terms."""
    text = bare(answer[:LONGEST_ANSWER])
    number = quantity(text.rpartition("=")[2].strip())
    return str(number.value) if number else unworded(text).replace(" ", "")


def _unmarked(text: str, numeric: bool) -> str | None:
    formula = prose.closing_formula(text) if "$" in text or "\\" in text else None
    if not numeric:
        return formula or prose.closing_phrase(text)
    return prose.closing_number(text)
