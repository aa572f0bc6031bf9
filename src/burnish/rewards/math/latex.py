"""String-level LaTeX helpers: matching braces, normalizing symbols and removing markup."""

import re

_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2013\u2012\uff0d", "-"),
        **dict.fromkeys("\u00a0\u2009\u202f~", " "),
        **{chr(0xFF10 + digit): str(digit) for digit in range(10)},
        "\u00d7": r"\times ",
        "\u00b7": r"\cdot ",
        "\u00f7": r"\div ",
        "\u00b1": r"\pm ",
        "\u2264": r"\le ",
        "\u2265": r"\ge ",
        "\u2260": r"\ne ",
        "\u2248": r"\approx ",
        "\u221e": r"\infty ",
        "\u222a": r"\cup ",
        "\u2205": r"\emptyset ",
        "\u03c0": r"\pi ",
        "\u00b0": r"^\circ ",
        "\u2032": "'",
        "\u2033": "''",
        "\u00b2": "^2",
        "\u00b3": "^3",
        "\u00bd": r"\frac{1}{2}",
        "\u2153": r"\frac{1}{3}",
        "\u2154": r"\frac{2}{3}",
        "\u00bc": r"\frac{1}{4}",
        "\u00be": r"\frac{3}{4}",
        "\uff0c": ", ",
        "\uff1a": ": ",
        "\u3002": ". ",
    }
)
_ORDINAL = r"(?:\\(?:text\w*|mathrm|mbox) *\{ *(st|nd|rd|th) *\}|(?:\\rm )?(st|nd|rd|th)\b)"
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"\{,\}|,\\!\s*", ","),
        (r"(?<=\d)\\[,;: ](?=\d{3}(?!\d))", ","),
        (r"(?<!\\)\\!|\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle)(?![a-zA-Z])", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad\b", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac *(\d|\{[^{}]*\}) *(\d)", r"\\frac\1{\2}"),
        (r"\\frac *(\d) *(?=\{)", r"\\frac{\1}"),
        (r"\u221a(?:\(([^()]*)\)|([\d.]*\d|[a-z]))", r"\\sqrt{\1\2}"),
        (r"(?<![\\\w])sqrt\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"\^\{ *\\circ *\}|\\degree\b", r"^\\circ "),
        (rf"(?<=[\d}}])\^(?:\{{ *{_ORDINAL} *\}}|{_ORDINAL})", r"\1\2\3\4"),
        (r"(?<=[\d}])\^(?:\{ *\\prime *\\prime *\}|\{''\})", "''"),
        (r"(?<=[\d}])\^(?:\{ *\\prime *\}|\\prime\b)", "'"),
        (r"\\(?:mathrm|text)\{([ie])\}", r"\1"),
        (r"\\varnothing", r"\\emptyset"),
        (r"\\%", "%"),
    )
]
_STYLED = re.compile(r"\\(?:boxed|fbox|mathbf|boldsymbol|bm|mathit|underline)\s*\{")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mbox)\s*\{")
_MATH_DELIMITERS = re.compile(r"(?<!\\)\$|(?<!\\)\\[()\[\]]|`")


def closing_brace(text: str, start: int) -> int | None:
    """Return the index of the brace that closes the one just before `start`, or None."""
    depth = 1
    for token in _BRACE.finditer(text, start):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return token.start()
    return None


def normalize_symbols(text: str) -> str:
    """Rewrite each Unicode or LaTeX symbol in one standard form, and remove spacing commands."""
    text = text.translate(_CHARACTERS) if "~" in text or not text.isascii() else text
    if any(sign in text for sign in ("\\", "^", "sqrt", "\u221a")):
        for pattern, plain in _SPELLINGS:
            text = pattern.sub(plain, text)
    return text


def strip_markup(answer: str) -> str:
    """Remove math delimiters, boxes, emphasis and the final period from a short answer."""
    text = _MATH_DELIMITERS.sub(" ", _unwrap(normalize_symbols(answer), _STYLED, ""))
    return " ".join(text.split()).strip("*_ ").removesuffix(".").strip("* ")


def unwrap_text(answer: str) -> str:
    r"""Replace each `\text{...}` or similar command with its content."""
    return " ".join(_unwrap(answer, _TEXT_COMMAND, " ").split())


def _unwrap(text: str, command: re.Pattern[str], before: str) -> str:
    while (found := command.search(text)) and (end := closing_brace(text, found.end())):
        text = text[: found.start()] + before + text[found.end() : end] + text[end + 1 :]
    return text
