"""How a run's settings and tasks fit its model: what is refused, dropped or pointed out."""

import logging
from collections.abc import Sequence

from transformers import PreTrainedModel

from burnish.config.schema import Config
from burnish.data.questions import Limit, make_questions
from burnish.errors import UserError
from burnish.model import adapter
from burnish.model.chat import ChatFormat
from burnish.types import Question, Task

log = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "suppress_tokens")


def fit_tasks(
    tasks: Sequence[Task], kind: str, config: Config, module: PreTrainedModel, chat: ChatFormat
) -> list[Question]:
    """The tasks that the model can be asked. `kind` says which they are, for messages."""
    limit = _prompt_limit(config, adapter.context_length(module))
    questions = make_questions(tasks, chat.encode(tasks), limit, config.data.overlong, kind)
    _check_vocabulary(module, questions)
    return questions


def _prompt_limit(config: Config, context: int | None) -> Limit | None:
    new, limits = config.rollout.max_new_tokens, []
    if config.data.max_prompt_tokens is not None:
        limits.append(Limit(config.data.max_prompt_tokens, "`data.max_prompt_tokens`"))
    if context is not None:
        if new >= context:
            raise UserError(
                f"`rollout.max_new_tokens` is {new}, which leaves no room for a prompt in the "
                f"model's context of {context} tokens. Lower it."
            )
        limits.append(
            Limit(context - new, f"the model's context of {context}, less `rollout.max_new_tokens`")
        )
    return min(limits, default=None)


def _check_vocabulary(module: PreTrainedModel, questions: Sequence[Question]) -> None:
    size = module.config.get_text_config().vocab_size
    for question in questions:
        if max(question.prompt_ids) >= size:
            raise UserError(
                f"{question.task.origin}: the prompt has token {max(question.prompt_ids)}, but "
                f"the model knows only {size}. Its tokenizer does not belong to its weights."
            )


def announce(config: Config, module: PreTrainedModel, chat: ChatFormat) -> None:
    """Say what a user might otherwise assume wrongly."""
    if not chat.tokenizer.chat_template:
        if config.data.template_kwargs:
            raise UserError("`data.template_kwargs` is set, but the model has no chat template.")
        log.info("The model has no chat template, so prompts are plain text.")
    if not chat.end_tokens and not config.rollout.stop:
        log.warning("The model names no end token, so no response will stop. Set `rollout.stop`.")
    if any("\\n" in stop for stop in config.rollout.stop):
        log.warning(
            r"""`rollout.stop` has a backslash and an n. A newline is 'rollout.stop=["\n"]'."""
        )
    suggested = module.generation_config.to_diff_dict()
    if ignored := [key for key in _SAMPLING_KEYS if suggested.get(key) is not None]:
        log.info("Sampling follows `rollout`, not the model's own %s.", ", ".join(ignored))
    if config.rollout.temperature == 0 or config.rollout.top_k == 1:
        log.warning(
            "Sampling is greedy, so a group's responses are all the same and teach nothing."
        )
