"""The `builtin:shapes` tasks: drawings of one shape, whose color the model has to name."""

import io
import random
from typing import Literal

from burnish.data.readers.rows import Row
from burnish.errors import import_extra

_QUESTION = "What color is the shape? Answer with one word."
_COLORS = ("red", "orange", "yellow", "green", "blue", "purple")
_SIDES = (3, 4, 5, 64)
_IMAGE_PIXELS, _MIN_RADIUS, _MAX_RADIUS = 128, 16, 36
_ROWS = {"train": 600, "test": 96}


def shape_rows(split: Literal["train", "test"]) -> list[Row]:
    """Draw a split's images, with each color equally often."""
    import_extra("PIL", "vision", f"builtin:shapes-{split}")
    rng = random.Random(split)
    colors = _COLORS * (_ROWS[split] // len(_COLORS))
    return [
        {"image": _draw(color, rng), "question": _QUESTION, "answer": color} for color in colors
    ]


def _draw(color: str, rng: random.Random) -> bytes:
    from PIL import Image, ImageDraw

    radius = rng.randint(_MIN_RADIUS, _MAX_RADIUS)
    x, y = (rng.randint(radius, _IMAGE_PIXELS - radius) for _ in "xy")
    picture = Image.new("RGB", (_IMAGE_PIXELS, _IMAGE_PIXELS), "white")
    sides, rotation = rng.choice(_SIDES), rng.randrange(360)
    ImageDraw.Draw(picture).regular_polygon((x, y, radius), sides, rotation, fill=color)
    picture.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
