"""Tokenizing prompts, and dropping or truncating those that are over the token limit."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np

from burnish.chat.image_parts import IMAGE_MARK
from burnish.config.schema import DataConfig
from burnish.data.sources import DataSource
from burnish.errors import UserError
from burnish.types import Task, TokenIds, TokenizedTask, as_messages

log = logging.getLogger(__name__)

MAX_TOKENIZED_TASKS = 20_000
"""The largest training source that is tokenized whole at start-up. Of a larger one, only a sample
is checked, because tokenizing all of it would take minutes."""
_SAMPLE_SIZE, _LONGEST_SAMPLE_SIZE = 2000, 50
LONG_TEXT = 2**16
"""The length in characters above which a text's tokens are first counted in chunks. The text is
tokenized whole only if it may fit, since a tokenizer needs over 100 bytes per character."""
_CHUNK_CHARACTERS = 2**14
_MAX_CHARACTERS_PER_TOKEN = 32
_SPLIT_MARGIN_TOKENS = 64
"""The number of tokens that `is_oversized` subtracts from each chunk's count, because splitting a
text into chunks can add tokens at the boundaries."""
_BATCH_TASKS, _BATCH_CHARACTERS = 512, 2**18
_IMAGE_BYTES_PER_CHARACTER = 256
"""How many bytes of image files count as one character toward `_BATCH_CHARACTERS`. This limits a
tokenization batch to about 64 MiB of image files."""


class TokenLimit(NamedTuple):
    """The maximum length of a prompt, in tokens."""

    tokens: int
    source: str
    """Where the limit comes from, for messages."""


class FilteredSource(NamedTuple):
    """A data source after the length check."""

    source: DataSource
    """The source without the tasks that were found to be too long."""
    max_prompt_len: int
    """The longest prompt's length in tokens. It is an estimate if only a sample was checked."""


class OversizedTask(TokenizedTask):
    """A task that is so far over the limit that it was not tokenized. It has no `prompt_ids`."""


class Encoder(NamedTuple):
    """The functions with which a model's tokenizer and chat template turn tasks into tokens."""

    encode: Callable[[Sequence[Task]], list[TokenIds]]
    render: Callable[[Task], Iterable[str]]
    """Returns the texts that `encode` would tokenize. Each of them must be within the limit."""
    count_tokens: Callable[[str], int]
    size: Callable[[Task], int]
    """Returns about how many characters `encode` would read, without rendering them."""


