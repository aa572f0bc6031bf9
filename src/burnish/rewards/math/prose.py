"""Finding an answer in ordinary sentences: after "the answer is", or at the end of a response."""

import re

from burnish.rewards.math.quantities import CURRENCY, CURRENCY_CODE, DIGITS, SCALES, WORD_VALUES

_FORMULA = re.compile(
    r"\$\$([^$]{1,1000})\$\$"
    r"|(?<![\\\w])\$(?![\d,.]+ [a-zA-Z]{2}|[\d,]+[.,] )([^$\n]{1,1000})\$(?!\d)"
    r"|\\\((.{1,1000}?)\\\)|\\\[(.{1,1000}?)\\\]",
    re.DOTALL,
)
_SENTENCE_END = re.compile(r"(?<![ap]\.m)[.?](?= |$)|(?<=[a-zA-Z])!|\n")
_WORD = re.compile(r"(?<![\\\w{])(?!(?:sqrt|sin|cos|tan|log|ln|pi)\b)[^\W\d_]{2,}(?![^{}]*\})")
# Matches a word such as H2O, mp3, COVID-19 or 3D, whose digits must not be read as a number. It
# does not match 2e3, 3x4, USD5 or "is5" (a missing space), which do hold numbers.
_WORD_WITH_DIGITS = (
    rf"(?<![\\a-zA-Z0-9.])(?!(?:{CURRENCY_CODE}|is)\d|R\d\b|\d+[eEx]\d)"
    r"(?:\d*[a-zA-Z]+\d|[A-Z]{2,}-\d|[23]D\b)[a-zA-Z0-9]*(?:\.\d+)?"
)
_LIKELY_LABEL = re.compile(r"(?<=[Tt]he )\d+(?:st|nd|rd|th) [a-z]|(?<=\bR)\d(?![.,]?\d)")
_NUMBER = re.compile(
    rf"(?P<word>{_WORD_WITH_DIGITS})|(?:(?<![\w)}}])-)?(?:{CURRENCY} ?-?)?(?<![\d.])(?:"
    rf"(?:\d+ ?)?\\frac\{{-?[\d.]+\}}\{{[\d.]+\}}|(?:\d+ )?\d+ ?/ ?\d+(?![.,]?\d)"
    rf"|(?:{DIGITS})(?:[eE][-+]?\d+| ?(?:\\times|\\cdot|[x*]) ?10\^(?:\{{-?\d+\}}|-?\d+))?)"
)
_UNIT = re.compile(rf"(?: (?:{'|'.join(SCALES)})\b)* ?(?:%|\^\\circ)?", re.IGNORECASE)
_NOUN = re.compile(r" ?(\()?(?:square |cubic )?[a-zA-Z]+(?:\^\d|/[a-z]+)?(?(1)\))(?=\W*$)")
_FILLER = re.compile(
    r"(?:(?:therefore|thus|then|just|simply|exactly|indeed|equal to|option|choice|is"
    r"|actually|clearly|definitely|really)\b|[:,*\s])*",
    re.IGNORECASE,
)
_OPERATOR = r"[-+*/^<>]|\\(?:times|cdot|div|pm|mp|[lgn]eq?)\b"
_HEDGE = r"or|maybe|perhaps|possibly"
_VALUE = r"[-$*(]*(?:\d|\\(?:frac|sqrt|boxed|\())"
# The text around a value that is denied, is only part of the answer, or is one of several guesses.
_BEFORE_A_PART = re.compile(
    rf"(?:(?:\bnot|n't|\bnever|\bcannot|\bnor)(?: be| equal| equal to)?|\b(?:{_HEDGE})"
    r"|(?:more|less|greater|fewer|other) than|\bat (?:least|most)|\bnegative|\bminus|root of"
    r"|\b(?:problem|question|step|exercise)|\d ?\||\bif (?:the|our|my) answer is"
    rf"|\d[$*]*(?:[,;]? and| to|[,;]| ?x)|[\w)}}] ?(?:{_OPERATOR})"
    rf"|\\pm|!=|[<>]=?|\d:(?! ))[ $*({{]*$"
    r"|\d[ \n]+$|[\^_][{(]?$|sqrt ?[{(]?$|\}\{$|\\(?:ln|log|sin|cos|tan)[ (]*$",
    re.IGNORECASE,
)
_AFTER_A_PART = re.compile(
    rf"\^(?!\\circ)| ?\\(?:pi|sqrt|frac)|[a-z]\b|:\d|\?"
    rf"| ?(?:{_OPERATOR}) ?(?!\\circ)[\d\\(]"
    r"| (?:squared|cubed|factorial)\b",
)
_DOUBTED = re.compile(
    rf"(?:[$*\s]|\\[)\]])*(?:(?:[a-z]+ ?)?[,(]? ?(?:\b(?:{_HEDGE})[ ,]+)+"
    rf"(?:it is |it's |[a-z] ?= ?)?"
    rf"(?:{_VALUE}|more|less|fewer|so\b|(?-i:[A-J])\b)|(?:,|to|,? ?and) {_VALUE}[\d.,]*\W*$"
    r"|(?:is|was|would be|which is) (?:wrong|incorrect|not (?:right|correct|the|it))|\?"
    r"|[.,]? ?(?:no\b[,.!]|wait, (?:no|that)|that(?:'s| is) (?:wrong|incorrect|not right)))",
    re.IGNORECASE,
)
_DENIED = re.compile(
    r"(?:(?:\bnot|n't|\bcannot)(?: be| equal to)?|\\neq?|\d\$? or"
    r"|(?:(?:\bnot|n't) (?:think|believe|sure|true)|\bfalse|\bdoubt)(?: that)? the)"
    r"(?:[\s$*]|\\[(\[])*$",
    re.IGNORECASE,
)
_TAKEN_BACK = re.compile(
    r"\b(?:(?:wait|actually|hmm+|oops)\W+(?:no\b|I made (?:a mistake|an error)"
    r"|(?:that|this)(?:'s| is) (?:wrong|incorrect|not (?:right|correct)))"
    r"|(?:or|but|though) it (?:could|might|may)(?: also)? be \W*\d)",
    re.IGNORECASE,
)
# Text after a number (and perhaps its noun) which shows that the answer continues.
_GOES_ON = re.compile(
    r"(?! (?:because|since|as|for|after|in|with|when|so|if)\b)"
    r"(?: [a-z]+)?(?:(?: and)? \d+ [a-z]| and a (?:half|quarter|third)"
    r"| ?[-+*/=] ?\$?\d| at (?:most|least)"
    r"| (?:(?:less|more|fewer) than|times|minus|plus|divided by|out of|over) \$?\d)"
    r"|(?:%| percent) of \$?\d| (?:[a-z]+ths|halves|thirds|quarters)\b(?<!months)(?<!lengths)"
)
_RESULT = re.compile(r".*(?:=|\bwhich (?:is|equals|gives))")
_CIRCUMSTANCE = re.compile(
    r"(?<=[a-z*\d] )(?:in|for|per|after|over|during|within|among|across|to [a-z]+) (?:the |all )?$"
)
_BOLD = re.compile(r"\*\*([^*\n]*\d[^*\n]*)\*\*")
_NEAR = 60
_FAR = 2000
_MAX_NUMBERS = 50


