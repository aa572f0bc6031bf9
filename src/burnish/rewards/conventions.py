"""What a reward function is offered: by our names, by verl's, or by TRL's."""

from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from burnish.types import Message, Metrics, RewardInput

Offer = Callable[[Sequence[RewardInput], Metrics], dict[str, Any]]
"""From the attempts of one call, and a place for metrics that the function logs."""


class Convention(NamedTuple):
    offer: Offer
    batched: bool = False
    """Whether a call takes a whole group, and returns a list."""
    abstains: bool = False
    """Whether None means "not my task", and so leaves the other rewards of a list to count."""

    @property
    def is_ours(self) -> bool:
        return self.offer is _ours


def convention_of(arguments: Collection[str]) -> Convention:
    if "solution_str" in arguments:
        return Convention(_verl)
    if "solution_strs" in arguments:
        return Convention(_verl_batch, batched=True)
    if "response" not in arguments and {"completions", "completion_ids"} & {*arguments}:
        return Convention(_trl, batched=True, abstains=True)
    return Convention(_ours)


def _ours(attempts: Sequence[RewardInput], _: Metrics) -> dict[str, Any]:
    (attempt,) = attempts
    task = attempt.task
    return {
        **task.columns,
        "columns": task.columns,
        "prompt": task.prompt,
        "prompt_text": attempt.prompt_text,
        "answer": task.answer,
        "response": attempt.response,
        "response_ids": list(attempt.response_ids),
        "finish": attempt.finish,
        "conversation": _conversation(attempt),
    }


def _verl(attempts: Sequence[RewardInput], _: Metrics) -> dict[str, Any]:
    (attempt,) = attempts
    task = attempt.task
    return {
        "data_source": task.columns.get("data_source") or task.source,
        # There, a multi-turn response is the text of all its turns.
        "solution_str": "\n".join(message["content"] for message in _conversation(attempt)),
        "ground_truth": task.answer,
        "extra_info": task.columns.get("extra_info") or {},
    }


def _verl_batch(attempts: Sequence[RewardInput], logged: Metrics) -> dict[str, Any]:
    each = [_verl([attempt], logged) for attempt in attempts]
    return {f"{name}s": [offer[name] for offer in each] for name in each[0]}


def _trl(attempts: Sequence[RewardInput], logged: Metrics) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        logged[name] = value

    tasks = [attempt.task for attempt in attempts]
    as_chat = not isinstance(tasks[0].prompt, str)
    columns = [name for name in tasks[0].columns if name not in ("prompt", "completion")]
    return {
        "answer": [task.answer for task in tasks],
        **{name: [task.columns[name] for task in tasks] for name in columns},
        "prompts": [task.prompt for task in tasks],
        "completions": [_conversation(a) if as_chat else a.response for a in attempts],
        "completion_ids": [list(attempt.response_ids) for attempt in attempts],
        "trainer_state": SimpleNamespace(global_step=attempts[0].step),
        "log_metric": log_metric,
        "log_extra": lambda column, values: None,
    }


def _conversation(attempt: RewardInput) -> list[Message]:
    return [*attempt.history, {"role": "assistant", "content": attempt.response}]
