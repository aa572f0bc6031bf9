"""`burnish data`: what a run would make of some tasks."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from burnish.chat.chat_format import ChatFormat, with_system
from burnish.config.schema import Config
from burnish.data.lengths import MOST_TOKENISED, OversizedQuestion, PromptLengthFilter, sample_of
from burnish.data.readers.rows import Typed
from burnish.data.responses import shape_for
from burnish.data.sources import DataSource, source_configs
from burnish.errors import UserError
from burnish.launch.inputs import load_tasks
from burnish.telemetry.console import printable, shortened
from burnish.types import Task

_EXAMPLES = 3
_LONGEST_TEXT = 1500


def as_jsonl(config: Config) -> Iterator[str]:
    """Every task, with none held out. With a model, overlong ones are treated as a run would."""
    fitter = _model(config)[1] if _has_model(config) else None
    needs_prompts, shape = not config.env.name, shape_for(config.algorithm.name)
    configs = source_configs(config.data, "data.train")
    for source in [
        DataSource(entry, "data.train", needs_prompts, shape=shape) for entry in configs
    ]:
        tasks: Iterator[Task] = iter(source)
        if fitter:
            questions = fitter.questions(fitter.screen(source, "training").source)
            tasks = (question.task for question in filter(None, map(fitter.fit, questions)))
        for task in tasks:
            prompt = _json(with_system(task.prompt, config.data.system_prompt))
            answer = repr(task.answer) if isinstance(task.answer, Typed) else _json(task.answer)
            yield f'{{"prompt": {prompt}, "answer": {answer}}}'


def describe(config: Config) -> Iterator[str]:
    """Paragraphs."""
    splits = load_tasks(config)
    chat, fitter = _model(config) if _has_model(config) else (None, None)
    trained_on = any(source.overlap(splits.train).any() for source in splits.val)
    val_kind = "evaluation" if trained_on else "held-out"
    for kind, sources in (("training", splits.train), (val_kind, splits.val)):
        for source in filter(len, sources):
            lines = [f"{source.name}: {len(source)} {kind} tasks, {source.shape.describe()}."]
            if kind == "training" or config.data.val:
                lines += _columns(source)
            seen = source if len(source) <= MOST_TOKENISED else sample_of(source)
            lines.append(_lengths(seen, fitter) + ("" if seen is source else " From a sample."))
            if fitter:
                fitter.screen(source, kind, optional=not config.data.val and kind != "training")
            yield printable("\n".join(lines))
    for source in splits.train:
        for task in islice(source, _EXAMPLES):
            yield printable(_example(task, config, chat, fitter))
    if not chat:
        yield "Add model=NAME to see prompts as the model does, and their lengths in tokens."


def _has_model(config: Config) -> bool:
    if config.data.max_prompt_tokens and not config.model.name:
        raise UserError("`data.max_prompt_tokens` needs a tokenizer. Add model=NAME.")
    return config.model.name is not None


def _model(config: Config) -> tuple[ChatFormat, PromptLengthFilter]:
    """Its weights are not loaded."""
    from burnish.envs.adapter import EnvSpec
    from burnish.launch.prepare_tasks import make_chat, make_fitter
    from burnish.model import loading

    architecture = loading.load_architecture(config.model)
    chat = make_chat(config, loading.load_tokenizer(config.model), None, EnvSpec(config.env, {}))
    return chat, make_fitter(config, architecture, chat)


def _columns(source: DataSource) -> list[str]:
    first, unanswered = source.samples()
    lines = [f"Columns: {shortened(', '.join(first.columns), _LONGEST_TEXT)}"]
    if unanswered and source.shape.answer:
        lines.append(f"Some rows have no answer, such as {unanswered.origin}.")
    if repeats := len(source) - len(np.unique(source.digests)):
        lines.append(f"{repeats} prompts repeat another.")
    return lines


def _lengths(source: DataSource, fitter: PromptLengthFilter | None) -> str:
    uncounted = ""
    if fitter:
        questions = fitter.questions(source)
        lengths = [len(q.prompt_ids) for q in questions if not isinstance(q, OversizedQuestion)]
        if oversized := len(source) - len(lengths):
            uncounted = f" {oversized} prompts are too far over the limit to count their tokens."
        if not lengths:
            return uncounted.strip()
    else:
        prompts = (with_system(task.prompt, None) for task in source)
        lengths = [sum(len(message["content"]) for message in prompt) for prompt in prompts]
    least, median, high, most = np.percentile(lengths, [0, 50, 95, 100], method="nearest")
    return (
        f"Prompt {'tokens' if fitter else 'characters'}: least {least}, median {median}, mean "
        f"{np.mean(lengths):.1f}, 95th percentile {high}, most {most}.{uncounted}"
    )


def _example(
    task: Task, config: Config, chat: ChatFormat | None, fitter: PromptLengthFilter | None
) -> str:
    note = ""
    if chat and fitter:
        whole = next(fitter.questions([task]))
        fitted = fitter.fit(whole)
        if fitted or not isinstance(whole, OversizedQuestion):
            text = chat.decode((fitted or whole).prompt_ids, special=True)
        else:
            text = chat.render(chat.opening(task.prompt), task.origin)
        note = "" if fitted is whole else " (cut)" if fitted else " (dropped)"
    else:
        messages = with_system(task.prompt, config.data.system_prompt)
        text = "\n".join(f"{message['role']}: {message['content']}" for message in messages)
    answer = "none" if task.answer is None else shortened(repr(task.answer), 300)
    return f"--- {task.origin}{note}\n{shortened(text, _LONGEST_TEXT)}\n--- answer: {answer}"


def _json(value: Any) -> str:
    return json.dumps(value, default=str)
