"""Tokenizes a run's tasks, enforces the length limits, and warns about surprising settings."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from burnish.chat.chat_format import ChatFormat
from burnish.config.schema import Config
from burnish.data.lengths import Encoder, PromptLengthFilter, TokenLimit
from burnish.data.splits import Splits
from burnish.data.task_sampler import TaskSampler
from burnish.errors import UserError
from burnish.launch.episodes import EpisodeSpec
from burnish.model.hf_config import context_length
from burnish.model.loading import load_architecture
from burnish.model.processors import load_image_processor
from burnish.training import offline_responses
from burnish.types import Task, TokenIds, TokenizedTask, Trajectory

log = logging.getLogger(__name__)

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "suppress_tokens")
_FALLBACK_LIMIT = TokenLimit(2**18, "the default, as the model states no context length")


class PreparedTasks(NamedTuple):
    """The training and held-out tasks that fit the length limits."""

    train: TaskSampler
    val: list[TokenizedTask]
    max_seq_len: int
    """The maximum length of a prompt with its response, or of a whole episode, in tokens."""


def make_chat(
    config: Config, tokenizer: Any, generation: Any, env_spec: EpisodeSpec | None = None
) -> ChatFormat:
    """Build the run's chat format. `generation` is the model's generation config, if known."""
    tools = [tool.schema for tool in env_spec.tools.values()] if env_spec else []
    data, ends = config.data, generation.eos_token_id if generation else None
    offline = config.algorithm.offline
    images = load_image_processor(config.model, load_architecture(config.model))
    return ChatFormat(
        tokenizer, ends, data.system_prompt, data.template_kwargs, tools, offline, images
    )


def make_response_encoder(
    config: Config, architecture: Any, chat: ChatFormat
) -> Callable[[Task], list[list[Trajectory]]]:
    """Return the function that tokenizes a task's given responses, for an offline algorithm."""
    if config.algorithm.name != "reward_model":
        return partial(offline_responses.tokenize_replies, chat)
    chat = replace(chat, template_kwargs={})  # The `reward_model` reward will not have them.
    pad = getattr(architecture.get_text_config(), "pad_token_id", None)
    return partial(offline_responses.tokenize_for_classifier, chat, pad=pad)


def make_length_filter(config: Config, architecture: Any, chat: ChatFormat) -> PromptLengthFilter:
    """Build the filter that drops, truncates or refuses prompts that are too long."""
    vocab_size = architecture.get_text_config().vocab_size
    responses, offline = make_response_encoder(config, architecture, chat), config.algorithm.offline

    def longest_sequence(task: Task) -> TokenIds:
        """Return the tokens of an offline task's longest sequence of a prompt and a response."""
        every = (t for response in responses(task) for t in response)
        return max((t.prompt_ids + t.response_ids for t in every), key=len)

    def encode(tasks: Sequence[Task]) -> list[TokenIds]:
        prompts = list(map(longest_sequence, tasks)) if offline else chat.encode(tasks)
        for task, ids in zip(tasks, prompts, strict=True):
            if max(ids, default=0) >= vocab_size:
                raise UserError(
                    f"{task.origin}: the prompt has token {max(ids)}, but the model's vocabulary "
                    f"has only {vocab_size}. Use the tokenizer that belongs to these weights."
                )
        return prompts

    limit = _prompt_limit(config, _context_limit(config, architecture)) or _FALLBACK_LIMIT
    return PromptLengthFilter(make_encoder(chat, encode, offline), limit, config.data)


def make_encoder(
    chat: ChatFormat, encode: Callable[[Sequence[Task]], list[TokenIds]], offline: bool = False
) -> Encoder:
    """Build the `Encoder` with which the length filter measures tasks.

    If `offline` is true, a task's length includes its responses as well as its prompt.
    """

    def render(task: Task) -> Iterator[str]:
        if not offline:
            yield chat.render(chat.conversation(task))
            return
        for turns in offline_responses.render_turns(chat, task):
            # A template may show a turn's reasoning only while that turn is the last.
            yield max((prompt + reply for prompt, reply in turns), key=len, default="")

    def size(task: Task) -> int:
        return len(str((task.system, task.tools, task.prompt, task.answer if offline else None)))

    return Encoder(encode, render, lambda text: len(chat.tokenize([text], False)[0]), size)


