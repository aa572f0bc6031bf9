"""Measure how the built-in engine copes with slow tools, high limits and many episodes.

    python -m benchmarks.engine [--only waiting limit episodes lag]

Each figure is a ratio of times from this run, on a small model with random weights. Run it on a
quiet machine.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

import burnish
from benchmarks import shapes
from benchmarks.environments import WaitOnceEnv
from benchmarks.tables import Comparison, print_comparisons
from benchmarks.workloads import LEARNING_RATE, hash_reward
from burnish.types import Metrics

_SHAPE = "small"
_LENGTHS = shapes.ResponseLengths(mean=16)
_PROMPT_TOKENS = 32
_GROUP_SIZE = 4
_TURNS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=_BENCHMARKS, default=list(_BENCHMARKS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as model:
        shapes.save_with_lengths(_SHAPE, _LENGTHS, Path(model))
        print_comparisons(row for name in options.only for row in _BENCHMARKS[name](model))


def _waiting(model: str) -> Iterator[Comparison]:
    """16 episodes each wait once, in different turns. Their waits should overlap."""
    seconds = 3.0
    steps = _train(model, episodes=16, steps=3, **_environment(seconds))[1:]
    title = "Seconds of {}, against the longest episode's own wait"
    yield title.format("waiting for environments"), _mean(steps, "time/env_wait"), seconds
    yield title.format("the whole rollout"), _mean(steps, "time/rollout"), seconds


def _limit(model: str) -> Iterator[Comparison]:
    """Sample short responses with a cache that would hold only three at the higher limit."""

    def milliseconds_per_token(limit: int) -> float:
        settings = {"rollout.max_new_tokens": limit, "rollout.cache_tokens": 16384}
        steps = _train(model, episodes=64, steps=6, reward=hash_reward, **settings)[1:]
        return 1000 * _mean(steps, "time/rollout") / _mean(steps, "tokens/generated")

    title = "Milliseconds of rollout per token, `max_new_tokens=4096` against 256"
    yield title, milliseconds_per_token(4096), milliseconds_per_token(256)


def _episodes(model: str) -> Iterator[Comparison]:
    """Run ten times as many episodes at once. They never wait, which would hide the cost."""
    few, many = 32, 320
    settings = _environment(seconds=0) | {"env.concurrency": many}
    base = _train(model, episodes=few, steps=5, **settings)[1:]
    scaled = _train(model, episodes=many, steps=2, **settings)[1:]
    for name, metric in (("rollout", "time/rollout"), ("whole step", "time/step")):
        title = f"Seconds of the {name}, {many} concurrent episodes against {few}"
        yield title, _mean(scaled, metric), _mean(base, metric)


def _lag(model: str) -> Iterator[Comparison]:
    """Train on a slow environment, with and without asynchronous rollouts."""

    def steps_per_minute(max_lag: int) -> float:
        # Steps tend to finish in bursts of all that are in flight, so only whole bursts are timed.
        # The first fills the pipeline, and the last runs with no later steps beside it.
        in_flight = max_lag + 1
        settings = _environment(seconds=3) | {"rollout.max_lag": max_lag}
        steps = _train(model, episodes=8, steps=5 * in_flight, **settings)
        return 60 / _mean(steps[in_flight:-in_flight], "time/step")

    title = "Steps a minute with slow environments, `max_lag=2` against 0"
    yield title, steps_per_minute(2), steps_per_minute(0)


def _environment(seconds: float) -> dict[str, Any]:
    return {"env": {"name": WaitOnceEnv, "options": {"turns": _TURNS, "seconds": seconds}}}


def _train(model: str, episodes: int, steps: int, **settings: Any) -> list[Metrics]:
    """Train on random prompts with `episodes` responses a step, and return each step's metrics."""
    prompts_per_step = episodes // _GROUP_SIZE
    prompts = shapes.random_prompts(_SHAPE, steps * prompts_per_step, _PROMPT_TOKENS)
    rows = [{"prompt": prompt, "slow_turn": n % _TURNS} for n, prompt in enumerate(prompts)]
    with tempfile.TemporaryDirectory() as folder:
        run = burnish.train(
            model=model,
            data={"train": rows, "shuffle": False, "val_fraction": 0},
            rollout={"prompts_per_step": prompts_per_step, "samples_per_prompt": _GROUP_SIZE},
            train={"steps": steps, "lr": LEARNING_RATE, "save_every": 0},
            run={"dir": Path(folder, "run"), "device": "cpu"},
            **settings,
        )
        return run.metrics[1:]


def _mean(steps: list[Metrics], name: str) -> float:
    return fmean(step[name] for step in steps)


_BENCHMARKS = {"waiting": _waiting, "limit": _limit, "episodes": _episodes, "lag": _lag}

if __name__ == "__main__":
    main()
