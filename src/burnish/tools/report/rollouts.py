"""Selects the stored responses that the report shows, and builds their JSON.

For a long run, these are the first groups of evenly spaced steps, so they are a fair sample and not
the best responses.
"""

import json
import logging
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from os.path import commonprefix
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from burnish.config.schema import Config
from burnish.errors import first_line
from burnish.runs.formats import digest_json
from burnish.telemetry.console import shortened
from burnish.tools.report import JsonObject
from burnish.tools.report.tasks import MAX_CHARACTERS, describe_task
from burnish.tools.report.tokens import TextSpan, decode_spans, join_observations, redact_spans

log = logging.getLogger(__name__)

_MIN_TABLES, _MAX_TABLES = 12, 100
_MAX_GRADED, _MAX_UNGRADED = 16, 4
_MAX_SPANS, _MIN_BRANCH_SPANS = 2000, 100
_CHARACTERS_PER_TOKEN = 10
"""About how many characters one token and its log-prob take in the page's JSON."""
_ROW_OVERHEAD_TOKENS = 10
"""The size of a response's metadata in the page, such as its reward, counted in tokens."""
_REDACTED_PROMPT = "[This call quotes a credential, so its prompt was not stored.]"
_READ_ERRORS = (pa.ArrowException, OSError, KeyError, TypeError, ValueError, AttributeError)

_Rows = Sequence[JsonObject]


