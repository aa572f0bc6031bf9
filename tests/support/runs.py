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
        (folder / f"rollouts/step-{step:06d}.parquet").hardlink_to(table)
