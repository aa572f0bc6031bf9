"""Formats numbers that a message compares."""


def format_distinctly(*values: float | None) -> list[str]:
    """Format values with three significant digits, or as many more as show how they differ."""
    for digits in range(3, 13):
        texts = [_format_number(value, digits) for value in values]
        if len(set(texts)) == len({_format_number(value, 12) for value in values}):
            break
    return texts


def _format_number(value: float | None, digits: int) -> str:
    if value is None:
        return "none"
    return f"{value:.0f}" if 10**digits - 1 <= abs(value) < 1e12 else f"{value:.{digits}g}"
