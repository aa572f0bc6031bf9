"""Numbers from a user's code, which may be of any numeric type."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from burnish.types import Metrics


def finite(value: Any) -> float | None:
    try:
        number = float(value) if isinstance(value, SupportsFloat) else math.nan
    except (TypeError, ValueError, OverflowError, RuntimeError):  # arrays, tensors, huge integers
        return None
    return number if math.isfinite(number) else None


def numbers_in(entries: Mapping[Any, Any]) -> Metrics:
    numbers = {str(name): finite(entry) for name, entry in entries.items()}
    return {name: number for name, number in numbers.items() if number is not None}
