"""Writing so that a kill or a full disk leaves either the old thing or the whole new one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from burnish.errors import BurnishError, first_line

_PARTIAL, _DISCARDED = ".partial-", ".discarded-"


@contextmanager
def publishing(target: Path) -> Iterator[Path]:
    """Gives a hidden path at which to make a file or folder, then renames that to `target`."""
    partial = target.with_name(_PARTIAL + target.name)
    with writing(target):
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            _delete(partial)
            yield partial
            for path in (*partial.rglob("*"), partial):
                _sync(path)
            if target.is_dir():
                discard(target)
            partial.replace(target)
            _sync(target.parent)
        finally:
            _delete(partial)


@contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except BurnishError:
        raise
    except Exception as error:  # safetensors, tokenizers and Arrow each report I/O in their own way
        raise BurnishError(
            f"Could not write {target}: {first_line(error)}. What was saved before is whole. If "
            "the disk is full, make room and try again."
        ) from error


def write_text(target: Path, text: str) -> None:
    with publishing(target) as partial:
        partial.write_text(text, encoding="utf-8")


def discard(target: Path) -> None:
    """Renames first, so that a half-deleted folder is never taken for a whole one."""
    hidden = target.with_name(_DISCARDED + target.name)
    _delete(hidden)
    target.rename(hidden)
    _delete(hidden)


def sweep(folder: Path) -> None:
    """Delete what a killed process left half done in `folder`."""
    for path in (*folder.glob(f"{_PARTIAL}*"), *folder.glob(f"{_DISCARDED}*")):
        _delete(path)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