def prepare_tasks(
    tasks: Splits, config: Config, architecture: Any, chat: ChatFormat, val_kind: str = "held-out"
) -> PreparedTasks:
    """Apply the length limits to every data source, and find the longest possible sequence.

    Messages use `val_kind` to describe the prompts of `tasks.val`.
    """
    length_filter = make_length_filter(config, architecture, chat)
    train = [
        length_filter.filter_source(source, "training") for source in tasks.train if len(source)
    ]
    val = [
        length_filter.filter_source(source, val_kind, optional=not config.data.val)
        for source in tasks.val
    ]
    max_seq_len = max(kept.max_prompt_len for kept in (*train, *val))
    max_seq_len += 0 if config.algorithm.offline else config.rollout.max_new_tokens
    context = _context_limit(config, architecture)
    seed = config.run.seed if config.data.shuffle else None
    return PreparedTasks(
        TaskSampler([kept.source for kept in train], length_filter, seed),
        [
            q
            for kept in val
            for q in map(length_filter.fit, length_filter.tokenize(kept.source))
            if q
        ],
        context.tokens if context and config.is_multi_turn else max_seq_len,
    )


def _context_limit(config: Config, architecture: Any) -> TokenLimit | None:
    """Return the tightest limit on a whole sequence, if there is one."""
    limits = [TokenLimit(config.env.max_tokens, "`env.max_tokens`")] if config.is_multi_turn else []
    if (context := context_length(architecture)) is not None:
        limits.append(TokenLimit(context, "the model's context"))
    return min(limits, default=None)


def _prompt_limit(config: Config, context: TokenLimit | None) -> TokenLimit | None:
    """Return the tightest limit on a prompt, leaving room in the context for the response."""
    new, limits = config.rollout.max_new_tokens, []
    if config.algorithm.offline:
        max_tokens = config.data.max_tokens
        limits = [TokenLimit(max_tokens, "`data.max_tokens`")] if max_tokens else []
        return min(filter(None, [context, *limits]), default=None)
    if config.data.max_prompt_tokens is not None:
        limits.append(TokenLimit(config.data.max_prompt_tokens, "`data.max_prompt_tokens`"))
    if context is not None:
        whole = f"{context.source} of {context.tokens}"
        if new >= context.tokens:
            raise UserError(
                f"`rollout.max_new_tokens` is {new}, which leaves no room for a prompt in {whole} "
                "tokens. Lower it."
            )
        limits.append(TokenLimit(context.tokens - new, f"{whole}, less `rollout.max_new_tokens`"))
    return min(limits, default=None)


def check_model_settings(config: Config, generation: Any, chat: ChatFormat) -> None:
    """Log the consequences of the model and the config that a user might not expect."""
    if not chat.tokenizer.chat_template:
        if config.data.template_kwargs:
            raise UserError("`data.template_kwargs` is set, but the model has no chat template.")
        log.info("The model has no chat template, so prompts are plain text.")
    if config.model.chat_template and chat.features.closes_turns and not chat.features.end_of_turn:
        log.warning(
            "`model.chat_template` ends a reply with text that is not a special token of this "
            "tokenizer, so sampling will not stop there. Use a template made for this tokenizer."
        )
    if config.algorithm.offline:
        return
    if config.critic.warmup_steps >= config.train.steps > 0:
        log.warning("`critic.warmup_steps` covers every step, so the model itself will not change.")
    if config.algorithm.kl_estimator == "k1" and config.algorithm.kl_in == "loss":
        log.warning(
            "The k1 KL estimator has an expected gradient of 0 in the loss, so it does not "
            "constrain the policy. Set `algorithm.kl_estimator` to k2 or k3."
        )
    if chat.tools and not chat.renderer.has_native_tools:
        log.info(
            "The chat template has no tool-call format that Burnish can parse, so Burnish "
            "describes the tools in the prompt itself."
        )
    if not chat.end_tokens and not config.rollout.stop:
        log.warning("The model names no end token, so no response will stop. Set `rollout.stop`.")
    if any("\\n" in stop for stop in config.rollout.stop):
        log.warning(
            r"""`rollout.stop` has a backslash and an n. A newline is 'rollout.stop=["\n"]'."""
        )
    suggested = generation.to_diff_dict()
    if ignored := [key for key in _SAMPLING_KEYS if suggested.get(key) is not None]:
        log.info("Sampling follows `rollout`, not the model's own %s.", ", ".join(ignored))
    if config.rollout.temperature == 0 or config.rollout.top_k == 1:
        log.warning(
            "Sampling is greedy, so a group's responses are identical, and there is nothing to "
            "learn from. Raise `rollout.temperature` or `rollout.top_k`."
        )
