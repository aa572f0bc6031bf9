"""`DataSource`: one dataset as a sequence of tasks."""

import copy
import hashlib
import json
import secrets
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from burnish.chat.choices import MultipleChoiceTask
from burnish.chat.image_files import Folder, load_image, read_image
from burnish.chat.image_parts import list_images, prepend_images
from burnish.config.fields import SourceConfig
from burnish.config.schema import DataConfig
from burnish.data.duplicates import PromptIndex, with_system_and_tools
from burnish.data.image_columns import attach_images
from burnish.data.prompts import Tools, last_text
from burnish.data.readers.opening import read_source
from burnish.data.readers.rows import Row
from burnish.data.row_formats import RowFormat, RowMigration
from burnish.data.table import RowTable
from burnish.errors import UserError
from burnish.images import Image
from burnish.redaction import REDACTED, public_name
from burnish.types import Prompt, Task, as_messages

_INHERITED = (
    "prompt_key",
    "answer_key",
    "image_key",
    "prompt_template",
    "encoding",
    "hidden_columns",
    "choice_answers",
)
_SEPARATOR = secrets.token_hex(8)
_DECODING_THREADS = 8
_PIXELS_PER_CHARACTER = 200
"""How many pixels of an image count as one character in a prompt's estimated length. A token is
about 4 characters, or 28 x 28 pixels."""

_canonical = json.JSONEncoder(sort_keys=True, default=str, check_circular=False).encode


class _ParsedRow(NamedTuple):
    prompt: Prompt
    answer: Any
    system: str | None
    tools: Tools
    images: Sequence[Any] = ()


