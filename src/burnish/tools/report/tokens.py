"""Decodes a stored response token by token, so that the page can color it by log-prob.

Nothing is downloaded, and neither torch nor the model's code is imported.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from burnish.config.schema import ModelConfig
from burnish.redaction import replace_known
from burnish.runs.formats import CHECKPOINTS, MODEL, list_by_step

_TOKENIZER_FILE = "tokenizer.json"
_REPEATED_PLACEHOLDER = re.compile(r"(<[^<>\s]{1,40}>|\[IMG\])\1{3,}")


class TextSpan(NamedTuple):
    """The text of one token, or of several that form one character, with their summed log-prob."""

    text: str
    logprob: float | None
    """None if the model did not sample this text, or if the tokens cannot be decoded."""


def find_tokenizer(run: Path, model: ModelConfig) -> Tokenizer | None:
    """Load a tokenizer from the run, the initial model's folder or the hub cache, if one has it."""
    for folder in _tokenizer_folders(run, model.name or "", model.revision):
        with suppress(Exception):  # `tokenizers` raises plain Exception for a bad or missing file.
            return Tokenizer.from_file(str(folder / _TOKENIZER_FILE))
    return None


def _tokenizer_folders(run: Path, name: str, revision: str | None) -> Iterator[Path]:
    yield from (run / MODEL, *list_by_step(run / CHECKPOINTS).values())
    with suppress(RuntimeError):  # In `~alice/model`, that user may not exist on this machine.
        # A relative path starts from where the run was launched, which is probably a parent folder.
        yield from (start / Path(name).expanduser() for start in (Path(), *run.parents))
    with suppress(ValueError):  # The name may not be a valid model id.
        file = try_to_load_from_cache(name, _TOKENIZER_FILE, revision=revision)
        if isinstance(file, str):
            yield Path(file).parent


def decode_spans(row: Mapping[str, Any], tokenizer: Tokenizer | None) -> list[TextSpan]:
    """Split a stored response into spans of text with their log-probs.

    If the decoded tokens do not match the stored text, the tokenizer belongs to another model, and
    the whole text is returned as one span.
    """
    ids, text = row["response_ids"], row["response"] or ""
    with suppress(Exception):  # `tokenizers` raises plain Exception if it cannot decode.
        if tokenizer and any(text.strip() in tokenizer.decode(ids, x) for x in (False, True)):
            return list(_decode_incrementally(row, tokenizer))
    return [TextSpan(text, None)]


def redact_spans(spans: Sequence[TextSpan], secrets: Mapping[str, str]) -> Sequence[TextSpan]:
    """Redact the `secrets` in `spans`. The spans that one secret covers are merged first."""
    text = "".join(span.text for span in spans)
    found = (match for secret in secrets for match in re.finditer(re.escape(secret), text))
    if not (inside := {n for match in found for n in range(match.start() + 1, match.end())}):
        return spans
    pieces: list[list[TextSpan]] = []
    offset = 0
    for span in spans:
        if offset not in inside:
            pieces.append([])
        pieces[-1].append(span)
        offset += len(span.text)

    def join(piece: list[TextSpan]) -> TextSpan:
        logprobs = [span.logprob for span in piece if span.logprob is not None]
        redacted = replace_known("".join(span.text for span in piece), secrets)
        return TextSpan(redacted, _round_logprob(sum(logprobs)) if logprobs else None)

    return list(map(join, pieces))


def join_observations(spans: Iterable[TextSpan]) -> list[TextSpan]:
    """Merge consecutive spans that were not sampled, and abbreviate repeated image tokens."""

    def abbreviate(match: re.Match[str]) -> str:
        return f"[{match[1]} {len(match[0]) // len(match[1])} times]"

    joined: list[TextSpan] = []
    for is_observation, stretch in groupby(spans, lambda span: span.logprob is None):
        if is_observation:
            text = "".join(span.text for span in stretch)
            joined.append(TextSpan(_REPEATED_PLACEHOLDER.sub(abbreviate, text), None))
        else:
            joined += stretch
    return joined


def _decode_incrementally(row: Mapping[str, Any], tokenizer: Tokenizer) -> Iterator[TextSpan]:
    stream, total, sampled = DecodeStream(skip_special_tokens=False), 0.0, False
    columns = (row[name] for name in ("response_ids", "logprobs", "response_mask"))
    for token, logprob, mask in zip(*columns, strict=True):
        total, sampled = total + logprob, sampled or bool(mask)
        if (text := stream.step(tokenizer, token)) is not None:
            yield TextSpan(text, _round_logprob(total) if sampled else None)
            total, sampled = 0.0, False
    if sampled:
        yield TextSpan("\N{REPLACEMENT CHARACTER}", _round_logprob(total))


def _round_logprob(logprob: float) -> float:
    return round(logprob, 2) if logprob > -999 else -999.0
