"""Extracts and grades a response's final answer. A hedged or retracted answer does not count."""

import re
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from burnish.chat.thinking import after_thinking
from burnish.rewards.math import prose
from burnish.rewards.math.comparing import MAX_ANSWER_LENGTH, parse_quantity, same_answer
from burnish.rewards.math.latex import closing_brace, normalize_symbols, strip_markup, unwrap_text

ANSWER_MARKERS = (
    r"(?P<box>\\(?:boxed|fbox|framebox)(?![a-z])\s*)"
    r"|(?P<tag><answer>)|(?P<hashes>(?<!#)####(?!#))"
    r"|\banswers?\**(?: to (?:the|this|your) \w+)?"
    r"(?: ?[:=]| (?:is|are|(?:should|must|would|will) be)\b)|\u7b54\u6848[\u662f\u4e3a:]"
)
# GSM8K's solutions end with "A:". The lookahead only makes the search faster.
_MARKER = re.compile(rf"(?=[\\<#a\u7b54])(?:{ANSWER_MARKERS}|(?-i:^A:))", re.I | re.MULTILINE)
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
_SUPPOSED = re.compile(
    r"\b(?:(?:if|suppose|assume|assuming|whether)(?: that)? (?:the|our|my)|wrong|incorrect) $", re.I
)
_WORDS = re.compile(r"(?![Ss]econd\W*$)[^\W\d_]{2,}\b(?! ?[=(])")
_NOT_AN_ANSWER = re.compile(r"correct|right|the |as |in |given|shown")
_DENIAL = re.compile(r"wrong|incorrect|not (?:right|correct|\W*(?:\d|\\|[A-J]\b))")
_CHECK = re.compile(r"\b(?:check(?:ing)?\b|verif|confirm|test\w* \w+ answer)", re.IGNORECASE)
_CORRECTION = re.compile(
    r"n't|\\ne|\b(?:not|but(?! this answer)|however|actually|instead|wrong|incorrect|mistake|forgot"
    r"|missed)\b",
    re.IGNORECASE,
)
# In a paragraph that verifies the result, "the final answer is" and "Final answer:" state the
# answer again, but "check the final answer:" only introduces the verification.
_FINAL = re.compile(r"(?:final|correct) answer is|(?<!the )(?<!our )final answer", re.IGNORECASE)
# A last line such as "Check: 3(14) + 2 = 44."
_CLOSING_CHECK = re.compile(
    r"\n[ *#(-]*(?:to |let me )?(?:check|verify|verification)\**:[^\n=]*=(?:(?!\. +[a-z]).)*$", re.I
)
_BEFORE_A_PART = re.compile(r"(?:(?<![\w-])-|[\^/]\{?|\\(?:frac|sqrt)\{|\}\{)$")
_AFTER_A_PART = re.compile(r"\^(?!\\circ)|/\d| ?\\(?:sqrt|pi)\b")
_MAX_MARKERS = 200
_REFERENCE_WORD = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}")
_MAX_REFERENCE_WORDS = 8
"""A reference with more words than this, or with several words and a calculation, is a worked
solution and not a short answer."""


class Claim(NamedTuple):
    """A span that the response marks as its answer, with a box, a tag, `####` or a phrase.

    `text` is None if the span is unfinished or denies an answer.
    """

    text: str | None
    marker: re.Match[str]
    end: int
    closed: bool = True
    """Whether the claim is known to be complete, so that it counts even in a truncated response."""

    @property
    def start(self) -> int:
        return self.marker.start()

    @property
    def is_phrase(self) -> bool:
        """Whether the marker is a phrase such as "the answer is", not a box, a tag or `####`."""
        return self.marker.lastgroup is None


def is_right(response: str, answer: Any, finish: str = "stop", prompt_text: str = "") -> bool:
    """Return whether the response's final answer equals the reference `answer`."""
    return check_answer(response, answer, finish, prompt_text)[0]


def check_answer(
    response: str, answer: Any, finish: str, prompt_text: str
) -> tuple[bool, str | None]:
    """Return whether the response is correct, and the final answer that was extracted from it.

    Raises `ValueError` if `answer` is not a usable reference, which is not the response's fault.
    """
    if isinstance(answer, list) and len(answer) == 1:
        (answer,) = answer
    if isinstance(answer, list | dict | None):
        raise ValueError(f"the answer should be a number or text, not {answer!r:.60}")
    expected, numeric = _parse_reference(str(answer))
    text = after_thinking(response, prompt_text)
    given = final_answer(text, finish != "stop", numeric) if text else None
    return given is not None and same_answer(given, expected), given


@lru_cache(maxsize=4096)
def _parse_reference(answer: str) -> tuple[str, bool]:
    """Return a reference's short answer, and whether that is a plain number.

    From a worked solution, the last marked answer is extracted, even if it is hedged.
    """
    text, short = normalize_symbols(answer), answer
    if claims := [x for x in find_claims(text, truncated=False, numeric=False) if x.text]:
        short = committed_answer(text[: claims[-1].end], claims) or claims[-1].text or answer
    words = len(_REFERENCE_WORD.findall(short))
    is_prose = words > _MAX_REFERENCE_WORDS or (words > 3 and re.search(r"\d ?= ?\W*\d", short))
    if len(short) > MAX_ANSWER_LENGTH or is_prose or not strip_markup(short):
        raise ValueError(f"the answer {answer!r:.60} is not short, and marks no final answer")
    return short, any(map(str.isdigit, short)) and parse_quantity(strip_markup(short)) is not None


