"""Selects the stored responses that the report shows, and decodes them token by token.

For a long run, these are the first groups of evenly spaced steps, so they are a fair sample and not
the best responses. Nothing is downloaded, and neither torch nor the model's code is imported.
"""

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
from burnish.tools.report.tokens import TextSpan, decode_spans

log = logging.getLogger(__name__)

JsonObject = dict[str, Any]

_MIN_TABLES, _MAX_TABLES = 8, 100
_MAX_RESPONSES = 16
_MAX_SPANS = 2000
_MAX_CHARACTERS = 8000
_CHARACTERS_PER_TOKEN = 10
"""The approximate size of one token and its log-prob in the page."""
_ROW_OVERHEAD_TOKENS = 10
"""The size of a response's other fields, in tokens."""


def read_tables(
    files: Mapping[int, Path],
    requested_steps: Collection[int],
    token_budget: int,
    tokenizer: Tokenizer | None,
) -> list[JsonObject]:
    """Read groups from evenly spaced steps, up to about `token_budget` tokens in all.

    Each chosen step gives at least one group. Each of `requested_steps` gets a full budget of its
    own. `files` maps steps to their Parquet files.
    """
    if not (steps := list(files)):
        return []
    count = min(
        len(steps),
        _MAX_TABLES,
        max(_MIN_TABLES, token_budget // _estimate_tokens(files[steps[-1]])),
    )
    spaced = {steps[round(n * (len(steps) - 1) / max(count - 1, 1))] for n in range(count)}
    tables = []
    for step in sorted(spaced | (files.keys() & set(requested_steps))):
        share = token_budget if step in requested_steps else token_budget // count
        try:
            tables.append({"step": step, **_read_table(files[step], share, tokenizer)})
        except FileNotFoundError:  # A resuming run deletes the steps after its checkpoint.
            continue
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
            log.warning("%s cannot be read, and is left out: %s", files[step], first_line(error))
    return tables


def _estimate_tokens(file: Path) -> int:
    """Estimate from Parquet metadata how much of the token budget a whole file would use."""
    with suppress(pa.ArrowException, OSError, ValueError):
        metadata = pq.read_metadata(file)
        parts = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
        columns = (part.column(n) for part in parts for n in range(part.num_columns))
        values = sum(c.num_values for c in columns if c.path_in_schema.startswith("response_ids"))
        return max(1, values + 2 * _ROW_OVERHEAD_TOKENS * metadata.num_rows)
    return 1


def _read_table(file: Path, token_budget: int, tokenizer: Tokenizer | None) -> JsonObject:
    """Read a file's first groups until the budget is spent. `whole` says if all of them fit."""
    groups: list[JsonObject] = []
    for number, rows in groupby(_iter_rows(file), lambda row: row["group"]):
        if groups and token_budget <= 0:
            return {"groups": groups, "whole": False}
        groups.append(group := _describe_group(int(number), list(rows), tokenizer))
        token_budget -= len(json.dumps(group, separators=(",", ":"))) // _CHARACTERS_PER_TOKEN
    return {"groups": groups, "whole": True}


def _iter_rows(file: Path) -> Iterator[JsonObject]:
    with pq.ParquetFile(file) as table:
        names = [
            name for name in table.schema_arrow.names if name not in ("prompt_ids", "versions")
        ]
        for batch in table.iter_batches(16, columns=names):
            yield from batch.to_pylist()


def _describe_group(
    number: int, rows: Sequence[JsonObject], tokenizer: Tokenizer | None
) -> JsonObject:
    """Describe a group, best response first. A large group keeps only its best and worst."""
    episodes = [list(episode_rows) for _, episode_rows in groupby(rows, lambda row: row["sample"])]
    rewards = [_round_finite(first["reward"]) for first, *_ in episodes]
    ranked = sorted(episodes, key=lambda rows: -(_round_finite(rows[0]["reward"], -math.inf) or 0))
    half = _MAX_RESPONSES // 2
    shown = ranked if len(ranked) <= _MAX_RESPONSES else ranked[:half] + ranked[-half:]
    return {
        "number": number,
        "prompt": shortened(_format_prompt(rows[0]["prompt"] or ""), _MAX_CHARACTERS),
        "answer": shortened(rows[0]["answer"] or "", _MAX_CHARACTERS),
        "rewards": rewards,
        "responses": [_describe_response(episode, tokenizer) for episode in shown],
    }


def _describe_response(rows: Sequence[JsonObject], tokenizer: Tokenizer | None) -> JsonObject:
    """Describe one episode. It has several rows if the chat template split it into sequences."""
    gap = TextSpan("\n[...]\n", None)
    spans = [span for row in rows for span in (gap, *decode_spans(row, tokenizer))][1:]
    if len(spans) > _MAX_SPANS:
        spans = [*spans[: _MAX_SPANS // 2], gap, *spans[-_MAX_SPANS // 2 :]]
    return {
        "sample": int(rows[0]["sample"]),
        "reward": _round_finite(rows[0]["reward"]),
        "advantage": _round_finite(rows[0]["advantage"]),
        "finish": str(rows[0]["finish"]),
        "tokens": sum(sum(row["response_mask"]) for row in rows),
        "texts": [shortened(span.text, _MAX_CHARACTERS) for span in spans],
        "logprobs": [span.logprob for span in spans],
    }


def _round_finite(value: float | None, missing: float | None = None) -> float | None:
    """Round to 6 significant digits, or return `missing` for None, NaN and infinity."""
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else missing


def _format_prompt(prompt: str) -> str:
    """Turn a prompt that is stored as JSON messages into `role: content` lines."""
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        if prompt.startswith('[{"'):
            return "\n".join(f"{m['role']}: {m['content']}" for m in json.loads(prompt))
    return prompt
