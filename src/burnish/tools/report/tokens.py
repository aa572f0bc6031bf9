"""A stored response as pieces of text, each with its log-prob. Nothing is downloaded, and neither
torch nor any code of the model's is loaded."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from burnish.config.schema import ModelConfig
from burnish.runs.formats import CHECKPOINTS, MODEL, by_step

_FILE = "tokenizer.json"


class TextSpan(NamedTuple):
    text: str
    logprob: float | None
    """None for what the model did not sample, and if the tokens cannot be read."""


def find_tokenizer(run: Path, model: ModelConfig) -> Tokenizer | None:
    for file in _files(run, model):
        with suppress(Exception):  # that library's own, for a file that is gone or damaged
            return Tokenizer.from_file(str(file))
    return None


def _files(run: Path, model: ModelConfig) -> Iterator[Path]:
    for folder in (run / MODEL, *by_step(run / CHECKPOINTS).values()):
        yield folder / _FILE
    # A relative name is of the folder that the run started in, which is likely above it.
    yield from (
        start / Path(model.name or "").expanduser() / _FILE for start in (Path(), *run.parents)
    )
    with suppress(ValueError):
        if isinstance(
            file := try_to_load_from_cache(model.name or "", _FILE, revision=model.revision), str
        ):
            yield Path(file)


def pieces_of(row: Mapping[str, Any], tokenizer: Tokenizer | None) -> list[TextSpan]:
    """Tokens that make one character together are one piece. If the tokens do not spell the stored
    text, it is another model's tokenizer, and the text is one piece."""
    ids, text = row["response_ids"], row["response"] or ""
    with suppress(Exception):  # likewise, for tokens that it cannot decode
        if tokenizer and any(text.strip() in tokenizer.decode(ids, x) for x in (False, True)):
            return list(_decoded(row, tokenizer))
    return [TextSpan(text, None)]


def _decoded(row: Mapping[str, Any], tokenizer: Tokenizer) -> Iterator[TextSpan]:
    stream, total, sampled = DecodeStream(skip_special_tokens=False), 0.0, False
    columns = (row[name] for name in ("response_ids", "logprobs", "response_mask"))
    for token, logprob, mask in zip(*columns, strict=True):
        total, sampled = total + logprob, sampled or bool(mask)
        if (text := stream.step(tokenizer, token)) is not None:
            yield TextSpan(text, _rounded(total) if sampled else None)
            total, sampled = 0.0, False
    if sampled:
        yield TextSpan("\N{REPLACEMENT CHARACTER}", _rounded(total))


def _rounded(logprob: float) -> float:
    return round(logprob, 2) if logprob > -999 else -999.0
