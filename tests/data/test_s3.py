"""Against SeaweedFS. `make test-servers` runs this with no network but the loopback."""

import gzip
import io
import socket
import subprocess
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from burnish import UserError
from tests.data.test_readers import ROWS, TASKS, lines, table
from tests.support.tasks import load, pairs

pytestmark = pytest.mark.server

_PORT = 18333


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    import s3fs

    assert [name for _, name in socket.if_nameindex()] == ["lo"], "use `make test-servers`"
    folder = tmp_path_factory.mktemp("s3")
    command = ["weed", "server", "-ip=127.0.0.1", f"-dir={folder}", "-s3", f"-s3.port={_PORT}"]
    command += ["-volume.port=18000", "-filer.port=17000", "-master.volumeSizeLimitMB=16"]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{_PORT}")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test-only")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
            try:
                deadline = time.monotonic() + 120
                while not _listening():
                    assert server.poll() is None, (folder / "log").read_text()
                    assert time.monotonic() < deadline
                    time.sleep(0.2)
                storage = s3fs.S3FileSystem(skip_instance_cache=True)
                storage.mkdir("tasks")
                yield storage
            finally:
                server.kill()


def _listening():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", _PORT)) == 0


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
