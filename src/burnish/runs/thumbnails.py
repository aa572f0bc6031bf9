"""Keeps a small copy of each image that a run's saved rollouts refer to."""

import re
from collections.abc import Iterable
from pathlib import Path

from burnish.images import Image
from burnish.runs.atomic import atomic_output

_LONGEST_SIDE = 512
_NAME = re.compile(r"[0-9a-f]{32}\.jpg")


def write_thumbnails(folder: Path, images: Iterable[Image]) -> None:
    """Write each image that `folder` lacks as `DIGEST.jpg`."""
    for image in images:
        if not (file := folder / f"{image.digest}.jpg").exists():
            picture = image.to_pil()
            picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
            picture.info.clear()  # Drop the image's metadata, which may be private.
            with atomic_output(file) as partial:
                picture.save(partial, "JPEG", quality=85)


def find_new_thumbnails(names: Iterable[str], present: Iterable[str]) -> list[str]:
    """Return the thumbnail file names in `names` that are not in `present`.

    Other names are left out, because they are the user's own files.
    """
    return sorted(filter(_NAME.fullmatch, {*names} - {*present}))
