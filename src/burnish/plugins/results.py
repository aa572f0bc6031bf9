"""Converts numbers that user code returns, which may be of any numeric type, to floats."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

from burnish.types import Metrics


def finite(value: Any) -> float | None:
    """Convert `value` to a float. Returns None if it is not a single finite number."""
    try:
        number = float(value) if isinstance(value, SupportsFloat) else math.nan
    # Arrays, tensors and huge integers raise these.
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return number if math.isfinite(number) else None


def extract_metrics(entries: Mapping[Any, Any]) -> Metrics:
    """Keep the entries that are finite numbers, as metrics."""
    numbers = {str(name): finite(entry) for name, entry in entries.items()}
    return {name: number for name, number in numbers.items() if number is not None}
