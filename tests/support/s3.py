"""SeaweedFS. `make test-servers` leaves it no network but the loopback."""

import socket
import subprocess
import time

import pytest

from tests.support.servers import require_loopback_only

_PORT = 18333


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    import s3fs

    require_loopback_only()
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
