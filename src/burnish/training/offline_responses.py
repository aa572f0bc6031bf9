"""Responses that were given, not sampled, as trajectories."""

import json
from dataclasses import replace
from typing import Any

from burnish.chat.chat_format import ChatFormat
from burnish.chat.classifier_input import classifier_inputs
from burnish.errors import UserError
from burnish.model.prefix_tree import common_prefix
from burnish.types import Message, Task, TokenIds, Trajectory


def as_replies(chat: ChatFormat, task: Task) -> list[list[Trajectory]]:
    """For each of the task's responses. Only the assistant's tokens count, with its end token.

    Each turn is in the context that the template would give it when it is the last. Where that
    continues the turns before it, they are one trajectory.
    """
    opening = chat.opening(task.prompt)
    if tools := task.columns.get("tools"):
        bare, chat = chat, _with_tools(chat, tools, task.origin)
        if chat.render(opening, task.origin) == bare.render(opening, task.origin):
            raise UserError(f"{task.origin}: the chat template does not show the row's `tools`.")
    return [_turns(chat, opening, response, task.origin) for response in task.answer]


def _with_tools(chat: ChatFormat, tools: Any, origin: str) -> ChatFormat:
    try:
        schemas = json.loads(tools) if isinstance(tools, str) else tools
    except ValueError:
        raise UserError(f"{origin}: `tools` should be a list of JSON schemas.") from None
    return replace(chat, template_kwargs={**chat.template_kwargs, "tools": schemas})


def as_verdicts(chat: ChatFormat, task: Task, pad: int | None) -> list[list[Trajectory]]:
    """For each response, one that scores just what follows the token that a classifier reads.

    That is the last token, short of any that equal the `pad` token.
    """
    opening, made = chat.opening(task.prompt), []
    for response in task.answer:
        chat.render([*opening, *response], task.origin)  # for its message, if it refuses them
        ids = classifier_inputs(chat.tokenizer, opening, response)["input_ids"]
        while len(ids) > 1 and ids[-1] == pad:
            ids.pop()
        made.append([_trajectory(tuple(ids), (0,), frozenset())])
    return made


def _turns(
    chat: ChatFormat, opening: list[Message], response: list[Message], origin: str
) -> list[Trajectory]:
    made: list[Trajectory] = []
    for number, message in enumerate(response):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        context, whole = chat.tokenize(
            _texts(chat, [*opening, *response[:number]], message, origin)
        )
        start = max(1, common_prefix(context, whole))
        ends = [place for place in range(start, len(whole)) if whole[place] in chat.end_tokens]
        whole = whole[: ends[-1] + 1] if ends else whole + chat.end_tokens[:1]
        if len(whole) <= start:
            raise UserError(f"{origin}: the chat template leaves out the assistant's turn.")
        last = made[-1] if made else None
        done = last.prompt_ids + last.response_ids if last else ()
        if last and len(done) <= start and whole[: len(done)] == done:
            first = len(last.prompt_ids)
            observed = last.observed.union(range(len(done) - first, start - first))
            made[-1] = _trajectory(whole[:first], whole[first:], observed)
        else:
            made.append(_trajectory(whole[:start], whole[start:], frozenset()))
    if not made:
        raise UserError(f"{origin}: every turn of the assistant's has a `weight` of 0.")
    return made


def _texts(chat: ChatFormat, before: list[Message], turn: Message, origin: str) -> list[str]:
    """Up to where the turn would be sampled, and to its end."""
    context = chat.render(before, origin)

    def through(turn: Message) -> str:
        if not chat.tokenizer.chat_template:
            return context + turn["content"]
        return chat.render([*before, turn], origin, generate=False)

    plain = {name: value for name, value in turn.items() if name != "tool_calls"}
    if turn.get("tool_calls") and through(turn) == through(plain):
        raise UserError(
            f"{origin}: the chat template does not show `tool_calls`. Write them in the content."
        )
    return [context, through(turn)]


def _trajectory(prompt: TokenIds, response: TokenIds, observed: frozenset[int]) -> Trajectory:
    return Trajectory(prompt, response, (), "", "", "stop", 0, observed)
