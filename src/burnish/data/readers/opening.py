"""Finds what a location in `data.train` or `data.val` names, and picks the reader for each file."""

import glob
import io
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, repeat
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import chardet

from burnish.config.env import VERIFIERS_PREFIX
from burnish.data import generated, in_memory
from burnish.data.readers import limits
from burnish.data.readers.arrow_rows import parquet_batches, read_batches
from burnish.data.readers.hub_datasets import is_saved_dataset, load_dataset
from burnish.data.readers.json_rows import read_json
from burnish.data.readers.rows import ReaderOptions, Rows
from burnish.data.readers.spreadsheets import read_csv, read_xlsx
from burnish.errors import UserError, first_line, import_extra
from burnish.redaction import public_name

log = logging.getLogger(__name__)

_FORMATS = ("jsonl", "json", "parquet", "csv", "tsv", "txt", "xlsx", "zip")
_ALIASES = {"ndjson": "jsonl", "pq": "parquet"}
_DATASET_ID = re.compile(r"(\w[\w.-]*)/[\w-]+(\.[\d-][\w-]*)*(\?\w+=.*)?")
_NOT_DATA = re.compile(r"/([._]|(readme|license)\.txt$)", re.IGNORECASE)
_SPLIT_WORDS = "train(?:ing)?|test(?:ing)?|validation|valid|val|dev|eval(?:uation)?|h[eo]ldout"
_SPLIT_NAME = re.compile(rf"(?<![a-z])(?:{_SPLIT_WORDS})(?:_[a-z]+)*(?![a-z])")
_SAMPLE_BYTES = 2**20
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-be utf-16-le utf-32 utf-32-be utf-32-le cp1252".split()
_OTHER_CODE_PAGES = (
    "cp874 cp932 cp949 cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 gb18030 big5hkscs"
).split()
"""Encodings that are never accepted automatically, but are given to chardet as candidates.
Otherwise chardet would mistake text in any of them for cp1252."""
_RECODE = "Save the file as UTF-8, or name its encoding, as in `data.encoding=cp1252`."
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"


def read_source(location: str, key: str, reader_options: ReaderOptions) -> Rows:
    """Read the rows of a source. `key` is the setting that holds `location`."""
    (name, options), label = parse_location(location), public_name(location)
    if location.startswith(("builtin:", "gym:", VERIFIERS_PREFIX)):
        rows = generated.generate_rows(name, options, key)
        return zip(repeat(f"{label}, task"), count(1), rows, repeat(0))
    if re.match(r"memory:(?!//)", location):
        return in_memory.read_rows(location, key)
    if is_dataset(location):
        return load_dataset(label, name, options, key)
    return _read_files(location, key, reader_options)


def parse_location(location: str) -> tuple[str, dict[str, str]]:
    """Split a location such as `hf:owner/name?split=test` into its name and its options."""
    name, _, query = location.removeprefix("hf:").partition("?")
    return name, dict(pair.partition("=")[::2] for pair in query.split("&") if pair)


def is_dataset(location: str) -> bool:
    """Whether a location is read with the `datasets` library."""
    is_explicit, name = re.match(r"hf:(?!//)", location), location.partition("?")[0]
    return bool(is_explicit) or is_hub_dataset_id(location) or is_saved_dataset(name)


def is_hub_dataset_id(location: str) -> bool:
    """Whether a location such as `openai/gsm8k` names a dataset on the Hub, and not a path."""
    match = _DATASET_ID.fullmatch(location)
    return bool(match and not format_of(location.partition("?")[0]) and not Path(match[1]).exists())


def _read_files(location: str, key: str, reader_options: ReaderOptions) -> Rows:
    """Read the files at a path, glob or URL in order of name, and those inside any archive.

    The location may end in `?split=NAME` or `?sheet=NAME`.
    """
    location, option, choice = (*re.split(r"\?(sheet|split)=", location, maxsplit=1), "", "")[:3]
    split = choice.lower() if option == "split" else ""
    reader_options = reader_options._replace(sheet=choice if option == "sheet" else "")
    is_url = re.match(r"[a-z][a-z0-9]+://", location)
    with _reporting_errors(key, location):
        names, folder, open_file = _list_remote(location, key) if is_url else list_local(location)
    if folder and not (names := [name for name in names if format_of(name) == "parquet"]):
        advice = f"For other files, give a glob such as '{folder}/*.jsonl'."
        raise UserError(f"`{key}`: {folder} is a folder with no Parquet files. {advice}")
    if not names:
        place = location if is_url else Path(location).expanduser().absolute()
        raise UserError(f"`{key}`: there is no file at {place}.")
    if unknown := [name for name in names if not format_of(name)]:
        raise UserError(f"`{key}`: cannot read {unknown[0]}. Give a .{', .'.join(_FORMATS)} file.")
    budget, splits = limits.SizeBudget(), set[str]()
    root = os.path.commonprefix(names).rpartition("/")[0]
    for stored_name in names:
        with _reporting_errors(key, stored_name), open_file(stored_name) as stored:
            for name, file in limits.unpack(io.BufferedReader(stored), stored_name, budget):
                inner_path = name[len(folder or stored_name) :]
                if not format_of(name) or _NOT_DATA.search(inner_path):
                    continue
                # The user chose a glob's files, so their names only count if a split is asked for.
                path = inner_path or (name.removeprefix(root) if split else "")
                splits.add(file_split := "/".join(dict.fromkeys(_SPLIT_NAME.findall(path.lower()))))
                if file_split == split if split else len(splits) == 1:
                    with _reporting_errors(key, name):
                        yield from _read_file(
                            file, public_name(name), inner_path, reader_options, budget
                        )
    if split not in splits if split else len(splits) > 1:
        found = ", ".join(sorted(x or "(no name)" for x in splits))
        advice = f"Name one, as in '{location}?split={max(splits, default='')}'."
        advice = advice if any(splits) else "Remove `?split=`, which goes by the files' names."
        raise UserError(f"`{key}`: {location} holds the splits {found}. {advice}")


