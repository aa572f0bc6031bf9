"""Measure what the endpoint costs an agent, and what the prefix tree saves one that forks.

    python -m benchmarks.agents [--only endpoint forks]

Each figure is a ratio of times from this run, with SmolLM2-135M-Instruct. Run it on a quiet
machine.
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

from openai import OpenAI

import burnish
from benchmarks.tables import Comparison, print_comparisons
from benchmarks.workloads import LEARNING_RATE, MODEL, hash_reward
from burnish.agents.call_tree import CallTree
from burnish.learner import scorer
from burnish.types import Metrics

_FOLLOW_UPS = ("Which numbers did you use? Be brief.", "Now give only the result.")
_HISTORY = "".join(f"Step {n}: I opened file {n * 37 % 101}, and it was fine. " for n in range(60))
"""About 1,000 tokens."""
_FORKS = 4
_CLIENT = OpenAI(api_key="set for each episode")
_episode_numbers = count()


class FollowUpEnv(burnish.Env):
    """Asks two more questions about the answer."""

    def __init__(self) -> None:
        self._questions = list(_FOLLOW_UPS)

    def step(self, response: str) -> burnish.Step:
        if not self._questions:
            return burnish.Step(reward=hash_reward(response), done=True)
        return burnish.Step(self._questions.pop(0), reward=hash_reward(response))


def follow_up_agent(base_url: str, api_key: str, prompt: str, new_client: bool) -> float:
    """Play `FollowUpEnv` through the endpoint. Like it, stop at a reply that is cut off."""
    client = (OpenAI if new_client else _CLIENT.with_options)(base_url=base_url, api_key=api_key)
    messages: list[Any] = []
    reward = 0.0
    for question in (prompt, *_FOLLOW_UPS):
        messages.append({"role": "user", "content": question})
        (choice,) = client.chat.completions.create(model=MODEL, messages=messages).choices
        messages.append(choice.message)
        reward += hash_reward(choice.message.content or "")
        if choice.finish_reason == "length":
            break
    return reward


def forking_agent(base_url: str, api_key: str, prompt: str) -> float:
    """Get one reply to a long history that no other episode has, and go on from it four ways."""
    completions = _CLIENT.with_options(base_url=base_url, api_key=api_key).chat.completions

    def ask(messages: list[Any], text: str) -> list[Any]:
        messages = [*messages, {"role": "user", "content": text}]
        return [*messages, completions.create(model=MODEL, messages=messages).choices[0].message]

    history = ask([], f"Log {next(_episode_numbers)}. {_HISTORY}{prompt}")
    forks = [ask(history, f"Try approach {n}.") for n in range(_FORKS)]
    return hash_reward("".join(fork[-1].content or "" for fork in forks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=_BENCHMARKS, default=list(_BENCHMARKS))
    print_comparisons(row for name in parser.parse_args().only for row in _BENCHMARKS[name]())


def _endpoint() -> Iterator[Comparison]:
    """Time whole steps for each generated token, since the two sample different tokens."""

    def milliseconds_per_token(**settings: Any) -> float:
        rollout = {"prompts_per_step": 4, "samples_per_prompt": 8, "max_new_tokens": 48}
        steps = _train(steps=4, rollout=rollout, **settings)
        return 1000 * _total(steps, "time/step") / _total(steps, "tokens/generated")

    baseline = milliseconds_per_token(env=FollowUpEnv)
    for new_client, kind in ((False, "one client"), (True, "a new client in each episode")):
        agent = {"name": follow_up_agent, "options": {"new_client": new_client}}
        title = f"Milliseconds of a step per token, an agent with {kind} against the same `Env`"
        yield title, milliseconds_per_token(agent=agent), baseline


def _forks() -> Iterator[Comparison]:
    """Time the update without reusing the rollout's activations, which only the tree could do."""

    def update_seconds() -> float:
        rollout = {"prompts_per_step": 1, "samples_per_prompt": 2, "max_new_tokens": 24}
        steps = _train(steps=1, agent=forking_agent, rollout=rollout | {"reuse_tokens": 0})
        return _total(steps, "time/update")

    as_tree, pack, split = update_seconds(), scorer.pack, scorer.split
    with ExitStack() as stack:
        for owner, name, replacement in (
            (CallTree, "trajectories", lambda tree: [x.trajectory for x in tree.replies]),
            (scorer, "pack", lambda trajectories, *_: pack(trajectories, share=False)),
            (scorer, "split", lambda units, budget, *_: split(units, budget, share=False)),
        ):
            stack.enter_context(patch.object(owner, name, replacement))
        title = "Seconds of the update, each call as its own sequence against the prefix tree"
        yield title, update_seconds(), as_tree


def _train(steps: int, **settings: Any) -> list[Metrics]:
    """Train on the quick start's problems, and return the metrics of the steps after a warm-up."""
    data = {"train": "builtin:arithmetic-train", "val_fraction": 0}
    with tempfile.TemporaryDirectory() as folder:
        run = burnish.train(
            model=MODEL,
            data=data | {"prompt_template": "{prompt} Answer in one short sentence."},
            train={"steps": 1 + steps, "lr": LEARNING_RATE, "save_every": 0},
            run={"dir": Path(folder, "run"), "device": "cpu"},
            **settings,
        )
        return run.metrics[2:]


def _total(steps: list[Metrics], name: str) -> float:
    return sum(step[name] for step in steps)


_BENCHMARKS = {"endpoint": _endpoint, "forks": _forks}

if __name__ == "__main__":
    main()
