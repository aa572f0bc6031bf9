"""Stores rollouts as Parquet tables, with one row for each trajectory."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.chat.literals import to_text
from burnish.images import has_images, images_in, plain_ids
from burnish.redaction import known_secrets, replace_known
from burnish.runs.atomic import atomic_output
from burnish.runs.reward_inputs import encode_reward_input, encode_task
from burnish.runs.thumbnails import write_thumbnails
from burnish.types import Episode, Group, TokenIds, Trajectory

Advantages = Mapping[tuple[int, int], float]
"""Advantages keyed by (group, sample). A sample that is not trained on may be missing."""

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
        "graded_response": pa.string(),
        "task": pa.string(),
        "reward_input": pa.string(),
    }
)
_EMPTY_TRAJECTORY = Trajectory((), (), (), "", "", "error", 0)
"""The placeholder row for an episode that crashed before its first response."""


def write_groups(
    file: Path,
    groups: Sequence[Group],
    advantages: Advantages | None = None,
    lagged: bool = False,
    image_folder: Path | None = None,
) -> None:
    """Write `groups` to a Parquet file atomically, without the credentials that they quote.

    With `lagged`, a `versions` column records the policy version that sampled each token. If
    there are images, an `images` column has their digests, and `image_folder` their thumbnails.
    """
    secrets = known_secrets()
    schema = _SCHEMA.append(pa.field("versions", pa.list_(pa.int32()))) if lagged else _SCHEMA
    rows: list[dict[str, Any]] = [
        {
            "group": number,
            "sample": sample,
            **_token_columns(trajectory, secrets),
            "prompt": to_text(group.task.prompt or trajectory.prompt_text),
            "response": trajectory.text,
            "answer": None if group.task.answer is None else to_text(group.task.answer),
            "reward": episode.grade.reward,
            "advantage": None if advantages is None else advantages.get((number, sample), 0.0),
            "finish": episode.finish,
            "graded_response": _graded_response(episode),
            # These may be large, so only the first row of a group or an episode stores them.
            "task": None if sample or branch else encode_task(group.task),
            "reward_input": None if branch else encode_reward_input(episode, group.task),
        }
        for number, group in enumerate(groups)
        for sample, episode in enumerate(group.episodes)
        for branch, trajectory in enumerate(episode.trajectories or [_EMPTY_TRAJECTORY])
    ]
    rows = [
        {name: replace_known(x, secrets) if isinstance(x, str) else x for name, x in row.items()}
        for row in rows
    ]
    if images := {image.digest: image for row in rows for image in row["images"]}:
        schema = schema.append(pa.field("images", pa.list_(pa.string())))
        rows = [row | {"images": [image.digest for image in row["images"]]} for row in rows]
    if image_folder:
        write_thumbnails(image_folder, images.values())
    with atomic_output(file) as partial:
        pq.write_table(pa.Table.from_pylist(rows, schema), partial, compression="zstd")


def read_table(file: Path) -> list[dict[str, Any]]:
    """Read a Parquet table as one dictionary for each row."""
    return pq.read_table(file).to_pylist()


def _token_columns(trajectory: Trajectory, secrets: Collection[str]) -> dict[str, Any]:
    """Build the per-token columns. For a token that was not sampled, mask and log-prob are 0.

    If the prompt or the response contains one of the `secrets`, all token ids are stored as null,
    since decoding them would reveal it. A response may repeat the prompt's secret in its reasoning,
    which its text leaves out.
    """
    has_secret = any(x in trajectory.prompt_text or x in trajectory.text for x in secrets)

    def stored(ids: TokenIds) -> Sequence[int | None]:
        return [None] * len(ids) if has_secret else plain_ids(ids)

    logprobs = dict(zip(trajectory.sampled, trajectory.logprobs, strict=True))
    versions = dict(zip(trajectory.sampled, trajectory.versions, strict=True))
    positions = range(len(trajectory.response_ids))
    tokens = trajectory.prompt_ids + trajectory.response_ids
    return {
        "prompt_ids": stored(trajectory.prompt_ids),
        "response_ids": stored(trajectory.response_ids),
        "images": images_in(tokens) if has_images(tokens) else [],
        "response_mask": [int(position in logprobs) for position in positions],
        "logprobs": [logprobs.get(position, 0.0) for position in positions],
        "versions": [versions.get(position) for position in positions],
    }


def _graded_response(episode: Episode) -> str | None:
    """Return the text that the rewards graded, or None if they saw none.

    An agent's text may contain lone surrogates, which are replaced since Parquet cannot store them.
    """
    item = episode.reward_input
    return item.response.encode(errors="replace").decode() if item else None
