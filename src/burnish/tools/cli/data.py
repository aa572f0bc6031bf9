"""`burnish data`: shows how a run would read, template and truncate a dataset's tasks."""

import json
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from burnish.chat.chat_format import ChatFormat, with_system_prompt
from burnish.chat.choices import MultipleChoiceTask
from burnish.chat.image_parts import IMAGE_MARK, prepend_images, to_openai_messages
from burnish.config.schema import Config
from burnish.data.lengths import (
    MAX_TOKENIZED_TASKS,
    OversizedTask,
    PromptLengthFilter,
    sample_source,
)
from burnish.data.readers.rows import LiteralFloat
from burnish.data.row_formats import row_format_for
from burnish.data.sources import DataSource, source_configs
from burnish.data.splits import load_sources
from burnish.errors import UserError
from burnish.launch.episodes import EpisodeSpec, load_episode_spec
from burnish.launch.inputs import describe_columns, load_tasks, resolve_vision
from burnish.plugins.finding import find
from burnish.rewards.builtin import BUILTIN
from burnish.telemetry.console import excerpt, printable
from burnish.types import Message, Task

_MAX_EXAMPLES = 3
_MAX_CHARACTERS = 1500


def format_tasks_as_jsonl(config: Config) -> Iterator[str]:
    """Yield every task of `data.train` as a JSON line. No validation tasks are split off.

    If the config names a model, overlong prompts are dropped or truncated as in training.
    """
    has_model = _has_model(config)
    env_spec, row_format = load_episode_spec(config, {}), row_format_for(config.algorithm.name)
    prompted, env_columns = env_spec.needs_prompts, env_spec.columns_taken()
    sources = load_sources(config.data, "data.train", prompted, row_format, env_columns)
    length_filter = _load_chat_and_filter(config, sources)[1] if has_model else None
    for source in sources:
        tasks: Iterator[Task] = iter(source)
        if length_filter:
            kept = length_filter.filter_source(source, "training").source
            tokenized_tasks = length_filter.tokenize(kept)
            tasks = (
                tokenized.task
                for tokenized in filter(None, map(length_filter.fit, tokenized_tasks))
            )
        for task in tasks:
            prompt = _to_json(to_openai_messages(_messages(task, config.data.system_prompt)))
            if config.algorithm.offline:
                task = replace(task, answer=list(map(to_openai_messages, task.answer)))
            answer = (
                repr(task.answer)
                if isinstance(task.answer, LiteralFloat)
                else _to_json(task.answer)
            )
            tools = f', "tools": {_to_json(task.tools)}' if task.tools else ""
            yield f'{{"prompt": {prompt}, "answer": {answer}{tools}}}'


def describe_tasks(config: Config) -> Iterator[str]:
    """Yield paragraphs to print: each source's columns and prompt lengths, then some examples."""
    env_spec = load_episode_spec(config, {})
    splits = load_tasks(config, env_spec=env_spec)
    chat, length_filter = None, None
    if _has_model(config):
        chat, length_filter = _load_chat_and_filter(config, [*splits.train, *splits.val])
    trained_on = any(source.trained_on_mask(splits.train).any() for source in splits.val)
    val_kind = "evaluation" if trained_on else "held-out"
    for kind, sources in (("training", splits.train), (val_kind, splits.val)):
        for source in filter(len, sources):
            lines = [f"{source.name}: {len(source)} {kind} tasks, {source.row_format.describe()}."]
            if kind == "training" or config.data.val:
                lines += _describe_rows(source, config, env_spec)
            measured = source if len(source) <= MAX_TOKENIZED_TASKS else sample_source(source)
            lines.append(
                _describe_lengths(measured, length_filter)
                + ("" if measured is source else " From a sample.")
            )
            if length_filter:
                length_filter.filter_source(
                    source, kind, optional=not config.data.val and kind != "training"
                )
            yield printable("\n".join(lines))
    for source in splits.train:
        for task in islice(source, _MAX_EXAMPLES):
            yield printable(_format_example(task, config, chat, length_filter))
    if not chat:
        yield "Add model=NAME to see prompts with the chat template, and lengths in tokens."


def _has_model(config: Config) -> bool:
    if config.data.max_prompt_tokens and not config.model.name:
        raise UserError("`data.max_prompt_tokens` needs a tokenizer. Add model=NAME.")
    return config.model.name is not None


def _load_chat_and_filter(
    config: Config, sources: list[DataSource]
) -> tuple[ChatFormat, PromptLengthFilter]:
    """Build the model's chat format and prompt length filter, without loading its weights."""
    from burnish.launch.prepare_tasks import make_chat, make_length_filter
    from burnish.model import loading

    config = resolve_vision(config, sources)
    architecture = loading.load_architecture(config.model)
    chat = make_chat(
        config, loading.load_tokenizer(config.model), None, load_episode_spec(config, {})
    )
    return chat, make_length_filter(config, architecture, chat)


