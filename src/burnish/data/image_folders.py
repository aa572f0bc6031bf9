"""Finds the folder from which a row's relative image paths start."""

import os
import re
import zipfile
from functools import cached_property
from importlib.resources.abc import Traversable
from pathlib import Path

from burnish.chat.image_files import Folder
from burnish.data.readers.opening import is_dataset, parse_location


def find_image_folder(source: str) -> Folder:
    """Return the folder of a data file, or the root of a Hugging Face dataset.

    For rows that come from neither, such as rows from Python, it is the working directory.
    """
    if is_dataset(source):
        name, options = parse_location(source)
        root = Path(name).expanduser().absolute()
        return root if root.is_dir() else _HubFolder(name, options.get("revision"))
    if re.match(r"(?!file:)[a-z][a-z0-9]+://", source):
        return _RemoteFolder()
    file = Path(source.removeprefix("file://")).absolute()
    if archive := next(filter(os.path.isfile, file.parents), None):
        return _ZipFolder(archive.resolve(), file.parent.relative_to(archive))
    return file.parent if os.path.isfile(file) else Path.cwd()  # noqa: PTH113


class _ZipFolder:
    """A folder inside a zip archive. Its images are read without extracting the archive."""

    def __init__(self, archive: Path, inner_folder: Path) -> None:
        self._archive, self._folder = archive, archive / inner_folder

    @cached_property
    def _root(self) -> zipfile.Path:
        return zipfile.Path(self._archive)

    def joinpath(self, path: Path, /) -> Traversable:
        path = Path(os.path.normpath(self._folder / path))
        if not path.is_relative_to(self._archive):
            return path
        return self._root / path.relative_to(self._archive).as_posix()


class _HubFolder:
    """A dataset's repository on the Hub. Each image is downloaded once, into the Hub's cache."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self._repository, self._revision = repository, revision
        self._downloaded: dict[Path, str] = {}

    def joinpath(self, path: Path, /) -> Traversable:
        from huggingface_hub import hf_hub_download

        if ".." in path.parts:
            raise ValueError(f"a path must start from the root of {self._repository}, without `..`")
        if path not in self._downloaded:
            self._downloaded[path] = hf_hub_download(
                self._repository, path.as_posix(), repo_type="dataset", revision=self._revision
            )
        return Path(self._downloaded[path])


class _RemoteFolder:
    """The folder of a data file that has a URL. Images are not fetched from there."""

    def joinpath(self, path: Path, /) -> Traversable:
        raise ValueError("its path is relative to a remote file. Download the data and its images")