def is_doubted(text: str, start: int, end: int) -> bool:
    """Return whether the text around `text[start:end]` denies it or offers another value."""
    before, after = text[max(0, start - _NEAR) : start], text[end : end + _NEAR]
    return bool(_DENIED.search(before) or _DOUBTED.match(after) or _TAKEN_BACK.search(text, end))


def opening_answer(text: str, start: int) -> tuple[str, int] | None:
    """Return the answer that follows a marker such as "the answer is", and its end index.

    `start` is the index at which the marker ends.
    """
    start = _skip(_FILLER, text, start)
    if formula := _FORMULA.match(text, start):
        end = formula.end()
        while (link := re.compile(r",? (?:and |or )?").match(text, end)) and (
            formula := _FORMULA.match(text, link.end())
        ):
            end = formula.end()
        scale = _skip(_UNIT, text, end)
        return text[start:scale], scale
    stop = _SENTENCE_END.search(text, start)
    sentence = text[start : stop.start() if stop else len(text)]
    if (spelled := sentence.lower().strip("* ")) in WORD_VALUES:
        return str(WORD_VALUES[spelled]), start + len(sentence)
    word = _WORD.search(sentence)
    head = sentence[: word.start()] if word else sentence
    if not head.strip() or re.search(r"\d:\d\d ?[ap]\.?m|\d (?:and|or) [-\d]", sentence, re.I):
        return (sentence, start + len(sentence)) if sentence.strip() else None
    end = len(head.rstrip(" ,;:(*"))
    if word and _GOES_ON.match(sentence, end):
        if result := _RESULT.match(sentence):
            return opening_answer(text, start + result.end())
        return sentence, start + len(sentence)
    if word:
        end = _skip(_NOUN, sentence, _skip(_UNIT, sentence, end))
    return sentence[:end], start + end


