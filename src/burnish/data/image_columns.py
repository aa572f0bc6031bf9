"""Finds a dataset's images, in columns or in messages, and puts them into its tasks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from burnish.chat.image_files import find_source, is_url, looks_like_image
from burnish.chat.image_parts import has_image_placeholders, list_images, map_images, place_images
from burnish.chat.literals import is_blank, parse_literal
from burnish.data.columns import HIDING_ADVICE, Column, ColumnFinder, read_column
from burnish.data.readers.rows import Row
from burnish.types import Message, Prompt, as_messages

_IMAGE_COLUMNS = ("image", "images")


def find_image_columns(columns: ColumnFinder, image_key: str | None) -> list[Column]:
    """Return the column that `data.image_key` names, or else any `image` and `images` columns."""
    if image_key is not None:
        named = image_key and columns.find_for_setting("data.image_key", image_key, ())
        return [named] if named else []

    def fits(value: Any) -> bool:
        return holds_images(value) or any(map(is_url, _list_values(value)))

    return list(filter(None, (columns.find_by_content([name], fits) for name in _IMAGE_COLUMNS)))


def holds_images(value: Any) -> bool:
    """Return whether a cell holds an image, or a list of images."""
    with suppress(ValueError):
        return any(map(looks_like_image, _list_values(value)))
    # An image part with a size field such as `max_pixels` raises above. It counts as an image, so
    # that the error is reported when the row is read.
    return isinstance(value, dict | list)


def attach_images(
    row: Row,
    columns: Sequence[Column],
    prompt: Prompt,
    responses: Sequence[list[Message]],
    load: Callable[[Any], Any],
) -> tuple[Prompt, list[list[Message]], list[Any]]:
    """Load a row's images, and put them into its prompt and responses.

    Returns the prompt, the responses and the prompt's images. If no message has an image part or an
    `<image>` placeholder, the prompt is returned unchanged, so a text prompt stays text. `load` is
    called once for each image in `columns`. Raises `ValueError`.
    """
    try:
        images = [
            image
            for column in columns
            for image in read_column(row, column, lambda cell: list(map(load, _list_values(cell))))
        ]
    except ValueError as error:
        raise ValueError(f"{error}. {HIDING_ADVICE}") from None

    def load_parts(messages: Sequence[Message]) -> list[Message]:
        return map_images(messages, lambda value: None if value is None else load(value))

    try:
        start = load_parts(as_messages(prompt))
        whole = [[*start, *load_parts(response)] for response in responses or [[]]]
        if not any(map(has_image_placeholders if columns else list_images, whole)):
            return prompt, list(responses), images
        whole = [place_images(messages, images) for messages in whole]
    except ValueError as error:
        raise ValueError(f"the row {error}") from None
    start, placed = whole[0][: len(start)], [messages[len(start) :] for messages in whole]
    return start, placed[: len(responses)], list_images(start)


def _list_values(cell: Any) -> list[Any]:
    """Return each image of a cell. In a CSV file, a list of paths is written as text."""
    if isinstance(cell, str) and cell.lstrip().startswith(("['", '["', "[]", "[{")):
        cell = parse_literal(cell)
    values = cell if isinstance(cell, list) else [cell]
    return [value for value in values if not is_blank(find_source(value))]
