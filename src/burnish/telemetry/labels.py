"""The label under which a run's evaluation figures are shown."""

from burnish.types import Metrics


def evaluation_label(*records: Metrics) -> str:
    """Return "held-out", or "training" if any task of these evaluations is also trained on."""
    return "training" if any(record.get("val/trained_on") for record in records) else "held-out"
