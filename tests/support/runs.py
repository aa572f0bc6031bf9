"""Run folders that are written by hand, for what no short run would hold."""

import json
import math

import pyarrow as pa
import pyarrow.parquet as pq

from burnish.runs.tables import read_table

HOSTILE = (
    '</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1"><!-- $data `a`'
)


def rewrite(table, change):
    rows = [row | change(row) for row in read_table(table)]
    pq.write_table(pa.Table.from_pylist(rows, pq.read_schema(table)), table)


def lengthen(folder, steps, tables):
    """Its first step, over and over, with a reward that rises."""
    first, line, *_ = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    lines = (
        line | {"step": n, "reward/mean": 1 - math.exp(-n / steps)} for n in range(1, steps + 1)
    )
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in (first, *lines)))
    rows = read_table(table := folder / "rollouts/step-000001.parquet")
    many = [row | {"group": row["group"] + 3 * n} for n in range(150) for row in rows]
    pq.write_table(pa.Table.from_pylist(many, pq.read_schema(table)), table)
    for step in range(3, tables + 1):
        (link := folder / f"rollouts/step-{step:06d}.parquet").unlink(missing_ok=True)
        link.hardlink_to(table)


def write_agent_metrics(folder, changes=None):
    """Replace a run's metrics with two steps that have waits and the built-in sampler's metrics."""
    columns = {
        "step": (1, 2),
        "tokens/generated": (100, 100),
        "time/rollout": (12, 8),
        "time/env_wait": (7, 3),
        "time/grading": (1, 1),
        "time/update": (2, 3),
        "sampler/batch_size": (6, 12),
        "sampler/occupancy": (0.25, 0.5),
        "sampler/prefix_hits": (0.7, 0.9),
        "sampler/preemptions": (1, 2),
        "sampler/cache_usage": (0.95, 0.5),
    }
    steps = [{name: pair[n] for name, pair in columns.items()} | (changes or {}) for n in (0, 1)]
    lines = (json.dumps(record) + "\n" for record in [{"step": 0}, *steps])
    (folder / "metrics.jsonl").write_text("".join(lines))
