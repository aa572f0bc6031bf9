"""Runs a verifiers environment as an agent that calls the endpoint and returns its own reward."""

import json
import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from burnish.agents.session import TURN_LIMIT
from burnish.chat.chat_format import with_system_prompt
from burnish.data.verifiers_tasks import TASK_COLUMN, is_taskset, load_environment
from burnish.errors import UserError
from burnish.types import Prompt

_POLICY_ERRORS = ("EmptyModelResponseError", "ToolError", "ToolParseError", "ToolCallError")
"""The verifiers errors that a bad model reply causes. An episode that ends with one of them does
not count as a crash, and keeps the reward from the environment's rubric."""

_rubric_errors: ContextVar[list[str]] = ContextVar("rubric_errors")
"""The exceptions of the current episode's reward functions."""


class _RubricErrorHandler(logging.Handler):
    """A log handler that collects the exceptions of a verifiers rubric's reward functions.

    verifiers does not raise these exceptions. It only logs them, and gives a reward of 0.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            _rubric_errors.get([]).append(record.getMessage())


_RUBRIC_ERROR_HANDLER = _RubricErrorHandler()


class RolloutError(Exception):
    """The verifiers library reported that an episode failed."""


def load_agent(env_id: str, options: Mapping[str, Any]) -> Callable[..., Any]:
    """Load a verifiers environment as an agent function, which returns an episode's reward."""
    import openai

    environment = load_environment(env_id, options)
    if is_taskset(environment):
        return partial(_run_taskset, environment)
    if environment.requires_group_rollouts:
        raise UserError(
            f"The environment `verifiers:{env_id}` has a reward that compares a group's episodes. "
            "Only rewards of single episodes are supported."
        )
    logging.getLogger("verifiers.legacy.rubrics.rubric").addHandler(_RUBRIC_ERROR_HANDLER)
    # All episodes share this client's connections. It has no timeout, as sampling may take long.
    return partial(_run_classic, environment, openai.AsyncOpenAI(api_key="unused", timeout=None))


async def _run_classic(
    environment: Any,
    client: Any,
    base_url: str,
    api_key: str,
    model: str,
    columns: dict[str, Any],
    prompt: Prompt = "",
    answer: Any = None,
) -> dict[str, Any]:
    from verifiers.legacy.clients import OpenAIChatCompletionsClient

    messages = with_system_prompt(prompt, environment.system_prompt)
    row = {"example_id": 0, "answer": "" if answer is None else answer, **columns}
    chat = OpenAIChatCompletionsClient(client.with_options(base_url=base_url, api_key=api_key))
    rubric_errors: list[str] = []
    _rubric_errors.set(rubric_errors)
    output = await environment.run_rollout(
        row | {"prompt": messages}, chat, model, environment.sampling_args
    )
    error = output["error"]
    # The rubric's reward is also used if the episode ended because it reached `env.max_turns`.
    is_limited = error and TURN_LIMIT in error["error_chain_repr"]
    if error and not is_limited and error["error"] not in _POLICY_ERRORS:
        raise RolloutError(error["error_chain_repr"])
    # After an error that the model caused, a rubric may fail for lack of a reply. Its 0 is kept.
    if rubric_errors and not error:
        raise RolloutError("; ".join(rubric_errors))
    return {**output["metrics"], "reward": output["reward"]}


async def _run_taskset(
    loaded: Any, base_url: str, api_key: str, model: str, columns: dict[str, Any]
) -> dict[str, Any]:
    from verifiers import v1

    # An environment holds the servers of one `serving` block, so each episode has its own.
    environment = v1.load_environment(loaded.config)
    task_type = environment.taskset.task_type()
    fields = json.loads(columns[TASK_COLUMN]) if TASK_COLUMN in columns else columns
    task = task_type(task_type.data_type().model_validate(fields), loaded.config.taskset.task)
    # The library reads keys only from environment variables, so this one goes in a header.
    headers = {"x-api-key": api_key}
    client = v1.EvalClientConfig(base_url=base_url, api_key_var="", headers=headers)
    async with environment.serving():
        episode = await environment.run_episode(task, v1.ModelContext(model, client))
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise RolloutError("; ".join(f"{error.type}: {error.message}" for error in errors))
    if len(episode.traces) > 1:
        raise RolloutError("the environment ran its agent more than once, and so has no one reward")
    (trace,) = episode.traces
    scores = {name: reward.score for name, reward in trace.rewards.items() if reward}
    return {**trace.metrics, **scores, "reward": trace.reward}
