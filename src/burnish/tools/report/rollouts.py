"""The groups that the page holds. Of a long run they are the first ones of evenly spaced steps, so
they are a sample and not a showcase."""

import json
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from burnish.errors import first_line
from burnish.telemetry.console import shortened
from burnish.tools.report.tokens import TextSpan, pieces_of

log = logging.getLogger(__name__)

Plain = dict[str, Any]

_FEWEST_TABLES, _MOST_TABLES = 8, 100
_MOST_RESPONSES = 16
_MOST_PIECES = 2000
_LONGEST_TEXT = 8000
_CHARACTERS_PER_TOKEN = 10
"""What a token costs the page, with its log-prob."""
_ROW = 10
"""What a response costs it besides, in tokens."""


def read_tables(
    files: Mapping[int, Path], wanted: Collection[int], tokens: int, tokenizer: Tokenizer | None
) -> list[Plain]:
    """About so many `tokens` in all, but at least one group of each step that is taken."""
    if not (steps := list(files)):
        return []
    count = min(
        len(steps), _MOST_TABLES, max(_FEWEST_TABLES, tokens // _tokens_in(files[steps[-1]]))
    )
    spaced = {steps[round(n * (len(steps) - 1) / max(count - 1, 1))] for n in range(count)}
    tables = []
    for step in sorted(spaced | (files.keys() & set(wanted))):
        share = tokens if step in wanted else tokens // count
        try:
            tables.append({"step": step, **_table(files[step], share, tokenizer)})
        except FileNotFoundError:  # a run that resumes drops its later steps
            continue
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
            log.warning("%s cannot be read, and is left out: %s", files[step], first_line(error))
    return tables


def _tokens_in(file: Path) -> int:
    """About what all of it would cost the page."""
    with suppress(pa.ArrowException, OSError, ValueError):
        about = pq.read_metadata(file)
        parts = [about.row_group(n) for n in range(about.num_row_groups)]
        columns = (part.column(n) for part in parts for n in range(part.num_columns))
        values = sum(c.num_values for c in columns if c.path_in_schema.startswith("response_ids"))
        return max(1, values + 2 * _ROW * about.num_rows)
    return 1


def _table(file: Path, tokens: int, tokenizer: Tokenizer | None) -> Plain:
    groups: list[Plain] = []
    for number, rows in groupby(_rows(file), lambda row: row["group"]):
        if groups and tokens <= 0:
            return {"groups": groups, "whole": False}
        groups.append(group := _group(int(number), list(rows), tokenizer))
        tokens -= len(json.dumps(group, separators=(",", ":"))) // _CHARACTERS_PER_TOKEN
    return {"groups": groups, "whole": True}


def _rows(file: Path) -> Iterator[Plain]:
    with pq.ParquetFile(file) as table:
        names = [
            name for name in table.schema_arrow.names if name not in ("prompt_ids", "versions")
        ]
        for batch in table.iter_batches(16, columns=names):
            yield from batch.to_pylist()


def _group(number: int, rows: Sequence[Plain], tokenizer: Tokenizer | None) -> Plain:
    """Best first. Of a large group, the best and the worst."""
    episodes = [list(some) for _, some in groupby(rows, lambda row: row["sample"])]
    rewards = [_number(first["reward"]) for first, *_ in episodes]
    ranked = sorted(episodes, key=lambda rows: -(_number(rows[0]["reward"], -math.inf) or 0))
    half = _MOST_RESPONSES // 2
    shown = ranked if len(ranked) <= _MOST_RESPONSES else ranked[:half] + ranked[-half:]
    return {
        "number": number,
        "prompt": shortened(_readable(rows[0]["prompt"] or ""), _LONGEST_TEXT),
        "answer": shortened(rows[0]["answer"] or "", _LONGEST_TEXT),
        "rewards": rewards,
        "responses": [_response(episode, tokenizer) for episode in shown],
    }


def _response(rows: Sequence[Plain], tokenizer: Tokenizer | None) -> Plain:
    """An episode that its template split has several rows."""
    gap = TextSpan("\n[...]\n", None)
    pieces = [piece for row in rows for piece in (gap, *pieces_of(row, tokenizer))][1:]
    if len(pieces) > _MOST_PIECES:
        pieces = [*pieces[: _MOST_PIECES // 2], gap, *pieces[-_MOST_PIECES // 2 :]]
    return {
        "sample": int(rows[0]["sample"]),
        "reward": _number(rows[0]["reward"]),
        "advantage": _number(rows[0]["advantage"]),
        "finish": str(rows[0]["finish"]),
        "tokens": sum(sum(row["response_mask"]) for row in rows),
        "texts": [shortened(piece.text, _LONGEST_TEXT) for piece in pieces],
        "logprobs": [piece.logprob for piece in pieces],
    }


def _number(value: float | None, missing: float | None = None) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else missing


def _readable(prompt: str) -> str:
    """Messages are stored as JSON."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if prompt.startswith('[{"'):
            return "\n".join(f"{m['role']}: {m['content']}" for m in json.loads(prompt))
    return prompt
