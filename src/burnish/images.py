"""Images, and the tokens that stand for them in a sequence.

An image travels inside the token ids, as `ImageToken`s in place of the model's placeholder. Their
values come from the image's hash. So the prefix tree, the prefix cache and everything else that
compares, slices or joins token ids keeps two images apart without knowing about them.
"""

import hashlib
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
"""The accepted file formats. Pillow supports more, but it would run Ghostscript to read EPS."""
_ORIENTATION, _QUARTER_TURNS = 0x0112, (5, 6, 7, 8)


@dataclass(frozen=True)
class Image:
    """The contents of an image file, such as a PNG or a JPEG."""

    data: bytes = field(repr=False)

    @cached_property
    def digest(self) -> str:
        """A 128-bit hash of the contents, in hexadecimal."""
        return hashlib.sha256(self.data).hexdigest()[:32]

    @cached_property
    def size(self) -> tuple[int, int]:
        """The width and height of the picture that `to_pil` gives."""
        with open_file(self.data) as file:
            # Pillow applies the EXIF rotation to the size of a TIFF, but not of other formats.
            is_turned = file.getexif().get(_ORIENTATION) in _QUARTER_TURNS and file.format != "TIFF"
            return file.size[::-1] if is_turned else file.size

    def __repr__(self) -> str:
        return f"<image {self.digest}>"

    def to_pil(self) -> Any:
        """Decode the image as a viewer shows it: upright, on a white background, in 8-bit RGB."""
        from PIL import Image, ImageOps

        picture: Any = ImageOps.exif_transpose(open_file(self.data))
        is_deep = picture.mode == "I" and picture.getextrema()[1] > 255
        if is_deep or picture.mode.startswith("I;16"):
            # Scale 16-bit samples down, since `convert` would clip them.
            picture = picture.convert("I").point(lambda value: value / 257 + 0.5)
        elif picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture.convert("RGB")

    def tokens(self, placeholder: int, count: int) -> tuple["ImageToken", ...]:
        """Return the tokens that replace the image's `count` placeholders, in order."""
        return tuple(ImageToken(self, index, count, placeholder) for index in range(count))


class ImageToken(int):
    """A token whose embedding is row `index` of an image's `count` features.

    Its value is negative and exceeds 64 bits. A tokenizer or a tensor therefore rejects it, so an
    image is never lost silently. Convert it with `plain_ids` for those.
    """

    image: Image
    index: int
    count: int
    placeholder: int
    """The id that the model's processor puts here: the `image_token_id` of the model's config."""

    def __new__(cls, image: Image, index: int, count: int, placeholder: int) -> Self:
        token = super().__new__(cls, index - int(f"1{image.digest}00000000", 16))
        token.image, token.index, token.count, token.placeholder = image, index, count, placeholder
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (self.image, self.index, self.count, self.placeholder)

    def __repr__(self) -> str:
        return f"<image {self.image.digest[:8]}: {self.index}>"


def open_file(data: bytes) -> Any:
    """Read the header of an image file, and return it as a PIL image that is not decoded yet."""
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=FORMATS)


def is_as_stored(file: Any) -> bool:
    """Return whether an opened PIL image is already upright, opaque, and RGB or grayscale."""
    is_upright = file.getexif().get(_ORIENTATION, 1) == 1
    return is_upright and file.mode in ("RGB", "L") and not file.has_transparency_data


def has_images(tokens: Sequence[int]) -> bool:
    """Return whether any of `tokens` is an `ImageToken`."""
    return min(tokens, default=0) < 0


def plain_ids(tokens: Sequence[int]) -> Sequence[int]:
    """Return `tokens` with the model's placeholder id in place of each `ImageToken`."""
    if not has_images(tokens):
        return tokens
    return tuple(t.placeholder if isinstance(t, ImageToken) else t for t in tokens)


def images_in(tokens: Iterable[int]) -> list[Image]:
    """Return the images that start in `tokens`, in order, including any repeats."""
    return [t.image for t in tokens if isinstance(t, ImageToken) and t.index == 0]


def find_image_ends(tokens: Sequence[int]) -> list[int]:
    """Return the position of each image's last token."""
    numbered = enumerate(tokens if has_images(tokens) else ())
    return [n for n, t in numbered if isinstance(t, ImageToken) and t.index == t.count - 1]
