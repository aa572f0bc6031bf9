"""Images in chat messages. A message's content has an `IMAGE_MARK` for each of its `images`."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from burnish.chat.image_files import load_image, to_data_url
from burnish.images import Image
from burnish.types import Message, Prompt, Task, as_messages

IMAGE_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
_PLACEHOLDER = "<image>"
"""How verl's, LLaVA's and LLaMA-Factory's datasets mark an image's place, whatever the model."""


def list_images(messages: Iterable[Message]) -> list[Any]:
    return [image for message in messages for image in message.get("images", ())]


def map_images(messages: Iterable[Message], convert: Callable[[Any], Any]) -> list[Message]:
    """Return the messages with `convert` applied to each of their images, in order."""
    return [
        m | {"images": list(map(convert, m["images"]))} if "images" in m else m for m in messages
    ]


def load_images(messages: Iterable[Message], folder: Path | None) -> list[Message]:
    """Turn the images of parsed messages into valid `Image`s, as `load_image` does."""
    return map_images(messages, lambda value: load_image(value, folder))


def without_marks(text: str) -> str:
    """Replace any `IMAGE_MARK` in ordinary text, so that it is not mistaken for an image."""
    return text.replace(IMAGE_MARK, "\N{REPLACEMENT CHARACTER}")


def has_image_placeholders(messages: Sequence[Message]) -> bool:
    """Return whether the messages say where images go, with parts or with placeholders."""
    return any("images" in m or _count_placeholders(m) for m in messages)


def place_images(messages: Sequence[Message], images: Sequence[Any]) -> list[Message]:
    """Put `images` into the messages' empty image parts, or else at their `<image>` placeholders.

    If the messages have neither, the images go before the first user message's text. Raises
    `ValueError` if the number of images differs from the number of positions.
    """
    if not has_image_placeholders(messages):
        return prepend_images(messages, images)
    if not list_images(messages):
        messages = list(map(_placeholders_to_parts, messages))
    if (places := sum(image is None for image in list_images(messages))) != len(images):
        raise ValueError(
            f"has {len(images)} images for {places} `{_PLACEHOLDER}` placeholders or empty image "
            "parts. The two numbers should be equal"
        )
    remaining = iter(images)
    return map_images(messages, lambda image: next(remaining) if image is None else image)


def prepend_images(messages: Sequence[Message], images: Sequence[Any]) -> list[Message]:
    """Put `images` before the first user message's text, unless a message already has images."""
    if not images or list_images(messages):
        return list(messages)
    index = next((n for n, m in enumerate(messages) if m["role"] == "user"), len(messages) - 1)
    content = IMAGE_MARK * len(images) + without_marks(messages[index]["content"])
    changed = messages[index] | {"content": content, "images": list(images)}
    return [*messages[:index], changed, *messages[index + 1 :]]


def split_content(content: str, image_parts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split content into text parts, putting the next of `image_parts` at each `IMAGE_MARK`."""
    remaining, parts = iter(image_parts), list[dict[str, Any]]()
    for index, text in enumerate(content.split(IMAGE_MARK)):
        if index:
            parts += islice(remaining, 1)
        parts += [{"type": "text", "text": text}] if text else []
    return parts


def to_openai_messages(messages: Iterable[Message]) -> list[Any]:
    """Write each image as an `image_url` part with a data URL, so that the messages are JSON."""

    def convert(message: Message) -> Any:
        urls = map(to_data_url, message["images"])
        parts = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
        rest = {name: value for name, value in message.items() if name != "images"}
        return rest | {"content": split_content(message["content"], parts)}

    return [convert(message) if "images" in message else message for message in messages]


def to_openai_prompt(prompt: Prompt, images: Sequence[Image]) -> Any:
    """Convert a task's prompt to the form that an OpenAI client takes.

    A text prompt with images becomes a list of content parts, and a list of messages stays a list
    of messages.
    """
    messages = to_openai_messages(prepend_images(as_messages(prompt), images))
    return messages[0]["content"] if isinstance(prompt, str) else messages


def image_arguments(task: Task, parameters: Iterable[str]) -> dict[str, Any]:
    """Build the `image` and `images` keyword arguments for a user's function, as PIL images.

    `image` is the task's first image, and `images` is all of them. Each is included only if it is
    among the function's `parameters` and the task has images.
    """
    if not task.images or not (wanted := {"image", "images"}.intersection(parameters)):
        return {}
    pictures = [image.to_pil() for image in task.images]
    return {name: pictures[0] if name == "image" else pictures for name in wanted}


def _count_placeholders(message: Message) -> int:
    return 0 if message["role"] == "assistant" else message["content"].count(_PLACEHOLDER)


def _placeholders_to_parts(message: Message) -> Message:
    if not (count := _count_placeholders(message)):
        return message
    content = without_marks(message["content"]).replace(_PLACEHOLDER, IMAGE_MARK)
    return message | {"content": content, "images": [None] * count}
