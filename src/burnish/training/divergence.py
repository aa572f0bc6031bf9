"""Checks that training has not diverged, run before weights are saved or exported.

Sampling detects logits that are not finite, but nothing samples after the last update, or at all in
an offline algorithm.
"""

import math

from burnish.errors import Diverged
from burnish.training.state import TrainState
from burnish.types import Metrics, Trajectory

_MAX_WEIGHT = 2.0**64
"""A larger weight overflows float32 when squared. A norm layer then outputs finite zeros."""
_PROBE = Trajectory((1,), tuple(range(2, 10)), (0.0,) * 8, "", "", "stop", 0)


def check_weights(state: TrainState, step: int) -> None:
    """Raise `Diverged` unless the policy and any critic give finite outputs on a few tokens."""
    for name, learner in (("model", state.policy), ("critic", state.critic)):
        if not learner:
            continue
        if not (largest := learner.largest_weight()) < _MAX_WEIGHT:
            problem = f"too large for float32 arithmetic (up to {largest:.2g})"
            problem = problem if math.isfinite(largest) else "no longer finite"
            raise _divergence_error(step, f"the {name}'s weights are {problem}", name == "critic")
        if not all(column.isfinite().all() for column in learner.score([_PROBE])[0]):
            raise _divergence_error(
                step, f"the {name}'s outputs are no longer finite", name == "critic"
            )


def check_evaluation(scores: Metrics, step: int) -> None:
    """Raise `Diverged` if a trained step's held-out loss is not finite."""
    if step and not math.isfinite(scores.get("val/loss", 0.0)):
        raise _divergence_error(step, "the held-out loss is no longer finite")


def _divergence_error(step: int, problem: str, critic: bool = False) -> Diverged:
    return Diverged(
        f"Training diverged: after step {step}, {problem}. That step is not saved. Start a new "
        f"run with a lower `{'critic' if critic else 'train'}.lr`."
    )
