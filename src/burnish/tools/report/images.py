"""Embeds the thumbnails that a run's stored responses refer to, up to a limit on their size."""

import base64
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from burnish.tools.report import JsonObject

_DIGEST = re.compile(r"[0-9a-f]{32}")
_JPEG_SIGNATURE = b"\xff\xd8\xff"


def embed_images(
    folder: Path, tables: Sequence[JsonObject], requested_steps: Collection[int], byte_budget: int
) -> dict[str, str]:
    """Map image digests to data URLs that take at most `byte_budget` together.

    The images of `requested_steps` come first, then those of each step's first group, each step's
    second group, and so on. An image that does not fit, or whose file is missing, is left out.
    """
    groups = [(table["step"], group) for table in tables for group in table["groups"]]
    groups.sort(key=lambda pair: (pair[0] not in requested_steps, pair[1]["number"]))
    owners = (owner for _, group in groups for owner in (group, *group["responses"]))
    urls = {}
    for digest in dict.fromkeys(digest for owner in owners for digest in owner.get("images", ())):
        if data := _read_thumbnail(folder, digest, max_bytes=byte_budget * 3 // 4):
            urls[digest] = f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"
            byte_budget -= len(urls[digest])
    return urls


def _read_thumbnail(folder: Path, digest: str, max_bytes: int) -> bytes | None:
    """Read a thumbnail, or return None if it is missing, too large or not a JPEG.

    The digest comes from a table, so it is validated to keep it from naming any other file.
    """
    with suppress(OSError):
        file = folder / f"{digest}.jpg"
        if _DIGEST.fullmatch(digest) and file.is_file() and file.stat().st_size <= max_bytes:
            data = file.read_bytes()
            return data if data.startswith(_JPEG_SIGNATURE) else None
    return None
