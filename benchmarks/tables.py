"""Prints the table of a benchmark whose figures are ratios."""

from collections.abc import Iterable

Comparison = tuple[str, float, float]
"""What is compared, the figure, and its baseline."""


def print_comparisons(comparisons: Iterable[Comparison]) -> None:
    """Print a Markdown table, each row as soon as it has been measured."""
    print("| Measurement | Figure | Baseline | Ratio |\n|---|---|---|---|", flush=True)
    for title, figure, baseline in comparisons:
        print(f"| {title} | {figure:.3g} | {baseline:.3g} | {figure / baseline:.2f}x |", flush=True)
