"""Time Burnish and TRL until each reaches a held-out score on the recipe `reasoning`.

    python -m benchmarks.time_to_score

Both get the recipe's tasks, batch and reward, and each of the same constant learning rates. Each
run has a new process. Its time includes imports and loading the model, but not the evaluations. A
run is given up once it is slower than the framework's best so far on that seed.
"""

import argparse
import contextlib
import math
import sys
import tempfile
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import burnish
from benchmarks.processes import in_new_process
from benchmarks.workloads import MODEL
from burnish.config.load import load_config
from burnish.data.generated import generate_rows
from burnish.rewards.math.extraction import is_right

_RECIPE = "reasoning"
_EVAL_BATCH = 25


class Stopwatch:
    """Times one run without its evaluations, and decides when the run ends."""

    def __init__(self, target: float, limit: float) -> None:
        self._target, self._limit, self._started = target, limit, time.perf_counter()
        self.step, self.score, self.seconds = 0, math.nan, math.nan

    def should_stop(self, step: int, score: float, eval_seconds: float) -> bool:
        """Record an evaluation that has just ended."""
        self._started += eval_seconds
        self.step, self.score, self.seconds = step, score, time.perf_counter() - self._started
        print(f"Step {step}: {score:.1%} after {self.seconds:.0f} s", flush=True)
        return step > 0 and (score >= self._target or self.seconds > self._limit)


def _rows(split: str, count: int | None = None) -> list[Any]:
    return generate_rows(f"builtin:compare-{split}", {}, "data")[:count]


def train_burnish(
    options: argparse.Namespace, lr: float, seed: int, folder: str, should_stop: Callable[..., bool]
) -> None:
    def on_evaluate(step: int, metrics: dict[str, float], stop: Callable[[], None]) -> None:
        if should_stop(step, metrics["val/reward"], metrics["time/eval"]):
            stop()

    burnish.train(
        _RECIPE,
        model=options.model,
        data={"val": _rows("test", options.held_out)},
        train={
            "steps": options.steps,
            "lr": lr,
            "schedule": "constant",
            "min_lr_ratio": 0,
            "eval_every": options.eval_every,
            "keep_best": 0,
        },
        callbacks={"on_evaluate": on_evaluate},
        run={"dir": folder, "seed": seed, "device": "cpu"},
    )


def train_trl(
    options: argparse.Namespace, lr: float, seed: int, folder: str, should_stop: Callable[..., bool]
) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.run_trl import COMMON_SETTINGS
    from burnish.memory.malloc import malloc_trim_disabled

    rollout = load_config(_RECIPE).rollout

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        pairs = zip(completions, answer, strict=True)
        return [float(is_right(completion[0]["content"], right)) for completion, right in pairs]

    class Evaluate(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step % options.eval_every == 0 or state.global_step == options.steps:
                started, rows = time.perf_counter(), _rows("test", options.held_out)
                score = _greedy_score(trainer, rows, rollout.max_new_tokens)
                if should_stop(state.global_step, score, time.perf_counter() - started):
                    control.should_training_stop = True

    responses = rollout.prompts_per_step * rollout.samples_per_prompt
    settings = GRPOConfig(
        output_dir=folder,
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=options.trl_micro_batch,
        gradient_accumulation_steps=responses // options.trl_micro_batch,
        num_generations=rollout.samples_per_prompt,
        max_completion_length=rollout.max_new_tokens,
        temperature=rollout.temperature,
        max_steps=options.steps,
        learning_rate=lr,
        seed=seed,
        **COMMON_SETTINGS,
    )
    tasks = Dataset.from_list(_rows("train"))
    trainer = GRPOTrainer(options.model, reward, settings, tasks, callbacks=[Evaluate()])
    with malloc_trim_disabled():  # For fairness, use the same allocator settings as Burnish.
        trainer.train()


def _greedy_score(trainer: Any, rows: list[Any], max_new_tokens: int) -> float:
    """Return the accuracy of the greedy responses of TRL's model, from stock `generate`."""
    tokenizer, responses = trainer.processing_class, []
    for start in range(0, len(rows), _EVAL_BATCH):
        prompts = [row["prompt"] for row in rows[start : start + _EVAL_BATCH]]
        texts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, tokenize=False)
        inputs = tokenizer(
            texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt"
        )
        ids = trainer.model.generate(
            **inputs, do_sample=False, max_new_tokens=max_new_tokens, use_cache=True
        )
        new_ids = ids[:, inputs["input_ids"].shape[1] :]
        responses += tokenizer.batch_decode(new_ids, skip_special_tokens=True)
    return fmean(map(is_right, responses, (row["answer"] for row in rows)))


FRAMEWORKS = {"burnish": train_burnish, "trl": train_trl}


def measure(
    framework: str, options: argparse.Namespace, lr: float, seed: int, limit: float
) -> tuple[int, float, float]:
    """Run once. Returns the step, the score and the seconds at the last evaluation."""
    watch = Stopwatch(options.target, limit)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        FRAMEWORKS[framework](options, lr, seed, folder, watch.should_stop)
    return watch.step, watch.score, watch.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frameworks", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--lrs", type=float, nargs="+", default=[3e-5, 5e-5, 2e-5])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--target", type=float, default=0.65)
    parser.add_argument("--held-out", type=int, default=100, help="the number of held-out tasks")
    parser.add_argument("--eval-every", type=int, default=2)
    parser.add_argument("--steps", type=int, default=24, help="give up after this many")
    parser.add_argument("--trl-micro-batch", type=int, default=8, choices=[2, 4, 8, 16, 32])
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    print("| Framework | Seed | Learning rate | Steps | Held-out | Seconds | Reached the target |")
    print("|---|---|---|---|---|---|---|", flush=True)
    best = {(name, seed): math.inf for seed in options.seeds for name in options.frameworks}
    for name, seed in best:
        for lr in options.lrs:
            limit = best[name, seed]
            step, score, seconds = in_new_process(measure, name, options, lr, seed, limit)
            if is_reached := score >= options.target:
                best[name, seed] = min(limit, seconds)
            cells = f"{name} | {seed} | {lr:g} | {step} | {score:.0%} | {seconds:.0f}"
            print(f"| {cells} | {'Yes' if is_reached else 'No'} |", flush=True)
    for seed in options.seeds:
        ours, theirs = (best.get((name, seed), math.inf) for name in FRAMEWORKS)
        if max(ours, theirs) < math.inf:
            print(f"On seed {seed}, TRL's best time is {theirs / ours:.1f} times Burnish's.")


if __name__ == "__main__":
    main()
