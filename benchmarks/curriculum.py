"""Count the generated tokens that each way of sampling needs to reach a held-out score.

    python -m benchmarks.curriculum

The training set has four kinds of question in equal parts. One is that of the recipe `reasoning`,
and three are far too hard for the model. The held-out tasks come from that recipe.
The runs are kept in `--dir`, so the same command resumes them.
"""

import argparse
import math
import re
from pathlib import Path
from typing import Any

import burnish
from benchmarks.learning import SEEDS
from burnish.data.generated import generate_rows

_CURRICULUM = {"task_sampler": {"name": "curriculum", "options": {"group_by": "kind"}}}
_SCREENING = {"rollout.screening_samples": 3}
METHODS: dict[str, dict[str, Any]] = {
    "uniform": {},
    "curriculum": _CURRICULUM,
    "ungrouped": {"task_sampler": "curriculum"},
    "screening": _SCREENING,
    "both": _CURRICULUM | _SCREENING,
}


def make_mixed_rows() -> list[dict[str, Any]]:
    """Return the recipe's training tasks, with three in four of the questions replaced."""
    rows = []
    for index, row in enumerate(generate_rows("builtin:compare-train", {}, "data.train")):
        *examples, last = row["prompt"]
        listed = last["content"].split(": ")[1]
        numbers = list(map(int, re.findall(r"\d+", listed)))
        kind, question, answer = [
            ("compare", last["content"], row["answer"]),
            ("square", f"What is {100 + numbers[0]} squared?", (100 + numbers[0]) ** 2),
            ("sum", f"What is the sum: {listed}", sum(numbers)),
            ("product", f"What is {numbers[0]} * {numbers[1]}?", math.prod(numbers[:2])),
        ][index // 2 % 4]
        prompt = [*examples, {"role": "user", "content": question}]
        rows.append({"prompt": prompt, "answer": str(answer), "kind": kind})
    return rows


def train_to_target(method: str, seed: int, options: argparse.Namespace) -> burnish.Run:
    """Train at a constant learning rate, until an evaluation reaches the target."""
    target = options.target

    def stop_at_target(step: int, metrics: dict[str, float], stop: Any) -> None:
        if step > 0 and metrics["val/reward"] >= target:
            stop()

    held_out = generate_rows("builtin:compare-test", {}, "data.val")[: options.held_out]
    return burnish.train(
        "reasoning",
        data={"train": make_mixed_rows(), "val": held_out},
        rollout={"prompts_per_step": options.prompts},
        train={
            "steps": options.steps,
            "schedule": "constant",
            "min_lr_ratio": 0,
            "eval_every": options.eval_every,
            "keep_best": 0,
        },
        callbacks={"on_evaluate": stop_at_target},
        run={"seed": seed, "dir": options.dir / f"{method}-{options.prompts}-{seed}"},
        **METHODS[method],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--prompts", type=int, default=4, help="the number of tasks in a step")
    parser.add_argument("--target", type=float, default=0.65)
    parser.add_argument("--held-out", type=int, default=100, help="the number of held-out tasks")
    parser.add_argument("--eval-every", type=int, default=4)
    parser.add_argument("--steps", type=int, default=120, help="give up after this many")
    parser.add_argument("--dir", type=Path, default=Path("runs/curriculum"))
    options = parser.parse_args()
    print("| Method | Seed | Held-out before | After | Steps | Flat groups | Tokens | Reached |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    for seed in options.seeds:
        for method in options.methods:
            first, *steps = train_to_target(method, seed, options).metrics
            flat = sum(metrics["reward/flat_groups"] for metrics in steps) / len(steps)
            tokens = sum(metrics["tokens/generated"] for metrics in steps)
            scores = f"{first['val/reward']:.0%} | {steps[-1]['val/reward']:.0%}"
            cells = f"{method} | {seed} | {scores} | {len(steps)} | {flat:.0%} | {tokens:,.0f}"
            is_reached = steps[-1]["val/reward"] >= options.target
            print(f"| {cells} | {'Yes' if is_reached else 'No'} |", flush=True)


if __name__ == "__main__":
    main()
