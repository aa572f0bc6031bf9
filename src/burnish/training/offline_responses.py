"""Tokenizes a dataset's responses into trajectories, for SFT, DPO and reward models."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from burnish.chat.chat_format import ChatFormat
from burnish.chat.renderer import Conversation
from burnish.errors import UserError
from burnish.model.prefix_tree import common_prefix
from burnish.types import Message, Task, TokenIds, Trajectory


def render_turns(chat: ChatFormat, task: Task) -> list[Iterator[tuple[str, str]]]:
    """Render the trained assistant turns of each of a task's responses, as (prompt, reply) texts.

    Each turn's prompt is the text that the turn would be sampled from. If any turn has reasoning,
    the template's thinking mode is on for the whole task.
    """
    renderer = chat.renderer
    responses = [renderer.arrange_parallel_calls(response) for response in task.answer]
    thinks = any(renderer.split_reasoning(turn)[0] for response in responses for turn in response)
    prompt = replace(chat.conversation(task), thinking=thinks or None)

    def render(response: list[Message]) -> Iterator[tuple[str, str]]:
        for index, turn in enumerate(response):
            if turn["role"] == "assistant" and turn.get("weight") != 0:
                yield renderer.render_reply(prompt.followed_by(*response[:index]), turn)

    return [render(response) for response in responses]


def tokenize_replies(chat: ChatFormat, task: Task) -> list[list[Trajectory]]:
    """Tokenize each of the task's responses for SFT or DPO.

    Only the assistant's tokens are trained, including its end token. If a turn's prompt starts with
    the tokens of the previous turns, the turn extends their trajectory. Otherwise it starts a new
    one.
    """
    conversations = (chat.conversation(task).followed_by(*response) for response in task.answer)
    return list(map(partial(_tokenize_turns, chat), conversations, render_turns(chat, task)))


def tokenize_for_classifier(
    chat: ChatFormat, task: Task, pad: int | None
) -> list[list[Trajectory]]:
    """Tokenize each of the task's responses for a reward model.

    A classifier reads its score at the last token that is not `pad`. So each trajectory has the
    whole text as its prompt, and one dummy response token, which is scored from that position.
    """
    trajectories = []
    for response in task.answer:
        ids = chat.encode_for_classifier(task, response)["input_ids"]
        while len(ids) > 1 and ids[-1] == pad:
            ids.pop()
        trajectories.append([_make_trajectory(tuple(ids), (0,), frozenset())])
    return trajectories


def _tokenize_turns(
    chat: ChatFormat, conversation: Conversation, turns: Iterator[tuple[str, str]]
) -> list[Trajectory]:
    trajectories: list[Trajectory] = []
    origin, images = conversation.origin, chat.renderer.list_images(conversation)
    for prompt, reply in turns:
        context, whole = (
            chat.tokenize_with_images(text, images, origin) for text in (prompt, prompt + reply)
        )
        start = max(1, common_prefix(context, whole))
        ends = [index for index in range(start, len(whole)) if whole[index] in chat.end_tokens]
        whole = whole[: ends[-1] + 1] if ends else whole + chat.end_tokens[:1]
        if len(whole) <= start:
            raise UserError(f"{origin}: the assistant's turn has no tokens.")
        last = trajectories[-1] if trajectories else None
        done = last.prompt_ids + last.response_ids if last else ()
        if last and len(done) <= start and whole[: len(done)] == done:
            first = len(last.prompt_ids)
            observed = last.observed.union(range(len(done) - first, start - first))
            trajectories[-1] = _make_trajectory(whole[:first], whole[first:], observed)
        else:
            trajectories.append(_make_trajectory(whole[:start], whole[start:], frozenset()))
    if not trajectories:
        raise UserError(f"{origin}: every assistant turn has a `weight` of 0.")
    return trajectories


def _make_trajectory(prompt: TokenIds, response: TokenIds, observed: frozenset[int]) -> Trajectory:
    return replace(Trajectory.from_tokens(prompt, response, logprobs=()), observed=observed)
