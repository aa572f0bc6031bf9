"""Run a benchmark job with TRL's `GRPOTrainer`, at its fastest settings."""

import time
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.trl_episodes import play_episodes
from benchmarks.workloads import LEARNING_RATE, SAMPLES_PER_PROMPT, Job, Step, hash_reward
from burnish.memory.malloc import malloc_trim_disabled

# By default the cache takes half of the free memory, and is zeroed in every step. On a CPU, each
# query of a batch attends to all of the batch's keys under a mask, so small batches are faster.
# Small pages and prefill chunks let a request reuse the prefix of the one just before it.
_CONTINUOUS_BATCHING = {"page_size": 16, "num_blocks": 2048, "max_batch_tokens": 256}
_WARM_UP_CHARACTERS, _WARM_UP_TOKENS = 16, 4
COMMON_SETTINGS: dict[str, Any] = {
    "gradient_checkpointing": False,
    "pad_to_multiple_of": None,
    "lr_scheduler_type": "constant",
    "beta": 0.0,
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
"""The settings of `GRPOConfig` that all benchmarks share."""


class StepTimer(TrainerCallback):
    """Times rollout, reward and update: TRL generates inside a step's first micro-batch."""

    def __init__(self) -> None:
        self.seconds: list[float] = []
        self.started = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self.started)


class ShortWarmUp(TrainerCallback):
    """Limits the responses of the first step to a few tokens."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self.trainer = trainer

    def on_step_begin(self, args: GRPOConfig, state: Any, *_: Any, **kwargs: Any) -> None:
        limit = args.max_completion_length if state.global_step else _WARM_UP_TOKENS
        self.trainer.generation_config.max_new_tokens = limit


def run(job: Job, folder: str, short_warm_up: bool = False) -> list[Step]:
    """Train in `folder`, and return each step's generated tokens and seconds."""
    workload, on_gpu = job.workload, job.device != "cpu"
    micro_batch = workload.trl_micro_batch
    tokens: list[int] = []

    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [hash_reward(completion[0]["content"]) for completion in completions]

    def env_reward(episode_reward: list[float], sampled_tokens: list[int], **_: Any) -> list[float]:
        tokens.append(sum(sampled_tokens))
        return episode_reward

    settings = GRPOConfig(
        output_dir=folder,
        # Weights in bfloat16 lose small updates, but save TRL a cast in every decoding pass.
        model_init_kwargs={"dtype": "float32" if job.dtype == "auto" else job.dtype},
        use_cpu=not on_gpu,
        bf16=on_gpu,
        use_transformers_continuous_batching=workload.trl_requests > 0,
        transformers_continuous_batching_config=_CONTINUOUS_BATCHING
        | {"max_requests_per_batch": workload.trl_requests},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.prompts_per_step * SAMPLES_PER_PROMPT // micro_batch,
        num_generations=SAMPLES_PER_PROMPT,
        max_completion_length=workload.max_new_tokens,
        max_steps=job.steps,
        learning_rate=LEARNING_RATE,
        shuffle_dataset=False,
        **COMMON_SETTINGS,
    )
    prompts = job.conversations
    if short_warm_up:
        for n, prompt in enumerate(job.prompts[: workload.prompts_per_step]):
            prompts[n] = [{"role": "user", "content": prompt[:_WARM_UP_CHARACTERS]}]
    has_episodes = workload.turns > 1
    timer = StepTimer()
    trainer = GRPOTrainer(
        job.model,
        env_reward if has_episodes else reward,
        settings,
        train_dataset=Dataset.from_list([{"prompt": prompt} for prompt in prompts]),
        callbacks=[timer],
        rollout_func=partial(play_episodes, turns=workload.turns) if has_episodes else None,
    )
    if short_warm_up:
        trainer.add_callback(ShortWarmUp(trainer))
    with malloc_trim_disabled():  # For fairness, use the same allocator settings as Burnish.
        trainer.train()
    return [Step(*step) for step in zip(tokens, timer.seconds, strict=True)]
