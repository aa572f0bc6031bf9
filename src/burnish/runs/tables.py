"""Rollouts as Parquet tables, one row for each trajectory."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.runs.atomic import publishing
from burnish.types import Group, Trajectory

Advantages = Mapping[tuple[int, int], float]
"""By group and sample. One that is not trained may be left out."""

_SCHEMA = pa.schema(
    {
        "group": pa.int32(),
        "sample": pa.int32(),
        "prompt_ids": pa.list_(pa.int32()),
        "response_ids": pa.list_(pa.int32()),
        "response_mask": pa.list_(pa.int8()),
        "logprobs": pa.list_(pa.float32()),
        "prompt": pa.string(),
        "response": pa.string(),
        "answer": pa.string(),
        "reward": pa.float64(),
        "advantage": pa.float64(),
        "finish": pa.string(),
    }
)
_NOTHING = Trajectory((), (), (), "", "", "error", 0)
"""Stands for an episode that crashed before its first reply."""


def write_groups(
    file: Path, groups: Sequence[Group], advantages: Advantages | None = None, lagged: bool = False
) -> None:
    """Only if they are `lagged` do tokens' versions get a column."""
    schema = _SCHEMA.append(pa.field("versions", pa.list_(pa.int32()))) if lagged else _SCHEMA
    rows = [
        {
            "group": number,
            "sample": sample,
            **_tokens(trajectory),
            "prompt": _as_text(group.task.prompt or trajectory.prompt_text),
            "response": trajectory.text,
            "answer": _as_text(group.task.answer),
            "reward": episode.grade.reward,
            "advantage": None if advantages is None else advantages.get((number, sample), 0.0),
            "finish": episode.finish,
        }
        for number, group in enumerate(groups)
        for sample, episode in enumerate(group.episodes)
        for trajectory in episode.trajectories or [_NOTHING]
    ]
    with publishing(file) as partial:
        pq.write_table(pa.Table.from_pylist(rows, schema), partial, compression="zstd")


def read_table(file: Path) -> list[dict[str, Any]]:
    return pq.read_table(file).to_pylist()


def _tokens(trajectory: Trajectory) -> dict[str, Any]:
    logprobs = dict(zip(trajectory.sampled, trajectory.logprobs, strict=True))
    versions = dict(zip(trajectory.sampled, trajectory.versions, strict=True))
    places = range(len(trajectory.response_ids))
    return {
        "prompt_ids": trajectory.prompt_ids,
        "response_ids": trajectory.response_ids,
        "response_mask": [int(place in logprobs) for place in places],
        "logprobs": [logprobs.get(place, 0.0) for place in places],
        "versions": [versions.get(place) for place in places],
    }


def _as_text(value: Any) -> str | None:
    if isinstance(value, str | None):
        return value
    return json.dumps(value, ensure_ascii=False, default=str)