@dataclass(frozen=True)
class TableReader:
    """Reads one run's tables of rollouts or evaluations."""

    config: Config
    tokenizer: Tokenizer | None
    secrets: Mapping[str, str]
    """The secrets to redact from the responses.

    A text is redacted before it is shortened, because shortening could cut a secret in two.
    """

    def read_tables(
        self,
        files: Mapping[int, Path],
        requested_steps: Collection[int],
        token_budget: int,
        is_evaluation: bool,
    ) -> list[JsonObject]:
        """Read responses from evenly spaced steps, up to about `token_budget` tokens in all.

        Each chosen step gives at least one group (a prompt's responses). Each of `requested_steps`
        gets a full budget of its own. `files` maps steps to their Parquet files.
        """
        if not files:
            return []
        affordable = token_budget // _estimate_tokens(files[max(files)])
        spaced = _choose_steps(list(files), min(max(affordable, _MIN_TABLES), _MAX_TABLES))
        tables = []
        for step in sorted(spaced | (files.keys() & set(requested_steps))):
            share = token_budget if step in requested_steps else token_budget // len(spaced)
            try:
                tables.append({"step": step, **self._read_table(files[step], share, is_evaluation)})
            except FileNotFoundError:  # A resuming run deletes the steps after its checkpoint.
                continue
            except _READ_ERRORS as error:
                reason = first_line(error)
                log.warning("%s cannot be read, and is left out: %s", files[step], reason)
        return tables

    def _read_table(self, file: Path, token_budget: int, is_evaluation: bool) -> JsonObject:
        """Read a table's first groups, until they have used up `token_budget`.

        In the result, `whole` says whether every group of the table was read.
        """
        groups: list[JsonObject] = []
        for _, rows in groupby(_iter_rows(file), lambda row: row["group"]):
            if groups and token_budget <= 0:
                return {"groups": groups, "whole": False}
            groups.append(group := self._describe_group(list(rows)))
            group["task"] = self._identify_task(group, is_evaluation)
            token_budget -= len(json.dumps(group, separators=(",", ":"))) // _CHARACTERS_PER_TOKEN
        return {"groups": groups, "whole": True}

    def _identify_task(self, group: JsonObject, is_evaluation: bool) -> str | None:
        """Return an id that is equal only for groups of the same task, or None if it is unknown."""
        # All of a run's evaluations have the same data rows in the same order.
        data_row = group["number"] if is_evaluation else group["task"]
        if data_row is None and self.config.is_multi_turn:
            return None  # An older table has no data row, and many rows may share this prompt.
        # An environment may write another prompt for the same row.
        return digest_json([data_row, group["prompt"], group["answer"], group["images"]])

    def _describe_group(self, rows: _Rows) -> JsonObject:
        """Build the JSON of a group's responses, from best to worst, with ungraded ones last.

        In a large group, the responses with middle rewards are left out. The group's statistics
        still cover all of its responses.
        """
        episodes = [list(branches) for _, branches in groupby(rows, lambda row: row["sample"])]
        graded = [x for x in episodes if _round_finite(x[0]["reward"]) is not None]
        ungraded = [x for x in episodes if _round_finite(x[0]["reward"]) is None]
        graded.sort(key=lambda episode: -episode[0]["reward"])
        rewards = [episode[0]["reward"] for episode in graded]
        del graded[_MAX_GRADED // 2 : -_MAX_GRADED // 2]
        task, shown = describe_task(rows, self.secrets), graded + ungraded[:_MAX_UNGRADED]
        return {
            "number": int(rows[0]["group"]),
            **task,
            "size": len(episodes),
            "ungraded": len(ungraded),
            "mean": _round_finite(sum(x / len(rewards) for x in rewards)) if rewards else None,
            "flat": len(set(rewards)) < 2,
            "finishes": sorted({str(row["finish"]) for row in rows}),
            "responses": [self._describe_response(episode, task["images"]) for episode in shown],
        }

    def _describe_response(self, rows: _Rows, prompt_images: Collection[str]) -> JsonObject:
        """Build the JSON of one episode. `rows` has one table row for each of its trajectories.

        In the result, `headings` maps the index of a text span to a note that the page shows before
        that span.
        """
        has_agent, tokenizer = self.config.has_agent, self.tokenizer
        spans: list[TextSpan] = []
        headings: dict[int, str] = {}
        half = max(_MAX_SPANS // len(rows), _MIN_BRANCH_SPANS) // 2
        for number, row in enumerate(rows):
            branch = decode_spans(row, tokenizer)
            if branch and (has_agent or len(rows) > 1):
                headings[len(spans)], shared = _describe_branch(rows, number, has_agent)
                # An agent writes its own prompts, and a later branch has a rewritten history.
                ids, shows_prompt = row["prompt_ids"][shared:], has_agent or number
                if shows_prompt and None in ids:
                    branch.insert(0, TextSpan(_REDACTED_PROMPT, None))
                elif shows_prompt and tokenizer and branch[0].logprob is not None:
                    branch.insert(0, TextSpan(tokenizer.decode(ids, False), None))
            branch = join_observations(redact_spans(branch, self.secrets))
            if (omitted := len(branch) - 2 * half) > 0:
                headings[len(spans) + half] = (
                    f"This page leaves out about {omitted} sampled tokens here."
                )
                del branch[half:-half]
            spans += branch
        versions = {x for row in rows for x in row.get("versions") or () if x is not None}
        seen = dict.fromkeys(str(digest) for row in rows for digest in row.get("images") or ())
        images = [digest for digest in seen if digest not in prompt_images]
        return {
            "sample": int(rows[0]["sample"]),
            "reward": _round_finite(rows[0]["reward"]),
            "advantage": _round_finite(rows[0]["advantage"], 3),
            "finish": str(rows[0]["finish"]),
            "tokens": sum(sum(row["response_mask"]) for row in rows),
            "texts": [shortened(span.text, MAX_CHARACTERS) for span in spans],
            "logprobs": [span.logprob for span in spans],
            **({"headings": headings} if headings else {}),
            **({"images": images} if images else {}),
            **({"versions": [min(versions), max(versions)]} if versions else {}),
        }


def _choose_steps(steps: Sequence[int], limit: int) -> set[int]:
    """Choose at most `limit` steps: the first, the last, and the multiples of a power of two.

    Runs of different lengths then show the same steps, and so does one run as it grows.
    """
    stride = 1
    while len(chosen := {steps[0], steps[-1], *(x for x in steps if x % stride == 0)}) > limit:
        stride *= 2
    return chosen


def _describe_branch(rows: _Rows, number: int, has_agent: bool) -> tuple[str, int]:
    """Return the heading of an episode's trajectory `number`, and its shared prefix's length.

    That length is the number of its prompt's tokens that an earlier trajectory in `rows` starts
    with too. The page does not repeat those tokens.
    """
    row = rows[number]
    part, reply = ("branch", "call") if has_agent else ("part", "turn")
    replies = sum(is_sampled for is_sampled, _ in groupby(row["response_mask"]))
    heading = f"{part.capitalize()} {number + 1} of {len(rows)}: " if len(rows) > 1 else ""
    heading += f"1 {reply}" if replies == 1 else f"{replies} {reply}s"
    # The ids of a row that quotes a credential are null.
    prompt = [] if None in row["prompt_ids"] else row["prompt_ids"]
    earlier = (other["prompt_ids"] + other["response_ids"] for other in rows[:number])
    overlaps = [len(commonprefix([prompt, [] if None in ids else ids])) for ids in earlier]
    if shared := max(overlaps, default=0):
        heading += f", after the first {shared} tokens of {part} {overlaps.index(shared) + 1}"
    return heading, shared


def _estimate_tokens(file: Path) -> int:
    """Estimate from Parquet metadata the size that a file would have in the report, in tokens."""
    with suppress(pa.ArrowException, OSError, ValueError):
        metadata = pq.read_metadata(file)
        parts = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
        columns = (part.column(n) for part in parts for n in range(part.num_columns))
        values = sum(c.num_values for c in columns if c.path_in_schema.startswith("response_ids"))
        return max(1, values + 2 * _ROW_OVERHEAD_TOKENS * metadata.num_rows)
    return 1


def _iter_rows(file: Path) -> Iterator[JsonObject]:
    with pq.ParquetFile(file) as table:
        for batch in table.iter_batches(16):
            yield from batch.to_pylist()


def _round_finite(value: float | None, digits: int = 12) -> float | None:
    """Round to significant digits. Returns None for None, NaN and infinity."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None