def _describe_rows(source: DataSource, config: Config, env_spec: EpisodeSpec) -> list[str]:
    """Describe how each column of a source is used, and report missing answers and duplicates."""
    entries = source_configs(config.data, "data.train")
    own = source.config.reward or next((x.reward for x in entries if x.name == source.name), None)
    try:
        with redirect_stdout(sys.stderr):  # The user's module may print as it is imported.
            rewards = [(find(x.name, "reward", {}, BUILTIN), x) for x in own or config.reward]
        lines = describe_columns(source, rewards, env_spec, config)
    except UserError as error:
        lines = [f"What uses each column is unknown. {error}"]
    _, unanswered = source.example_tasks()
    if unanswered and source.row_format.answer:
        lines.append(f"Some rows have no answer, such as {unanswered.origin}.")
    if repeats := len(source) - len(np.unique(source.digests)):
        lines.append(f"Duplicate prompts: {repeats}.")
    return lines


def _describe_lengths(source: DataSource, length_filter: PromptLengthFilter | None) -> str:
    """Summarize prompt lengths, in tokens if there is a tokenizer and otherwise in characters."""
    uncounted = ""
    if length_filter:
        tokenized_tasks = length_filter.tokenize(source)
        lengths = [len(q.prompt_ids) for q in tokenized_tasks if not isinstance(q, OversizedTask)]
        if oversized := len(source) - len(lengths):
            uncounted = f" {oversized} prompts are too far over the limit to count their tokens."
        if not lengths:
            return uncounted.strip()
    else:
        prompts = (_messages(task, None) for task in source)
        lengths = [sum(len(message["content"]) for message in prompt) for prompt in prompts]
    shortest, median, p95, longest = np.percentile(lengths, [0, 50, 95, 100], method="nearest")
    unit = "tokens" if length_filter else "characters"
    return (
        f"Prompt {unit}: min {shortest}, median {median}, "
        f"mean {np.mean(lengths):.1f}, 95th percentile {p95}, max {longest}.{uncounted}"
    )


def _format_example(
    task: Task, config: Config, chat: ChatFormat | None, length_filter: PromptLengthFilter | None
) -> str:
    note = ""
    if chat and length_filter:
        original = next(length_filter.tokenize([task]))
        fitted = length_filter.fit(original)
        if fitted or not isinstance(original, OversizedTask):
            text = chat.decode((fitted or original).prompt_ids, special=True)
        else:
            text = chat.render(chat.conversation(task))
        note = "" if fitted is original else " (truncated)" if fitted else " (dropped)"
    else:
        lines = [f"tools: {_to_json(task.tools)}"] if task.tools else []
        text = "\n".join(
            [*lines, *map(_format_message, _messages(task, config.data.system_prompt))]
        )
    answer = _format_responses(task.answer) if config.algorithm.offline else _format_answer(task)
    return f"--- {task.origin}{note}\n{excerpt(text, _MAX_CHARACTERS)}\n{answer}"


def _format_answer(task: Task) -> str:
    answer = "none" if task.answer is None else excerpt(repr(task.answer), 300)
    if isinstance(task, MultipleChoiceTask) and task.answer_letter != task.answer:
        answer += f" (choice {task.answer_letter})"
    return f"--- answer: {answer}"


def _format_responses(responses: list[list[Message]]) -> str:
    """Format the response of an SFT row, or the two responses of a preference pair."""
    titles = ["response"] if len(responses) == 1 else ["chosen", "rejected"]
    texts = ("\n".join(map(_format_message, messages)) for messages in responses)
    return "\n".join(
        f"--- {title}\n{excerpt(text, _MAX_CHARACTERS)}"
        for title, text in zip(titles, texts, strict=True)
    )


def _messages(task: Task, system_prompt: str | None) -> list[Message]:
    return prepend_images(
        with_system_prompt(task.prompt, task.system or system_prompt), task.images
    )


def _format_message(message: Message) -> str:
    calls = "".join(_to_json(call["function"]) for call in message.get("tool_calls", ()))
    reasoning = f"(reasoning: {x}) " if (x := message.get("reasoning_content")) else ""
    content = message["content"]
    for image in message.get("images", ()):
        content = content.replace(IMAGE_MARK, "[image of {} x {} pixels]".format(*image.size), 1)
    return f"{message['role']}: {reasoning}{content}{calls}"


def _to_json(value: Any) -> str:
    return json.dumps(value, default=str)
