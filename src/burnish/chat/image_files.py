"""Loads and validates an image, from any of the forms in which datasets and APIs give one.

Each function raises `ValueError` with a message that completes a sentence such as "`messages` has
an image that ...". No URL is ever fetched, and a path is read only if the caller gives a folder.
"""

import base64
import io
import re
from collections.abc import Mapping
from importlib.resources.abc import Traversable
from pathlib import Path, PurePath
from typing import Any, Protocol
from urllib.parse import unquote

from burnish.errors import first_line, import_extra
from burnish.images import FORMATS, Image, is_as_stored, open_file

MAX_PIXELS, MAX_BYTES = 2**26, 2**26
_SOURCE_FIELDS = ("bytes", "data", "base64", "image", "image_url", "source", "url", "path")
_SIZE_FIELDS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_ENCODED = re.compile(r"data:[\w/.+-]*(?:;[\w=-]+)*;base64,|(?=/9j/|iVBORw0K|R0lGOD|UklGR)")
"""The start of a data URL, or of a JPEG, PNG, GIF or WebP file in plain base64."""
_URL = re.compile(r"(?!file:)[a-z][a-z0-9]+://")
_FILE_NAME = re.compile(r"(?i)\.(?:png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|p[bgp]m|heic|svg)\s*$")
_MAX_REMEMBERED = 2**14
_valid_digests: set[str] = set()
"""The digests of images that passed validation. They are cached because an agent resends its whole
history with each request."""


class Folder(Protocol):
    """Where relative image paths start: a `Path`, or a folder in an archive or on the Hub."""

    def joinpath(self, path: Path, /) -> Traversable: ...


def is_image_object(value: Any) -> bool:
    """Return whether `value` is a PIL image or an `Image`. This does not import Pillow."""
    return isinstance(value, Image) or any(x.__module__ == "PIL.Image" for x in type(value).__mro__)


def looks_like_image(value: Any) -> bool:
    """Return whether a cell holds bytes, base64 image data, or the name of an image file.

    An `image` column may hold something else, such as the Docker image `python:3.12`.
    """
    source = find_source(value)
    if isinstance(source, str):
        return bool(_ENCODED.match(source) or _FILE_NAME.search(source.partition("?")[0]))
    return isinstance(source, bytes)


def is_url(value: Any) -> bool:
    return isinstance(source := find_source(value), str) and bool(_URL.match(source))


def find_source(value: Any) -> Any:
    """Return the image data, path or URL inside a message part or a `datasets` cell.

    Returns None for an empty part such as `{"type": "image"}`, which only marks an image's
    position.
    """
    while isinstance(value, Mapping):
        if name := next((name for name in _SIZE_FIELDS if value.get(name)), None):
            raise ValueError(f"has an image with its own `{name}`. Use `model.processor_kwargs`")
        value = next((value[name] for name in _SOURCE_FIELDS if value.get(name)), None)
    return value


def read_image(value: Any, folder: Folder | None) -> Image:
    """Read an image's bytes, without validating them. Relative paths start from `folder`."""
    match source := find_source(value):
        case Image():
            return source
        case bytes() | bytearray():
            return Image(bytes(source))
        case str() if start := _ENCODED.match(source):
            try:
                return Image(base64.b64decode(source[start.end() :]))
            except ValueError:
                raise ValueError("has an image that is not valid base64") from None
        case str() | PurePath() if folder and not is_url(source):
            return _read_file(str(source), folder)
        case _ if is_image_object(source):
            return _encode_pil(source)
        case _ if folder is None:
            raise ValueError(
                "has an image that is not given as base64 data. URLs, paths and file ids are "
                "never opened, so send the image itself"
            )
        case str():
            raise ValueError("has an image's URL, which is never fetched. Download it first")
    raise ValueError(f"has an image that is not a path, bytes or a PIL image: {value!r:.80}")


def load_image(value: Any, folder: Folder | None) -> Image:
    """Read an image, and check that it is within the limits and decodes."""
    pil = import_extra("PIL", "vision", "An image")
    image = read_image(value, folder)
    if image.digest in _valid_digests:
        return image
    too_large = f"has an image of over {MAX_PIXELS // 10**6} million pixels. Scale it down"
    try:
        with open_file(image.data) as file:
            # A phone's JPEG, which Pillow calls MPO, has a preview as its second frame.
            is_sequence = getattr(file, "is_animated", False) and file.format != "MPO"
            fits = file.width * file.height <= MAX_PIXELS
            if fits and not is_sequence:
                file.draft(None, (1, 1))  # A JPEG is checked much faster at a smaller size.
                file.load()
                low, high = file.getextrema() if file.mode == "I" else (0, 0)
                has_known_range = file.mode != "F" and low >= 0 and high < 2**16
    except pil.UnidentifiedImageError:
        raise ValueError(f"has an image that is not a {', '.join(FORMATS)} file") from None
    except pil.Image.DecompressionBombError:
        raise ValueError(too_large) from None
    except Exception as error:  # Each of Pillow's decoders raises its own types.
        raise ValueError(f"has an image that is corrupt ({first_line(error)})") from None
    if not fits:
        raise ValueError(too_large)
    if is_sequence:
        raise ValueError("has an image with several frames or pages. Save the one to show")
    if not has_known_range:
        raise ValueError("has an image of floats or 32-bit integers. Save it with 8 or 16 bits")
    if len(_valid_digests) > _MAX_REMEMBERED:
        _valid_digests.clear()
    _valid_digests.add(image.digest)
    return image


def to_data_url(image: Image) -> str:
    """Return a PNG or JPEG data URL that decodes to the same pixels as `Image.to_pil` gives."""
    with open_file(image.data) as file:
        kind = str(file.format).lower()
        if kind not in ("png", "jpeg") or not is_as_stored(file):
            image, kind = _encode_pil(image.to_pil()), "png"
    return f"data:image/{kind};base64,{base64.b64encode(image.data).decode()}"


def _read_file(name: str, folder: Folder) -> Image:
    name = unquote(name.removeprefix("file://")) if name.startswith("file://") else name
    data = None
    try:
        given = Path(name.strip().replace("\\", "/")).expanduser()
        path = given if given.is_absolute() else folder.joinpath(given)
        if path.is_file():
            with path.open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except Exception as error:  # Disks, archives and the Hub each have their own errors.
        cause = first_line(error).removesuffix(".")
        raise ValueError(f"has an image that cannot be read, {name:.300}: {cause}") from None
    if data is None:
        raise ValueError(f"has an image that is missing: there is no file at {path!s:.300}")
    if len(data) > MAX_BYTES:
        raise ValueError(f"has an image of over {MAX_BYTES >> 20} MiB, {path}. Scale it down")
    return Image(data)


def _encode_pil(picture: Any) -> Image:
    """Save a PIL image without loss, and with the EXIF data that says how it is rotated."""
    buffer = io.BytesIO()
    try:
        if picture.mode in ("I", "F"):
            picture.save(buffer, "TIFF")
        else:
            fits_png = picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")
            saved = picture if fits_png else picture.convert("RGBA")
            saved.save(buffer, "PNG", compress_level=1, exif=picture.getexif())
    except Exception as error:  # An image that was opened from a file is decoded only now.
        raise ValueError(f"has an image that is corrupt ({first_line(error)})") from None
    return Image(buffer.getvalue())