def _read_file(
    file: Any, name: str, inner_path: str, reader_options: ReaderOptions, budget: limits.SizeBudget
) -> Rows:
    """Read one file. `inner_path` is its path in the folder or archive that the user named."""
    if (kind := format_of(name)) == "xlsx":
        return read_xlsx(file, name, reader_options, budget)
    if reader_options.sheet:
        raise UserError(f"{name} is not an Excel workbook. Remove `?sheet={reader_options.sheet}`.")
    if kind == "parquet":
        return read_batches(parquet_batches(file, name, budget), name, _partitions(inner_path))
    if kind == "zip" or file.peek(4).startswith((limits.ZIP, limits.PARQUET, _OLD_EXCEL)):
        raise UserError(f"{name} is not text or a zip archive. Give it its true extension.")
    lines = _read_lines(file, name, reader_options.encoding)
    if kind in ("json", "jsonl"):
        return read_json(lines, name, reader_options)
    return read_csv(lines, name, reader_options, "," if kind == "csv" else "\t")


def format_of(name: str) -> str | None:
    name = name.partition("?")[0] if name.startswith(("http://", "https://")) else name
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix[1:]
    return suffix if suffix in _FORMATS else _ALIASES.get(suffix)


def list_local(location: str) -> tuple[list[str], str, Callable[[str], Any]]:
    """List the files at a local path or glob.

    Returns their paths, the folder's path ("" unless `location` is a folder), and a function that
    opens a file.
    """
    path = Path(location).expanduser()
    folder = os.fspath(path) if path.is_dir() else ""
    pattern = f"{glob.escape(folder)}/**" if folder else os.fspath(path)
    found = [pattern] if path.is_file() else glob.glob(pattern, recursive=True)  # noqa: PTH207
    return sorted(filter(os.path.isfile, found)), folder, partial(open, mode="rb")


def _list_remote(url: str, key: str) -> tuple[list[str], str, Callable[[str], Any]]:
    import fsspec

    if url.startswith(("s3://", "s3a://")):
        import_extra("s3fs", "s3", f"`{key}`: reading {url}")
    system, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
    is_glob = "*" in path or ("?" in path and not url.startswith("http"))
    found, folder = dict[str, Any](), ""
    with suppress(FileNotFoundError):
        found = system.glob(path, detail=True) if is_glob else {path: system.info(path)}
    if path in found and found[path]["type"] == "directory":
        found, folder = system.find(path, detail=True), system.unstrip_protocol(path).rstrip("/")
    names = sorted(system.unstrip_protocol(x) for x in found if found[x]["type"] == "file")
    return names, folder, partial(system.open, mode="rb")


def _partitions(path: str) -> dict[str, str | None]:
    """Return the columns that a partitioned Parquet dataset keeps in its `name=value` folders."""
    pairs = (map(unquote, pair) for pair in re.findall(r"([^/=]+)=([^/]*)/", path))
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


def _read_lines(file: Any, name: str, given: str | None) -> Iterator[str]:
    """Decode a text file into lines. A line over `limits.MAX_ROW_SIZE` is yielded in pieces."""
    file, number = io.BufferedReader(file, _SAMPLE_BYTES + 4), 1  # UTF-8 takes up to 4 bytes.
    encoding = given or _detect_encoding(file.peek())
    if guessed := not given and encoding == "cp1252":
        log.warning("%s is not UTF-8, so it is read as Windows-1252. See `data.encoding`.", name)
    try:
        # The decoder reads ahead, so invalid bytes are escaped in order to report their line.
        text = io.TextIOWrapper(file, encoding, "surrogateescape")
        for line in iter(partial(text.readline, limits.MAX_ROW_SIZE + 1), ""):
            if not line.isascii():
                line.encode()  # This raises an error if a byte was escaped.
            if guessed and not line.encode(encoding).decode("utf-8", "ignore").isascii():
                raise UserError(f"{name}, line {number} is UTF-8, but the rest is not. {_RECODE}")
            yield line.removeprefix("\ufeff") or "\n"  # Joined files have a BOM for each part.
            number += line[-1] == "\n"
    except LookupError:
        raise UserError(f"`data.encoding`: there is no text encoding `{encoding}`.") from None
    except UnicodeError:
        raise UserError(f"{name}, line {number}: not valid {encoding.upper()}. {_RECODE}") from None


def _detect_encoding(sample: bytes) -> str:
    """Return chardet's answer if it is one of `_ENCODINGS`, and otherwise UTF-8."""
    if sample[:_SAMPLE_BYTES].isascii() and b"\0" not in sample:
        return "utf-8"  # This saves loading 35 MB of chardet's models.
    candidates = (*_ENCODINGS, *_OTHER_CODE_PAGES)
    found = chardet.detect(
        sample, max_bytes=len(sample), include_encodings=candidates, compat_names=False
    )["encoding"]
    return found if found in _ENCODINGS else "utf-8"


@contextmanager
def _reporting_errors(key: str, name: str) -> Iterator[None]:
    """Turn any failure within the block into a `UserError` that names the file."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each kind of storage, compression and format has its own errors.
        raise UserError(f"`{key}`: cannot read {public_name(name)}: {first_line(error)}") from None
