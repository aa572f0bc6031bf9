"""Measure what the `vision` recipe learns, or its step time beside TRL's, on this machine's CPU.

    python -m benchmarks.vision learning [key=value ...]
    python -m benchmarks.vision speed [--prompts 4] [--steps 2] [--trl-micro-batch 8]

For the time, each framework gets a new process, and the same model, images and processor settings.
Both freeze the vision tower. Run it on a quiet machine.
"""

import argparse
import io
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import burnish
from benchmarks.processes import in_new_process
from benchmarks.workloads import LEARNING_RATE, Step, hash_reward
from burnish.config.load import load_config
from burnish.data.shapes import shape_rows

_RECIPE = "vision"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("learning").add_argument("settings", nargs="*", metavar="key=value")
    speed = commands.add_parser("speed")
    speed.add_argument("--prompts", type=int, default=4, help="images in a step")
    speed.add_argument("--steps", type=int, default=2, help="timed steps, after one warm-up")
    speed.add_argument("--trl-micro-batch", type=int, default=8)
    options = parser.parse_args()
    if options.command == "learning":
        _report_learning(options.settings)
    else:
        _report_speed(options)


def _report_learning(settings: list[str]) -> None:
    """Train the recipe, and then evaluate it on the held-out answers with other rows' images."""
    with tempfile.TemporaryDirectory() as folder:
        run, shuffled = Path(folder, "run"), Path(folder, "shuffled.parquet")
        started = time.perf_counter()
        _run_command("train", _RECIPE, *settings, f"run.dir={run}")
        seconds = time.perf_counter() - started
        first, *_, last = burnish.Run(run).metrics

        rows = shape_rows("test")
        others = random.Random(0).sample(rows, len(rows))
        mixed = [row | {"image": other["image"]} for row, other in zip(rows, others, strict=True)]
        pq.write_table(pa.Table.from_pylist(mixed), shuffled)
        result = json.loads(_run_command("eval", str(run), f"data.val={shuffled}", "--json"))
    chance = 1 / len({row["answer"] for row in rows})
    scores = first["val/reward"], last["val/reward"], result["reward"]["mean"], chance
    print(
        "| Held-out before | After | With shuffled images | Chance | Seconds |\n" + "|---" * 5 + "|"
    )
    print("|", " | ".join(f"{score:.0%}" for score in scores), f"| {seconds:.0f} |")


def _run_command(*arguments: str) -> str:
    command = [sys.executable, "-m", "burnish", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _report_speed(options: argparse.Namespace) -> None:
    rows = shape_rows("train")[: (1 + options.steps) * options.prompts]
    print("| Framework | Seconds a step | Generated tokens a step |\n|---|---|---|", flush=True)
    seconds = []
    for name, run in (("Burnish", _run_burnish), ("TRL", _run_trl)):
        with tempfile.TemporaryDirectory() as folder:
            _, *steps = in_new_process(run, rows, options, folder)
        seconds.append(statistics.median(step.seconds for step in steps))
        tokens = statistics.median(step.tokens for step in steps)
        print(f"| {name} | {seconds[-1]:.2f} | {tokens:.0f} |", flush=True)
    print(f"\nBurnish's step is {seconds[1] / seconds[0]:.1f}x as fast.")


def _run_burnish(
    rows: list[dict[str, Any]], options: argparse.Namespace, folder: str
) -> list[Step]:
    recipe = load_config(_RECIPE)
    run = burnish.train(
        model={"name": recipe.model.name, "processor_kwargs": recipe.model.processor_kwargs},
        data={"train": rows, "shuffle": False, "val_fraction": 0},
        reward=hash_reward,
        rollout={
            "prompts_per_step": options.prompts,
            "samples_per_prompt": recipe.rollout.samples_per_prompt,
            "max_new_tokens": recipe.rollout.max_new_tokens,
        },
        train={"steps": 1 + options.steps, "lr": LEARNING_RATE, "save_every": 0},
        run={"dir": Path(folder, "run"), "device": "cpu"},
    )
    return [Step(int(line["tokens/generated"]), line["time/step"]) for line in run.metrics[1:]]


def _run_trl(rows: list[dict[str, Any]], options: argparse.Namespace, folder: str) -> list[Step]:
    import PIL.Image
    from datasets import Dataset
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from trl import GRPOConfig, GRPOTrainer

    from benchmarks.run_trl import COMMON_SETTINGS, StepTimer
    from burnish.memory.malloc import malloc_trim_disabled

    recipe, tokens, timer = load_config(_RECIPE), list[int](), StepTimer()

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [hash_reward(completion[0]["content"]) for completion in completions]

    model = AutoModelForImageTextToText.from_pretrained(recipe.model.name, dtype="float32")
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    processor = AutoProcessor.from_pretrained(
        recipe.model.name, padding_side="left", **recipe.model.processor_kwargs
    )
    dataset = [
        {
            "prompt": [{"role": "user", "content": row["question"]}],
            "image": PIL.Image.open(io.BytesIO(row["image"])),
        }
        for row in rows
    ]
    samples = recipe.rollout.samples_per_prompt
    settings = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        num_generations=samples,
        max_completion_length=recipe.rollout.max_new_tokens,
        per_device_train_batch_size=options.trl_micro_batch,
        gradient_accumulation_steps=options.prompts * samples // options.trl_micro_batch,
        learning_rate=LEARNING_RATE,
        max_steps=1 + options.steps,
        shuffle_dataset=False,
        **COMMON_SETTINGS,
    )
    trainer = GRPOTrainer(
        model,
        reward,
        settings,
        train_dataset=Dataset.from_list(dataset),
        processing_class=processor,
        callbacks=[timer],
    )
    with malloc_trim_disabled(), redirect_stdout(sys.stderr):
        trainer.train()
    return [Step(*step) for step in zip(tokens, timer.seconds, strict=True)]


if __name__ == "__main__":
    main()
