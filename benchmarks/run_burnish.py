"""One workload through `burnish.train`, with nothing tuned."""

import json
from pathlib import Path

import burnish
from benchmarks.workloads import LEARNING_RATE, MODEL, SAMPLES_PER_PROMPT, Workload, hash_reward


def run(workload: Workload, prompts: list[str], folder: str) -> tuple[list[int], list[float]]:
    data = Path(folder, "prompts.jsonl")
    data.write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts), encoding="utf-8")
    finished = burnish.train(
        model={"name": MODEL, "dtype": "float32"},
        data={"train": data, "shuffle": False, "val_fraction": 0},
        reward=hash_reward,
        rollout={
            "prompts_per_step": workload.prompts_per_step,
            "samples_per_prompt": SAMPLES_PER_PROMPT,
            "max_new_tokens": workload.max_new_tokens,
        },
        train={"steps": len(prompts) // workload.prompts_per_step, "lr": LEARNING_RATE},
        run={"dir": Path(folder, "run"), "device": "cpu"},
    )
    steps = finished.metrics[1:]
    return [int(m["tokens/generated"]) for m in steps], [m["time/step"] for m in steps]
