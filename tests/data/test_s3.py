"""Reading tasks from S3, against a local SeaweedFS server."""

import gzip
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from burnish import UserError
from tests.data.test_readers import ROWS, TASKS, lines, table
from tests.support.tasks import load, pairs

pytestmark = pytest.mark.server


def test_files_and_globs(bucket):
    parquet = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS[2:]), parquet)
    bucket.pipe("tasks/sums/1.jsonl.gz", gzip.compress(lines(ROWS[:1]).encode()))
    bucket.pipe("tasks/sums/2.csv", table(ROWS[1:2]).encode("utf-16"))
    bucket.pipe("tasks/sums/3.parquet", parquet.getvalue())
    assert pairs("s3://tasks/sums/*") == TASKS
    assert [task.origin for task in load("s3://tasks/sums/2.csv")] == [
        "s3://tasks/sums/2.csv, line 2"
    ]


def test_a_missing_file_and_a_wrong_key(bucket, monkeypatch):
    with pytest.raises(UserError, match="there is no file at s3://tasks/gone.jsonl"):
        load("s3://tasks/gone.jsonl")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UserError, match="cannot read s3://tasks/sums/2.csv"):
        load("s3://tasks/sums/2.csv")
