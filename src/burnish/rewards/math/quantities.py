"""Parsing numbers with units, and comparing them exactly as fractions."""

import re
from fractions import Fraction
from string import ascii_lowercase
from typing import NamedTuple

DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+"
CURRENCY = r"\\?[$\u20ac\u00a3\u00a5\u20b9]"
# A lone R (rand) needs two digits after it, since R1 and R2 may be variables.
CURRENCY_CODE = r"R(?=\d[.,]?\d)|R[spM]|USD|EUR|GBP|INR|JPY|CNY|RMB|CAD|AUD|NZD|CHF|ZAR"
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6}
SCALES |= {"billion": 10**9, "trillion": 10**12}

_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty"
).split()
_ORDINAL_WORDS = (
    "zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth"
).split()
WORD_VALUES = {word: n for words in (_NUMBER_WORDS, _ORDINAL_WORDS) for n, word in enumerate(words)}
# "second" is also a unit of time, so `comparing.py` reads it as an ordinal only beside "2nd".
del WORD_VALUES["second"]

_MAX_EXPONENT = 400
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?)\ ?(?:(?:{CURRENCY}|{CURRENCY_CODE})\ ?)?(?P<late_sign>-?)
    (?: (?:(?P<whole>[0-9]+)\ ?)?
        \\frac\ ?\{{\ ?(?P<top>-?(?:{DIGITS}))\ ?\}}\ ?\{{\ ?(?P<bottom>-?(?:{DIGITS}))\ ?\}}
      | (?:(?P<whole2>[0-9]+)\ )?(?P<top2>{DIGITS})\ ?/\ ?(?P<bottom2>{DIGITS})
      | (?P<spaced>[0-9]{{1,3}}(?:\ [0-9]{{3}})+(?:\.[0-9]+)?)(?![0-9])
      | (?P<digits>{DIGITS})
        (?: [eE](?P<power>[-+]?[0-9]+)
          | \ ?(?:\\times|\\cdot|[x*])\ ?10\ ?\^\ ?(?P<power2>\{{\ ?[-+]?[0-9]+\ ?\}}|-?[0-9]+) )?
    )(?P<rest>.*)""",
    re.VERBOSE,
)
_UNIT_WORD = r"[^\W\d_]+\.?(?:\^\{?-?[123]\}?)?"
_ORDINAL_SUFFIX = re.compile(r"^ ?(?:st|nd|rd|th)\b")
# A unit in brackets, as in `23 (kg)`. With no space it needs four letters, as `2(ab)` is a product.
_BRACKETED = re.compile(r"(?: |(?=.[a-z]{4}))[(\[] ?(.+?) ?[)\]]$")
_UNIT = re.compile(rf"(?:%|\^\\circ|''?|{CURRENCY})?(?: ?/? ?{_UNIT_WORD}(?![^\W\d_])){{0,4}}")
# These words are not units: after a number, they change its value or retract it.
_NO_UNITS = frozenset(
    "or and to not no nor plus minus over divided squared cubed factorial root sqrt pi sin cos tan "
    "log ln half halves third thirds quarters fourths fifths tenths hundredths maybe perhaps "
    "possibly probably least most is wrong incorrect negative if unless sixths sevenths eighths "
    "ninths thousandths millionths impossible invalid rejected extraneous false".split()
    + _NUMBER_WORDS
)
_UNIT_NAMES = {
    "%": "percent pct",
    "deg": r"^\circ degree",
    "$": r"\$ dollar usd",
    "mm": "millimeter millimetre",
    "cm": "centimeter centimetre",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "in": "inch inche",
    "ft": "foot feet",
    "mi": "mile",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "ml": "milliliter millilitre",
    "l": "liter litre",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "/": "per",
    "^2": "square sq",
    "^3": "cubic",
}
_SHORT_NAMES = {name: short for short, names in _UNIT_NAMES.items() for name in names.split()}


class Quantity(NamedTuple):
    """An exact number, and the sorted, normalized words of its unit (empty for none)."""

    value: Fraction
    unit: tuple[str, ...]


def read_quantity(text: str, in_text_command: bool = False) -> Quantity | None:
    r"""Parse `text` as one number with an optional unit. Returns None if it is anything else.

    `in_text_command` says that its letters were inside `\text{}`, and so are a unit. Otherwise the
    x in `2x` and `2 x` is a variable.
    """
    match = _NUMBER.fullmatch(str(WORD_VALUES.get(text.lower(), text)))
    if match is None or (value := _value(match)) is None:
        return None
    rest = _BRACKETED.sub(r" \1", _ORDINAL_SUFFIX.sub("", match["rest"].rstrip()))
    if not _UNIT.fullmatch(rest.lstrip()) or not (in_text_command or _reads_as_a_unit(rest)):
        return None
    words = re.findall(r"\^\\circ|\^-?\d|[%/$]|'+|[^\W\d_]+", re.sub("[{}]", "", rest).lower())
    while words and words[0].removesuffix("s") in SCALES:
        value *= SCALES[words.pop(0).removesuffix("s")]
    if _NO_UNITS.intersection(words):
        return None
    return Quantity(value, tuple(sorted(map(_short_name, words))))


def same_quantity(given: Quantity, expected: Quantity) -> bool:
    """Compare two quantities. A unit may be omitted but not changed, and 50% equals 50 and 0.5."""
    if given.unit and expected.unit:
        # "12 red apples" are "12 apples", but 12 cm^2 are not 12 cm.
        differing = set(given.unit) ^ set(expected.unit)
        alike = set(given.unit) & set(expected.unit) and not differing & _UNIT_NAMES.keys()
        return given.value == expected.value and bool(alike)
    fractions = [q.value / 100 if q.unit == ("%",) else q.value for q in (given, expected)]
    return given.value == expected.value or fractions[0] == fractions[1]


def _reads_as_a_unit(rest: str) -> bool:
    letters = re.match(r"( ?)([a-zA-Z]+)", rest)
    if letters is None:
        return True
    space, word = letters.groups()
    if len(word) == 1:
        return bool(space) and word in "gmsL"
    known = _short_name(word.lower()) in _UNIT_NAMES or word == "mph"
    return known or (bool(space) and len(word) > 2 and not _is_product(word.lower()))


def _is_product(letters: str) -> bool:
    """Whether letters look like a product of variables, such as xyz, bca or axy, and not a word."""
    ordered = "".join(sorted(set(letters)))
    if len(ordered) == len(letters) and ordered in ascii_lowercase:
        return True
    return letters == ordered and not re.search(r".[aeiou]|s$", letters)


def _short_name(word: str) -> str:
    singular = word.removesuffix("s") if len(word) > 2 else word
    return _SHORT_NAMES.get(singular, singular)


def _value(match: re.Match[str]) -> Fraction | None:
    top = match["top"] or match["top2"] or match["spaced"] or match["digits"]
    bottom = match["bottom"] or match["bottom2"] or "1"
    numerator, denominator = (Fraction(re.sub("[, ]", "", part)) for part in (top, bottom))
    power = int((match["power"] or match["power2"] or "0").strip("{} "))
    whole = match["whole"] or match["whole2"]
    if not denominator or abs(power) > _MAX_EXPONENT or (whole and not 0 < numerator < denominator):
        return None
    if match["sign"] and match["late_sign"]:
        return None
    size = int(whole or 0) + numerator / denominator * Fraction(10) ** power
    return -size if "-" in (match["sign"], match["late_sign"]) else size