@dataclass(frozen=True)
class PromptLengthFilter:
    """Tokenizes tasks, and applies the `data.overlong` policy to those over the token limit."""

    encoder: Encoder
    limit: TokenLimit
    config: DataConfig

    def tokenize(self, tasks: Iterable[Task]) -> Iterator[TokenizedTask]:
        """Tokenize tasks in batches, without truncation.

        A task that is far over the limit is not tokenized, and is yielded as an `OversizedTask`.
        """
        batch: list[Task] = []
        characters = 0
        for task in tasks:
            size = self.encoder.size(task)
            texts = self.encoder.render(task) if size > LONG_TEXT else ()
            if any(is_oversized(x, self.limit.tokens, self.encoder.count_tokens) for x in texts):
                yield from self._encode(batch)
                yield OversizedTask(task, ())
                batch, characters = [], 0
                continue
            batch.append(task)
            characters += size + sum(len(x.data) for x in task.images) // _IMAGE_BYTES_PER_CHARACTER
            if len(batch) == _BATCH_TASKS or characters > _BATCH_CHARACTERS:
                yield from self._encode(batch)
                batch, characters = [], 0
        yield from self._encode(batch)

    def fit(self, tokenized: TokenizedTask) -> TokenizedTask | None:
        """Return `tokenized`, truncated if that is needed and allowed, or None if it cannot fit."""
        if self.fits(tokenized):
            return tokenized
        if self.config.overlong != "cut":
            return None
        size = max(map(len, _texts(tokenized.task)))
        kept = bisect_left(
            range(1, size), True, key=lambda n: not self.fits(self._truncate(tokenized, n))
        )
        return self._truncate(tokenized, kept) if kept else None

    def fits(self, tokenized: TokenizedTask) -> bool:
        oversized = isinstance(tokenized, OversizedTask)
        return not oversized and len(tokenized.prompt_ids) <= self.limit.tokens

    def filter_source(
        self, source: DataSource, kind: str, optional: bool = False
    ) -> FilteredSource:
        """Check a source's prompt lengths at start-up, and drop and report the overlong ones.

        `kind` is "training" or "held-out". A large training source is only sampled and is returned
        whole; `TaskSampler` skips its overlong prompts later. It is an error if no prompt fits,
        unless `optional`.
        """
        check_all = len(source) <= MAX_TOKENIZED_TASKS or kind != "training"
        check_all |= self.config.overlong == "error"
        checked = source if check_all else sample_source(source)
        kept, overlong, max_prompt_len = [], [], 0
        for tokenized in self.tokenize(checked):
            fitted = self.fit(tokenized) if check_all or self.fits(tokenized) else None
            kept.append(fitted is not None)
            max_prompt_len = max(max_prompt_len, len(fitted.prompt_ids) if fitted else 0)
            if not self.fits(tokenized):
                overlong.append((tokenized.task.origin, len(tokenized.prompt_ids)))
        if not check_all:
            largest = source.where(source.sizes >= np.sort(source.sizes)[-_LONGEST_SAMPLE_SIZE])
            limit, tokenized_tasks = self.limit.tokens, self.tokenize(islice(largest, _SAMPLE_SIZE))
            # An unchecked prompt may have more tokens per character, so allow for twice as many.
            max_prompt_len = max(
                min(2 * len(tokenized.prompt_ids), limit) if self.fits(tokenized) else limit
                for tokenized in tokenized_tasks
            )
        if overlong:
            counted = f"{len(checked)}" if check_all else f"a sample of {len(checked)}"
            usable = any(kept) or optional or (not check_all and self.config.overlong == "cut")
            self._report_overlong(
                f"{len(overlong)} of {counted} {kind} prompts", *overlong[0], usable
            )
        return FilteredSource(source.where(np.array(kept)) if check_all else source, max_prompt_len)

    def _encode(self, tasks: list[Task]) -> Iterator[TokenizedTask]:
        for task, ids in zip(tasks, self.encoder.encode(tasks), strict=True):
            if task.prompt and not ids:
                raise UserError(f"{task.origin}: the prompt has no tokens. Remove the row.")
            yield TokenizedTask(task, ids)

    def _report_overlong(self, which: str, origin: str, tokens: int, usable: bool) -> None:
        """Warn about overlong prompts, or raise if none is `usable` or `data.overlong` is "error".

        `origin` and `tokens` describe one example. `tokens` is 0 if that prompt was too long to
        tokenize.
        """
        finding = (
            f"{which} are over the limit of {self.limit.tokens} tokens ({self.limit.source}), such "
            f"as {origin} with {tokens or 'too many to count'}."
        )
        if not usable:
            raise UserError(f"{finding} That leaves none: raise the limit, or shorten them.")
        if self.config.overlong == "error":
            raise UserError(f"{finding} Raise the limit, or set `data.overlong` to drop or cut.")
        truncates = self.config.overlong == "cut"
        outcome = "truncated, or dropped if they still do not fit" if truncates else "dropped"
        log.warning("%s They are %s.", finding, outcome)

    def _truncate(self, tokenized: TokenizedTask, kept: int) -> TokenizedTask:
        """Truncate the task's longest message to `kept` characters, and tokenize the task again.

        The chat template's text and the images are never removed.
        """
        task, prompt = tokenized.task, tokenized.task.prompt
        texts = _texts(task)
        index = texts.index(text := max(texts, key=len))
        head = {"start": 0, "middle": (kept + 1) // 2, "end": kept}[self.config.cut_from]
        tail = len(text) - (kept - head)
        has_images = index < len(texts) - 1 and "images" in as_messages(prompt)[index]
        text = (
            text[:head] + IMAGE_MARK * text.count(IMAGE_MARK, head, tail) * has_images + text[tail:]
        )
        if index == len(texts) - 1:
            task = replace(task, system=text)
        elif isinstance(prompt, str):
            task = replace(task, prompt=text)
        else:
            messages = [m | {"content": text} if n == index else m for n, m in enumerate(prompt)]
            task = replace(task, prompt=messages)
        return next(self.tokenize([task]))


def _texts(task: Task) -> list[str]:
    """Return the texts that may be truncated: each of the prompt's messages, then `task.system`."""
    return [*(message["content"] for message in as_messages(task.prompt)), task.system or ""]


def is_oversized(text: str, max_tokens: int, count_tokens: Callable[[str], int]) -> bool:
    """Return whether `text` is clearly over `max_tokens`, without tokenizing it whole.

    Its tokens are counted in chunks, until they pass the limit. A text over `LONG_TEXT` with more
    than `_MAX_CHARACTERS_PER_TOKEN` characters per allowed token is oversized without counting.
    """
    if len(text) > max(LONG_TEXT, _MAX_CHARACTERS_PER_TOKEN * max_tokens):
        return True
    chunks = (
        text[start : start + _CHUNK_CHARACTERS] for start in range(0, len(text), _CHUNK_CHARACTERS)
    )
    totals = accumulate(count_tokens(chunk) - _SPLIT_MARGIN_TOKENS for chunk in chunks)
    return any(total > max_tokens for total in totals)


def sample_source(source: DataSource) -> DataSource:
    """Return a random sample of a source's tasks, which is the same on every start."""
    chosen, count = np.zeros(len(source), bool), min(_SAMPLE_SIZE, len(source))
    chosen[np.random.default_rng(0).choice(len(source), count, replace=False)] = True
    return source.where(chosen)
