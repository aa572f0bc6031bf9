"""Tasks as tokens: which fit the limit, and what becomes of the others."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np

from burnish.config.schema import DataConfig
from burnish.data.sources import DataSource
from burnish.errors import UserError
from burnish.types import Question, Task, TokenIds

log = logging.getLogger(__name__)

MOST_TOKENISED = 20_000
"""A larger source is only sampled at the start, since tokenising it would take minutes."""
_SAMPLE, _LONGEST_SAMPLE = 2000, 50
LONG_TEXT = 2**16
"""A text of more characters is tokenized whole only after a count in pieces finds that it may fit.
A tokenizer takes over 100 bytes of memory for each character."""
_PIECE = 2**14
_MAX_CHARACTERS_PER_TOKEN = 32
_SPLIT_MARGIN_TOKENS = 64
"""Splitting a text can add tokens at the split, so this many are taken off each piece's count."""
_BATCH_TASKS, _BATCH_CHARACTERS = 512, 2**18


class TokenLimit(NamedTuple):
    tokens: int
    source: str
    """What set it, for messages."""


class FilteredSource(NamedTuple):
    source: DataSource
    """Without the tasks that were found not to fit."""
    longest: int
    """In tokens."""


class OversizedQuestion(Question):
    """A task that is so far over the limit that it was not tokenized. It has no `prompt_ids`."""


class Encoder(NamedTuple):
    """How a model turns tasks into tokens."""

    encode: Callable[[Sequence[Task]], list[TokenIds]]
    render: Callable[[Task], Iterable[str]]
    """Gives texts that `encode` would tokenize, each of which must be within the limit."""
    count_tokens: Callable[[str], int]
    size: Callable[[Task], int]
    """Gives about how many characters `encode` reads, without rendering them."""


@dataclass(frozen=True)
class PromptLengthFilter:
    encoder: Encoder
    limit: TokenLimit
    config: DataConfig

    def questions(self, tasks: Iterable[Task]) -> Iterator[Question]:
        """Tokenize each task without cutting it, unless it is an `OversizedQuestion`."""
        batch: list[Task] = []
        characters = 0
        for task in tasks:
            size = self.encoder.size(task)
            texts = self.encoder.render(task) if size > LONG_TEXT else ()
            if any(is_oversized(x, self.limit.tokens, self.encoder.count_tokens) for x in texts):
                yield from self._encode(batch)
                yield OversizedQuestion(task, ())
                batch, characters = [], 0
                continue
            batch.append(task)
            characters += size
            if len(batch) == _BATCH_TASKS or characters > _BATCH_CHARACTERS:
                yield from self._encode(batch)
                batch, characters = [], 0
        yield from self._encode(batch)

    def fit(self, question: Question) -> Question | None:
        """`question`, cut if it must be and may be. None if it is too long all the same."""
        if self.fits(question):
            return question
        if self.config.overlong != "cut":
            return None
        prompt = question.task.prompt
        size = len(prompt) if isinstance(prompt, str) else max(len(m["content"]) for m in prompt)
        kept = bisect_left(
            range(1, size), True, key=lambda n: not self.fits(self._cut(question, n))
        )
        return self._cut(question, kept) if kept else None

    def fits(self, question: Question) -> bool:
        oversized = isinstance(question, OversizedQuestion)
        return not oversized and len(question.prompt_ids) <= self.limit.tokens

    def screen(self, source: DataSource, kind: str, optional: bool = False) -> FilteredSource:
        """`kind` says which tasks these are, for messages. If `optional`, none need fit."""
        whole = len(source) <= MOST_TOKENISED or kind != "training"
        whole |= self.config.overlong == "error"
        seen = source if whole else sample_of(source)
        kept, over, longest = [], [], 0
        for question in self.questions(seen):
            fitted = self.fit(question) if whole or self.fits(question) else None
            kept.append(fitted is not None)
            longest = max(longest, len(fitted.prompt_ids) if fitted else 0)
            if not self.fits(question):
                over.append((question.task.origin, len(question.prompt_ids)))
        if not whole:
            tops = source.where(source.sizes >= np.sort(source.sizes)[-_LONGEST_SAMPLE])
            most, questions = self.limit.tokens, self.questions(islice(tops, _SAMPLE))
            longest = max(
                min(2 * len(q.prompt_ids), most) if self.fits(q) else most for q in questions
            )
        if over:
            counted = f"{len(seen)}" if whole else f"a sample of {len(seen)}"
            usable = any(kept) or optional or (not whole and self.config.overlong == "cut")
            self._report(f"{len(over)} of {counted} {kind} prompts", *over[0], usable)
        return FilteredSource(source.where(np.array(kept)) if whole else source, longest)

    def _encode(self, tasks: list[Task]) -> Iterator[Question]:
        for task, ids in zip(tasks, self.encoder.encode(tasks), strict=True):
            if task.prompt and not ids:
                raise UserError(f"{task.origin}: the prompt has no tokens. Remove the row.")
            yield Question(task, ids)

    def _report(self, which: str, origin: str, tokens: int, usable: bool) -> None:
        """`tokens` is 0 for a task that was too long to tokenize."""
        finding = (
            f"{which} are over the limit of {self.limit.tokens} tokens ({self.limit.source}), such "
            f"as {origin} with {tokens or 'too many to count'}."
        )
        if not usable:
            raise UserError(f"{finding} That leaves none: raise the limit, or shorten them.")
        if self.config.overlong == "error":
            raise UserError(f"{finding} Raise the limit, or set `data.overlong` to drop or cut.")
        cut = self.config.overlong == "cut"
        log.warning(
            "%s They are %s.", finding, "cut, or failing that dropped" if cut else "dropped"
        )

    def _cut(self, question: Question, kept: int) -> Question:
        """With `kept` characters of its longest message. The chat template stays whole."""

        def shortened(text: str) -> str:
            first = {"start": 0, "middle": (kept + 1) // 2, "end": kept}[self.config.cut_from]
            return text[:first] + text[len(text) - (kept - first) :]

        prompt = question.task.prompt
        if isinstance(prompt, str):
            prompt = shortened(prompt)
        else:
            longest = max(prompt, key=lambda message: len(message["content"]))
            prompt = [
                m | {"content": shortened(m["content"])} if m is longest else m for m in prompt
            ]
        return next(self.questions([replace(question.task, prompt=prompt)]))


def is_oversized(text: str, max_tokens: int, count_tokens: Callable[[str], int]) -> bool:
    """Count `text`'s tokens a piece at a time, and stop once it is surely over `max_tokens`."""
    if len(text) > max(LONG_TEXT, _MAX_CHARACTERS_PER_TOKEN * max_tokens):
        return True
    pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
    totals = accumulate(count_tokens(piece) - _SPLIT_MARGIN_TOKENS for piece in pieces)
    return any(total > max_tokens for total in totals)


def sample_of(source: DataSource) -> DataSource:
    """The same one at each start."""
    chosen = np.zeros(len(source), bool)
    chosen[np.random.default_rng(0).choice(len(source), min(_SAMPLE, len(source)), False)] = True
    return source.where(chosen)
