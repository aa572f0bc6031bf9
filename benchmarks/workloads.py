"""The jobs that every framework is given, and the form in which each reports back."""

import json
import statistics
import zlib
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES_PER_PROMPT = 8
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    prompts_per_step: int
    max_new_tokens: int
    worked_examples: int
    trl_micro_batch: int
    """The fastest that was tried on two cores. `--trl-micro-batches` tries others."""


WORKLOADS = {
    "brief": Workload(4, 32, worked_examples=0, trl_micro_batch=8),
    "reason": Workload(2, 256, worked_examples=0, trl_micro_batch=8),
    "fewshot": Workload(2, 64, worked_examples=4, trl_micro_batch=4),
}


@dataclass(frozen=True)
class Result:
    """One framework's run: generated tokens and seconds for each step, the warm-up first."""

    tokens: list[int]
    seconds: list[float]
    peak_bytes: int

    @property
    def tokens_per_second(self) -> float:
        rates = [n / s for n, s in zip(self.tokens, self.seconds, strict=True)]
        return statistics.median(rates[1:])


def prompts(workload: Workload, gsm8k: Path, steps: int) -> list[str]:
    """GSM8K's questions in file order, each after the workload's worked examples."""
    rows = [json.loads(line) for line in gsm8k.read_text(encoding="utf-8").splitlines()]
    examples, asked = rows[: workload.worked_examples], rows[workload.worked_examples :]
    questions = [row["question"] for row in asked[: steps * workload.prompts_per_step]]
    if not examples:
        return questions
    shots = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)
    return [f"{shots}Question: {question}\nAnswer:" for question in questions]


def hash_reward(response: str) -> float:
    """A reward that differs between any two responses, so that no group can be skipped."""
    return zlib.crc32(response.encode()) / 2**32