def closing_number(text: str) -> str | None:
    """Return the main number of the last sentence that has one.

    Returns None if that number is hedged, or is only part of an expression.
    """
    found = _NUMBER.finditer(text, max(0, text.rfind(" ", 0, -_FAR)))
    numbers = [number for number in found if not number["word"]][-_MAX_NUMBERS:]
    if not numbers:
        return None
    last = _main_number(text, numbers)
    end = _skip(_UNIT, text, last.end())
    before = re.sub(r"\*\*|__", "", text[max(0, last.start() - _NEAR) : last.start()])
    if _BEFORE_A_PART.search(before) or _AFTER_A_PART.match(text, last.end()):
        return None
    if re.search(r"(?:^|\n)\W*\d[\d.,]*\n\W*$", before) or is_doubted(text, last.start(), end):
        return None
    return text[last.start() : end]


def _main_number(text: str, numbers: list[re.Match[str]]) -> re.Match[str]:
    """Pick the answer among the numbers of the last sentence.

    If exactly one number is bold, that is the answer. If there are two and the second only gives a
    circumstance, like the 1 in "540 in 1 week", it is the first. Otherwise it is the last number.
    """
    ends = _SENTENCE_END.finditer(text, numbers[0].end(), numbers[-1].start())
    start = max((stop.end() for stop in ends), default=0)
    own = [number for number in numbers if number.start() >= start]
    # The number in "the 3rd day" or in "R5" is the answer only if its sentence has no other.
    own = [number for number in own if not _LIKELY_LABEL.match(text, number.start())] or own
    spans = [bold.span() for bold in _BOLD.finditer(text, max(start, own[0].start() - _NEAR))]
    bold = [n for n in own if any(first <= n.start() < last for first, last in spans)]
    if len(bold) == 1:
        return bold[0]
    before, after = text[start : own[-1].start()], text[own[-1].end() :]
    aside = len(own) == 2 and _CIRCUMSTANCE.search(before[-_NEAR:]) and re.match(" [a-z]{3}", after)
    return own[0] if aside else own[-1]


def is_intermediate_step(text: str, start: int, end: int) -> bool:
    """Return whether `text[start:end]` is only the first step of a solution that continues."""
    numbered = re.match(r"\W*1[.)] +\**[^\W\d]", text[start : end + 10]) and "\n" in text[start:end]
    computed = "=" in text[start:end] or re.match(r" [a-z]+ (?:are|is|were|was)\b", text[end:])
    later = _SENTENCE_END.search(text, end)
    rest = text[later.end() : end + _FAR] if later else ""
    calculates = re.search(r"\d ?= ?\$?\d", rest)
    checks = re.search(r"check|verif|confirm|indeed", rest, re.IGNORECASE)
    return bool(numbered or (computed and calculates and not checks))


def closing_formula_or_phrase(text: str) -> str:
    """Return the last formula in `text`, unless a number follows it or it is hedged.

    Otherwise, return what follows the last "is", "are", "equals" or "get", or else all of `text`.
    """
    found: list[re.Match[str] | None] = [*_FORMULA.finditer(text, max(0, len(text) - 4000))]
    before, last = [None, None, *found][-2:]
    if last is None or re.search(r"\d", text[last.end() :]) or is_doubted(text, *last.span()):
        return re.split(r"\b(?:is|are|equals|get)\b:?", text.strip())[-1]
    listed = before and re.fullmatch(r",? ?(?:and|or)? ?", text[before.end() : last.start()])
    return text[before.start() if before and listed else last.start() : last.end()]


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
