"""The final answer that a response commits to."""

import re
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
_WORDS = re.compile(r"[^\W\d_]{2,}\b(?! ?[=(])")
_DENIAL = re.compile(r"wrong|incorrect|not (?:right|correct|\W*(?:\d|\\|[A-J]\b))")
# The words that lead up to a phrase such as "the answer is" tell what it is for.
_CONCLUSION = re.compile(
    r"(?:^|\b(?:so|thus|therefore|hence|think|means))\W*(?:(?:that )?(?:the|my|our) )?$"
    r"|\b(?:final|correct|right|real|actual|true)\W*$",
    re.IGNORECASE,
)
_BACK_REFERENCE = re.compile(
    r"\b(?:(?:this|that|(?:on|about) the) |(?:check|verif|confirm|test)\w*(?: of)?(?: |\W?:[*\s]*)"
    r"(?:(?:the|our|my) )?)(?:final )?\Z",
    re.IGNORECASE,
)
_REVISION = re.compile(
    r"\b(?:but|however|actually|really|instead|wait|hmm+|oops|sorry|mistake|error|forgot|missed"
    r"|correction|wrong(?! answer)|re(?:count|comput|calculat)\w*"
    r"|or|maybe|perhaps|possibly|alternatively)\b",
    re.IGNORECASE,
)
_BEFORE_A_PART = re.compile(r"(?:(?<![\w-])-|[\^/]\{?|\\(?:frac|sqrt)\{|\}\{)$")
_AFTER_A_PART = re.compile(r"\^(?!\\circ)|/\d| ?\\(?:sqrt|pi)\b")
_MOST_MARKERS = 200


class Claim(NamedTuple):
    """Something marked as the answer. Its text is None if it is unfinished or is a denial."""

    text: str | None
    marker: re.Match[str]
    end: int
    closed: bool = True
    """Whether it is known to be whole, even in a response that was cut off."""

    @property
    def start(self) -> int:
        return self.marker.start()

    @property
    def is_phrase(self) -> bool:
        """Whether ordinary words mark it, rather than a box, a tag or `####`."""
        return self.marker.lastgroup is None


def final_answer(text: str, cut_off: bool, numeric: bool) -> str | None:
    """`text` is what follows the thinking. `numeric` says that a plain number is expected."""
    text = respell(text)
    if claims := find_claims(text, cut_off, numeric):
        return committed_answer(text, claims)
    return None if cut_off else _unmarked(text, numeric)


def marked_answer(solution: str) -> str | None:
    """Of a reference, which is taken at its word."""
    text = respell(solution)
    claims = [claim for claim in find_claims(text, cut_off=False, numeric=False) if claim.text]
    if not claims:
        return None
    return committed_answer(text[: claims[-1].end], claims) or claims[-1].text


def find_claims(text: str, cut_off: bool, numeric: bool) -> list[Claim]:
    """Return the marked answers in respelled text, without remarks about an earlier answer."""
    claims: list[Claim] = []
    place = 0
    for count in range(_MOST_MARKERS + 1):
        if not (marker := _MARKER.search(text, place)):
            break
        claim: Claim | None
        if count == _MOST_MARKERS:
            claim = Claim(None, marker, len(text))
        elif marker["box"]:
            claim = _box(text, marker)
        elif marker["tag"]:
            claim = _tag(text, marker, numeric)
        else:
            claim = _phrase(text, marker, numeric)
        if claim and not (claims and _is_remark(text, claims[-1], claim)):
            claims.append(claim)
            place = claim.end
        else:
            place = marker.end()
    return [claim for claim in claims if claim.closed or not cut_off]


def _is_remark(text: str, earlier: Claim, claim: Claim) -> bool:
    """Whether a phrase only checks or describes the earlier answer, rather than replacing it."""
    if not claim.is_phrase or claim.text is None or earlier.text is None:
        return False
    before = text[earlier.end : claim.start][-200:]
    lead = re.split(r"[.!?]\s|\n", before)[-1]
    if _BACK_REFERENCE.search(before):  # "To verify this answer: ..."
        return True
    is_description = _WORDS.match(claim.text) and not claim.marker[0].endswith(":")
    if is_description and not (earlier.is_phrase and _WORDS.match(earlier.text)):
        return not _REVISION.search(lead)  # "The answer is unique."
    is_revised = _REVISION.search(text, earlier.end, claim.end)
    return not (earlier.is_phrase or is_revised or _CONCLUSION.search(lead))


def _box(text: str, marker: re.Match[str]) -> Claim | None:
    """None for an empty one, which only echoes the prompt."""
    start = marker.end()
    if text.startswith("{", start) and (end := closing_brace(text, start + 1)):
        inside, before = text[start + 1 : end], text[max(0, marker.start() - 8) : marker.start()]
        part = _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(text, end + 1)
        claim = Claim(None if part else inside, marker, end + 1)
        return claim if inside.strip() else None
    if braceless := re.compile(r"-?[\d.]*\d(?=\$|\.?\s|\.?$)").match(text, start):
        return Claim(braceless[0], marker, braceless.end(), closed=False)
    return Claim(None, marker, len(text))


def _tag(text: str, marker: re.Match[str], numeric: bool) -> Claim:
    end = text.find("</answer>", marker.end())
    if end < 0:
        return Claim(None, marker, len(text))
    inside = text[marker.end() : end].replace("<answer>", "")
    found = final_answer(f"Answer: {inside}", cut_off=False, numeric=numeric)
    return Claim(found, marker, end + len("</answer>"))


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
    if _DENIAL.match(answer):
        return Claim(None, marker, end, closed)
    if _WORDS.match(answer) and (
        numeric or re.match(r"correct|right|the |as |in |given|shown", answer)
    ):
        return None
    return Claim(answer, marker, end, closed)


def committed_answer(text: str, claims: list[Claim]) -> str | None:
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