def final_answer(text: str, truncated: bool, numeric: bool) -> str | None:
    """Return a response's final answer, or None if it commits to none.

    `text` is the part after any thinking. `numeric` says that a plain number is expected. A
    `truncated` response counts only if it has a complete, marked answer.
    """
    text = normalize_symbols(text)
    if claims := find_claims(text, truncated, numeric):
        return committed_answer(text, claims)
    return None if truncated else _unmarked_answer(text, numeric)


def find_claims(
    text: str, truncated: bool, numeric: bool, markers: re.Pattern[str] = _MARKER
) -> list[Claim]:
    """Return the marked answers in order, leaving out remarks about an earlier answer.

    The caller must first normalize the LaTeX in `text` with `latex.normalize_symbols`.
    """
    claims: list[Claim] = []
    position = 0
    for count in range(_MAX_MARKERS + 1):
        if not (marker := markers.search(text, position)):
            break
        claim: Claim | None
        if count == _MAX_MARKERS:
            claim = Claim(None, marker, len(text))
        elif marker["box"]:
            claim = _boxed_claim(text, marker)
        elif marker["tag"]:
            claim = _tagged_claim(text, marker, numeric)
        else:
            claim = _phrase_claim(text, marker, numeric)
        if claim and not (claims and _is_remark(text, claims[-1], claim)):
            claims.append(claim)
            position = claim.end
        else:
            position = marker.end()
    return [claim for claim in claims if claim.closed or not truncated]


def _is_remark(text: str, earlier: Claim, claim: Claim) -> bool:
    """Whether `claim` only comments on the `earlier` answer, and so does not replace it.

    Only a claim that a phrase marks can be a remark. It is one if it gives no new value, or is part
    of a verification of the result, unless a correction such as "actually" comes between the two
    claims.
    """
    between = text[earlier.end : claim.marker.end()]
    if not claim.is_phrase or earlier.text is None or _CORRECTION.search(between):
        return False
    if claim.text is None:  # "The answer is not 15" rules out only 15.
        denied = re.fullmatch(
            r"\W*not (?![a-z])(\S+?),?(?: \D*)?", text[claim.marker.end() : claim.end]
        )
        return denied is not None and normal_form(denied[1]) != normal_form(earlier.text)
    if _is_description(claim) and not _is_description(earlier):
        return True
    paragraph = re.split(r"(?<![:*])\n\n", between)[-1]
    return bool(_CHECK.search(paragraph)) and not _FINAL.search(paragraph)


def _is_description(claim: Claim) -> bool:
    """Whether a claim describes the answer instead of stating it, as in "the answer is unique"."""
    words = _WORDS.match(claim.text or "")
    if not words or not claim.is_phrase or claim.marker[0].endswith(":"):
        return False
    return words[0].islower() and words[0] not in ("yes", "no", "true", "false")


def _boxed_claim(text: str, marker: re.Match[str]) -> Claim | None:
    """Read the LaTeX box at `marker` as a claim.

    Returns None for an empty box, which only repeats the prompt's instruction.
    """
    start = marker.end()
    if text.startswith("{", start) and (end := closing_brace(text, start + 1)):
        inside, before = text[start + 1 : end], text[max(0, marker.start() - 8) : marker.start()]
        part = _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(text, end + 1)
        claim = Claim(None if part else inside, marker, end + 1)
        return claim if inside.strip() else None
    if braceless := re.compile(r"-?[\d.]*\d(?=\$|\.?\s|\.?$)").match(text, start):
        return Claim(braceless[0], marker, braceless.end(), closed=False)
    return Claim(None, marker, len(text))


def _tagged_claim(text: str, marker: re.Match[str], numeric: bool) -> Claim:
    end = text.find("</answer>", marker.end())
    if end < 0:
        return Claim(None, marker, len(text))
    inside = text[marker.end() : end].replace("<answer>", "")
    found = final_answer(f"Answer: {inside}", truncated=False, numeric=numeric)
    return Claim(found, marker, end + len("</answer>"))


def _phrase_claim(text: str, marker: re.Match[str], numeric: bool) -> Claim | None:
    """Read the answer after `####` or a phrase such as "the answer is".

    Returns None if the marker introduces no answer, as in a heading or "the answer is correct".
    """
    titled = marker["hashes"] and _HEADING.match(text, marker.end())
    if titled and (numeric or "\n" in text[marker.end() :].strip()):
        return None
    found = prose.opening_answer(text, marker.end())
    if found is None or _MARKER.search(found[0]):
        return None
    answer, end = found
    supposed = _SUPPOSED.search(text[max(0, marker.start() - 30) : marker.start()])
    if supposed or (not marker["hashes"] and prose.is_intermediate_step(text, marker.end(), end)):
        return None
    closed = "\n" in text[end : end + 3] or text[end:].startswith(". ")
    if _DENIAL.match(answer):
        return Claim(None, marker, end, closed)
    if _WORDS.match(answer) and (numeric or _NOT_AN_ANSWER.match(answer)):
        return None
    return Claim(answer, marker, end, closed)


def committed_answer(text: str, claims: list[Claim]) -> str | None:
    """Return the final answer from a response's marked answers, or None if it hedges.

    Adjacent claims are joined into one list answer. Otherwise, the last claim replaces the earlier
    ones.
    """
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
    """Normalize an answer so that restatements of it are equal. Numbers become fractions."""
    text = strip_markup(answer[:MAX_ANSWER_LENGTH])
    number = parse_quantity(text.rpartition("=")[2].strip())
    return str(number.value) if number else unwrap_text(text).replace(" ", "")


def _unmarked_answer(text: str, numeric: bool) -> str | None:
    """Return the last number, formula or phrase of a response that marks no answer."""
    if (check := _CLOSING_CHECK.search(text.rstrip())) and not _CORRECTION.search(check[0]):
        text = text[: check.start()]
    return prose.closing_number(text) if numeric else prose.closing_formula_or_phrase(text)
