"""A fork server for reasoning-gym's scorers, several of which evaluate the answer as Python."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from burnish.sandbox.inside.forking import serve


def main(**settings: Any) -> None:
    """Serve calls to the scorers, by task name."""
    serve(_load_scorer, **settings)


def _load_scorer(task: str) -> Callable[[str, dict[str, Any]], float]:
    import reasoning_gym

    scorer = reasoning_gym.get_score_answer_fn(task)
    # Score one of the library's own examples, so that each child does not repeat lazy imports.
    with suppress(Exception):
        example = reasoning_gym.create_dataset(task, size=1, seed=0)[0]
        scorer(example["answer"], example)
    return lambda answer, entry: float(scorer(answer, entry))
