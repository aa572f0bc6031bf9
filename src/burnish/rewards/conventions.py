"""What a reward function is offered: by our names, by verl's, or by TRL's."""

from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from burnish.types import Message, Metrics, RewardInput

ArgumentBuilder = Callable[[Sequence[RewardInput], Metrics], dict[str, Any]]
"""Builds the keyword arguments that a reward function may take. It gets the inputs of one call, and
a dict that collects the metrics which the function logs."""


class Convention(NamedTuple):
    """A calling convention for reward functions: Burnish's own, verl's or TRL's."""

    build_arguments: ArgumentBuilder
    batched: bool = False
    """Whether a call takes a whole group, and returns a list."""
    abstains: bool = False
    """Whether None means "not applicable", so that the other rewards in a list still count."""

    @property
    def is_native(self) -> bool:
        return self.build_arguments is _native_arguments


def detect_convention(arguments: Collection[str]) -> Convention:
    """Choose the calling convention from the names of a function's parameters."""
    if "solution_str" in arguments:
        return Convention(_verl_arguments)
    if "solution_strs" in arguments:
        return Convention(_verl_batch_arguments, batched=True)
    if "response" not in arguments and {"completions", "completion_ids"} & {*arguments}:
        return Convention(_trl_arguments, batched=True, abstains=True)
    return Convention(_native_arguments)


def _native_arguments(inputs: Sequence[RewardInput], _: Metrics) -> dict[str, Any]:
    (item,) = inputs
    task = item.task
    return {
        **task.columns,
        "columns": task.columns,
        "prompt": task.prompt,
        "prompt_text": item.prompt_text,
        "answer": task.answer,
        "response": item.response,
        "response_ids": list(item.response_ids),
        "finish": item.finish,
        "conversation": _conversation(item),
    }


def _verl_arguments(inputs: Sequence[RewardInput], _: Metrics) -> dict[str, Any]:
    (item,) = inputs
    task = item.task
    return {
        "data_source": task.columns.get("data_source") or task.source,
        # In verl, a multi-turn response is the text of all its turns.
        "solution_str": "\n".join(message["content"] for message in _conversation(item)),
        "ground_truth": task.answer,
        "extra_info": task.columns.get("extra_info") or {},
    }


def _verl_batch_arguments(inputs: Sequence[RewardInput], logged: Metrics) -> dict[str, Any]:
    each = [_verl_arguments([item], logged) for item in inputs]
    return {f"{name}s": [arguments[name] for arguments in each] for name in each[0]}


def _trl_arguments(inputs: Sequence[RewardInput], logged: Metrics) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        logged[name] = value

    tasks = [item.task for item in inputs]
    as_chat = not isinstance(tasks[0].prompt, str)
    columns = [name for name in tasks[0].columns if name not in ("prompt", "completion")]
    return {
        "answer": [task.answer for task in tasks],
        **{name: [task.columns[name] for task in tasks] for name in columns},
        "prompts": [task.prompt for task in tasks],
        "completions": [_conversation(a) if as_chat else a.response for a in inputs],
        "completion_ids": [list(item.response_ids) for item in inputs],
        "trainer_state": SimpleNamespace(global_step=inputs[0].step),
        "log_metric": log_metric,
        "log_extra": lambda column, values: None,
    }


def _conversation(item: RewardInput) -> list[Message]:
    return [*item.history, {"role": "assistant", "content": item.response}]
