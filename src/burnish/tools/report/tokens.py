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

_TOKENIZER_FILE = "tokenizer.json"


class TextSpan(NamedTuple):
    """The text of one token, or of several that form one character, with their summed log-prob."""

    text: str
    logprob: float | None
    """None if the model did not sample this text, or if the tokens cannot be decoded."""


def find_tokenizer(run: Path, model: ModelConfig) -> Tokenizer | None:
    """Load the run's tokenizer from the first local file that works, or return None."""
    for file in _tokenizer_candidates(run, model):
        with suppress(Exception):  # `tokenizers` raises plain Exception for a bad or missing file.
            return Tokenizer.from_file(str(file))
    return None


def _tokenizer_candidates(run: Path, model: ModelConfig) -> Iterator[Path]:
    """Yield paths to try: the run's own files, the initial model's folder, then the hub cache."""
    for folder in (run / MODEL, *by_step(run / CHECKPOINTS).values()):
        yield folder / _TOKENIZER_FILE
    # A relative path starts from where the run was launched, which is probably a parent folder.
    yield from (
        start / Path(model.name or "").expanduser() / _TOKENIZER_FILE
        for start in (Path(), *run.parents)
    )
    with suppress(ValueError):
        if isinstance(
            file := try_to_load_from_cache(
                model.name or "", _TOKENIZER_FILE, revision=model.revision
            ),
            str,
        ):
            yield Path(file)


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