class DataSource:
    """The tasks of one entry of `data.train` or `data.val`.

    Every row is validated on loading, but stays compressed, and becomes a `Task` only when it is
    accessed. An image's file is read again then, so only the tasks in use hold images.
    """

    def __init__(
        self,
        config: SourceConfig,
        key: str,
        needs_prompt: bool,
        expected_columns: Sequence[str] = (),
        row_format: type[RowFormat] = RowFormat,
        env_columns: Collection[str] | None = None,
        migration: RowMigration | None = None,
        has_system_prompt: bool = False,
    ) -> None:
        """Read and validate all rows.

        `key` is the config key that names the source, for errors. `expected_columns` help to find
        the header. If `needs_prompt` is false, an environment makes the prompt from the columns
        `env_columns`, or from any column if `env_columns` is None. `migration` is given only to
        resume a run that an earlier version of Burnish started. `has_system_prompt` says whether
        `data.system_prompt` is set.
        """
        self.config = config
        self.name = config.name or public_name(config.path)
        reader_options = row_format.reader_options(config, expected_columns, migration)
        self._table = RowTable(read_source(config.path, key, reader_options))
        if not self._table:
            raise UserError(f"`{key}`: {config.path} has no rows.")
        self._migration = migration
        self.row_format = row_format(
            config, self._table, needs_prompt, env_columns, migration, has_system_prompt
        )
        self._unanswered: int | None = None
        self._index = PromptIndex(not needs_prompt, env_columns)
        self._trained_on = np.zeros(len(self._table), bool)
        self._image_columns = self.row_format.builder.image_columns
        self._image_digests: dict[int, str] = {}
        """The digests of a row's images, joined, for each row that has any."""
        self.digests, self.sizes = self._scan_rows(needs_prompt)
        """For each task: the first 8 bytes of its whole prompt's SHA-256, and that prompt's
        approximate length in characters."""
        self._rows: NDArray[Any] = np.arange(len(self._table), dtype=np.uint32)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Task:
        return self._task(int(self._rows[index]))

    def __iter__(self) -> Iterator[Task]:
        return (self._task(int(row)) for row in self._rows)

    def where(self, kept: NDArray[np.bool_]) -> Self:
        """Return a view of the tasks for which the mask `kept` is true."""
        subset = copy.copy(self)
        subset._rows = self._rows[kept]
        subset.digests, subset.sizes = self.digests[kept], self.sizes[kept]
        return subset

    def head(self, limit: int | None) -> Self:
        """Return a view of the first `limit` tasks, or of all if that is None."""
        return self.where(np.arange(len(self)) < (limit or len(self)))

    def trained_on_mask(self, train: Sequence["DataSource"]) -> NDArray[np.bool_]:
        """Return, for each of these evaluation tasks, whether `train` trains on its prompt."""
        return self._shared_with(train, held_out=True)

    def held_out_mask(self, val: Sequence["DataSource"]) -> NDArray[np.bool_]:
        """Return, for each of these training tasks, whether a source in `val` has its prompt."""
        return self._shared_with(val, held_out=False)

    def marked_trained_on(self, trained_on: NDArray[np.bool_]) -> Self:
        """Return a copy whose tasks have these values of `Task.trained_on`."""
        marked = copy.copy(self)
        marked._trained_on = np.zeros(len(self._table), bool)
        marked._trained_on[self._rows] = trained_on
        return marked

    def example_tasks(self) -> tuple[Task, Task | None]:
        """Return the unfiltered source's first task, and its first task with no answer, if any."""
        return self._task(0), None if self._unanswered is None else self._task(self._unanswered)

    def first_image_origin(self) -> str | None:
        """Return the origin of the unfiltered source's first row with an image, if any has one."""
        return self._table.origin(min(self._image_digests)) if self._image_digests else None

    def contents(self) -> Iterator[bytes]:
        """Yield the rows as concatenated JSON with sorted keys, for fingerprinting."""
        numbers = iter(self._rows)
        for rows in self._table.take(self._rows):
            if self._image_digests:
                rows = [self._with_digests(int(next(numbers)), values) for values in rows]
            yield b"".join(_encode_json(rows))

    def _shared_with(self, others: Sequence["DataSource"], held_out: bool) -> NDArray[np.bool_]:
        shared = np.zeros(len(self._table), bool)
        for other in others:
            shared[self._index.shared_rows(other._index, other._rows, held_out=held_out)] = True
        return shared[self._rows]

    def _task(self, row: int) -> Task:
        values, origin = self._table[row], self._table.origin(row)
        parsed = _ParsedRow(*self.row_format.read(values))
        if row in self._image_digests:
            parsed = self._load_images(row, values, parsed, partial(self._read_unchanged, row))
            for name, *inside in self._image_columns if parsed.images else ():
                own = list(parsed.images) if isinstance(values[name], list) else parsed.images[0]
                values = values if inside else values | {name: own}
        prompt, answer, system, tools, images = parsed
        trained_on = bool(self._trained_on[row])
        task = Task(
            prompt, answer, values, origin, self.name, trained_on, system, tools, (*images,)
        )
        choice_answers = self.row_format.choice_answers
        if choice_answers and (letter := choice_answers.letter(values, last_text(prompt))):
            return MultipleChoiceTask(**vars(task), answer_letter=letter)
        return self._migration.upgrade_task(task) if self._migration else task

    def _read_unchanged(self, row: int, value: Any, folder: Folder) -> Image:
        """Read one of a row's images again. Raises `UserError` if it has changed since loading."""
        image = read_image(value, folder)
        if image.digest not in self._image_digests[row]:
            raise UserError(
                f"{self._table.origin(row)}: the image {value!s:.300} has changed since the data "
                "was loaded. Restore the file, and run the same command again."
            )
        return image

    def _load_images(
        self, row: int, values: Row, parsed: _ParsedRow, load: Callable[[Any, Folder], Any]
    ) -> _ParsedRow:
        """Return the parsed row with each of its images replaced by the result of `load`."""
        folder, responses = self._table.folder(row), self.row_format.responses(parsed.answer)
        try:
            prompt, responses, images = attach_images(
                values, self._image_columns, parsed.prompt, responses, lambda x: load(x, folder)
            )
        except ValueError as error:
            raise UserError(f"{self._table.origin(row)}: {error}.") from None
        return parsed._replace(prompt=prompt, answer=responses or parsed.answer, images=images)

    def _check_images(self, row: int, values: Row, parsed: _ParsedRow) -> tuple[_ParsedRow, int]:
        """Validate a row's images.

        Returns the row with each image replaced by its digest, and the images' total number of
        pixels.
        """
        digests, pixels = [], []

        def check(value: Any, folder: Folder) -> str:
            image = load_image(value, folder)
            digests.append(image.digest)
            pixels.append(image.size[0] * image.size[1])
            return image.digest

        parsed = self._load_images(row, values, parsed, check)
        if parsed.images:
            parsed = parsed._replace(
                prompt=prepend_images(as_messages(parsed.prompt), parsed.images)
            )
        if digests:
            self._image_digests[row] = "".join(digests)
        return parsed, sum(pixels)

    def _with_digests(self, row: int, values: Row) -> Row:
        """Replace a row's images by their digests, so that their paths do not matter."""
        if row not in self._image_digests:
            return values
        names = [name for name, *inside in self._image_columns if not inside]
        return values | dict.fromkeys(names or ["images"], self._image_digests[row])

    def _read_block(self, first: int, block: list[Row]) -> list[tuple[_ParsedRow, int]]:
        """Parse and validate a block of rows, whose first has the index `first`.

        Returns each parsed row with the number of pixels in its images.
        """
        rows, has_images = [], bool(self._image_columns)
        for row, values in enumerate(block, first):
            try:
                rows.append(parsed := _ParsedRow(*self.row_format.read(values)))
            except ValueError as error:
                raise UserError(f"{self._table.origin(row)}: {error}.") from None
            has_images |= not isinstance(parsed.prompt, str) and bool(list_images(parsed.prompt))
            has_images |= any(map(list_images, self.row_format.responses(parsed.answer)))
        if not has_images or self._migration:
            return [(parsed, 0) for parsed in rows]
        with ThreadPoolExecutor(_DECODING_THREADS) as threads:
            return list(threads.map(self._check_images, count(first), block, rows))

    def _scan_rows(self, needs_prompt: bool) -> tuple[NDArray[np.uint64], NDArray[np.uint32]]:
        """Validate each row and index its prompt. Returns the prompts' digests and sizes."""
        digests, sizes = bytearray(), array("I")
        add, builder = self._index.add, self.row_format.builder
        # Another source may wrap the same columns in other template text, so such prompts are also
        # indexed without that text.
        has_fixed_text = bool(builder.fields) or len(builder.text_columns) > 1
        # With an environment, the index also compares a row's columns. Blank out the prompt's
        # column there, or the same prompt as text and as messages would count as two tasks.
        column = self.row_format.prompt or ()
        hidden = dict.fromkeys(column) if len(column) == 1 else {}
        for block in self._table.blocks():
            prompts: list[Any] = []
            parsed, pixels = zip(*self._read_block(len(sizes), block), strict=True)
            for row, values, (prompt, answer, system, tools, _) in zip(
                count(len(sizes)), block, parsed
            ):
                if answer is None and self._unanswered is None:
                    self._unanswered = row
                if not needs_prompt:
                    values = self._with_digests(row, values)
                columns = values if needs_prompt else values | hidden
                later_turns = self.row_format.later_turns(answer)
                if has_fixed_text:
                    bare = self.row_format.without_fixed_text(values, prompt)
                    add(
                        row,
                        with_system_and_tools(bare, system, tools),
                        answer,
                        columns,
                        later_turns,
                    )
                if system or tools:
                    prompt = with_system_and_tools(prompt, system, tools)
                add(row, prompt, answer, columns, later_turns)
                prompts.append(
                    prompt if needs_prompt else values
                )  # An environment reads any column.
            texts = _encode_json(prompts)
            digests += b"".join([hashlib.sha256(text).digest()[:8] for text in texts])
            sizes.extend(
                len(x) + n // _PIXELS_PER_CHARACTER for x, n in zip(texts, pixels, strict=True)
            )
        return np.frombuffer(digests, ">u8").astype(np.uint64), np.frombuffer(sizes, np.uint32)


def source_configs(data: DataConfig, key: str) -> list[SourceConfig]:
    """Return the sources of `data.train` or `data.val`, with the defaults from `data` applied."""
    given = getattr(data, key.removeprefix("data.")) or ()
    configs = [SourceConfig(path=given)] if isinstance(given, str) else given
    if any(REDACTED in config.path for config in configs):
        raise UserError(f"`{key}` had a secret in its URL, which runs do not store. Give it again.")
    names = [config.name or public_name(config.path) for config in configs]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise UserError(f"`{key}` lists `{duplicates[0]}` twice. Give each a `name`.")
    if key == "data.val" and any(config.weight for config in configs):
        raise UserError("`data.val` takes no `weight`: every held-out task is evaluated.")
    return [
        config.model_copy(
            update={
                name: getattr(data, name) for name in _INHERITED if getattr(config, name) is None
            }
        )
        for config in configs
    ]


def _encode_json(values: Sequence[Any]) -> list[bytes]:
    """Encode each value as JSON.

    Encoding one list and splitting it at a random separator is much faster than one call per value.
    """
    separated = [_SEPARATOR] * (2 * len(values) - 1)
    separated[::2] = values
    try:
        return _canonical(separated)[1:-1].encode().split(f', "{_SEPARATOR}", '.encode())
    except TypeError:  # keys that JSON cannot have, or that do not sort
        return [ascii(value).encode() for value in values]
