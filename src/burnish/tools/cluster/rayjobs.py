"""Jobs on a running Ray cluster, through its HTTP job API. Ray need not be installed here."""

import hashlib
import io
import os
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx

from burnish.errors import BurnishError, UserError, first_line
from burnish.tools.cluster.file import Cluster
from burnish.tools.cluster.job import CONFIG_FILE, JobBundle

_ACTIVE = ("PENDING", "RUNNING")
_MARK = "burnish_run"
_POLL_SECONDS = 2


class RayCluster:
    """One that something else has started. The other kinds have the same methods."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def render(self, job: JobBundle | None) -> str:
        if not job:
            raise UserError("`kind: ray` has nothing to render but a job's config. Name one.")
        return job.files[CONFIG_FILE].decode()

    def up(self) -> Iterator[str]:
        with self._api() as api:
            version = api.call("GET", "/api/version")["ray_version"]
        yield f"Ray {version} answers at {self.cluster.address}."

    def down(self) -> Iterator[str]:
        yield from self._stop_all()
        yield "Burnish did not start this cluster, and leaves it running."

    def dashboard(self, port: int) -> Iterator[str]:
        yield self.cluster.address

    def submit(self, job: JobBundle) -> str:
        with self._api() as api:
            for other in api.jobs():
                if other["status"] in _ACTIVE and other["metadata"][_MARK] == job.folder:
                    raise UserError(
                        f"The job {other['submission_id']} is still running in {job.folder}."
                    )
            # Ray would kill it three seconds after asking it to stop, before it has saved.
            own = {"RAY_JOB_STOP_WAIT_TIME_S": str(self.cluster.grace), "PYTHONUNBUFFERED": "1"}
            now = f"{datetime.now(UTC):%Y%m%d-%H%M%S}"
            request = {
                "entrypoint": f"exec burnish train {CONFIG_FILE}",
                "submission_id": f"{self.cluster.name}-{now}-{os.urandom(2).hex()}",
                "runtime_env": {
                    "working_dir": api.upload(job.files),
                    "env_vars": {**own, **self._env},
                },
                "metadata": {_MARK: job.folder},
            }
            return api.call("POST", "/api/jobs/", json=request)["submission_id"]

    def status(self) -> Iterator[str]:
        with self._api() as api:
            lines = [
                f"{x['submission_id']}  {x['status']}  {x['metadata'][_MARK]}" for x in api.jobs()
            ]
        yield from lines or ["No jobs."]

    def logs(self, name: str | None, follow: bool) -> Iterator[str]:
        with self._api() as api:
            route, shown = f"/api/jobs/{api.find(name)['submission_id']}", 0
            while True:
                job = api.call("GET", route)
                text = api.call("GET", f"{route}/logs")["logs"]
                yield text[shown:]
                shown = max(shown, len(text))
                if not follow or job["status"] not in _ACTIVE:
                    break
                time.sleep(_POLL_SECONDS)
        if follow and job["status"] == "FAILED":
            raise BurnishError(f"The job failed: {job['message'].partition(', last available')[0]}")

    def stop(self, name: str | None) -> Iterator[str]:
        with self._api() as api:
            active = [job for job in api.jobs() if job["status"] in _ACTIVE]
            if len(active) > 1 and not name:
                names = ", ".join(job["submission_id"] for job in active)
                raise UserError(f"Several jobs are running. Name one of: {names}.")
            yield api.stop(active[0] if active and not name else api.find(name))

    def _stop_all(self) -> Iterator[str]:
        with self._api() as api:
            yield from (api.stop(job) for job in api.jobs() if job["status"] in _ACTIVE)

    @property
    def _env(self) -> Mapping[str, str]:
        return self.cluster.env

    @contextmanager
    def _api(self) -> Iterator["JobApi"]:
        with JobApi(self.cluster.address, _own_token()) as api:
            yield api


class JobApi(httpx.Client):
    def __init__(self, address: str, token: str | None) -> None:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=address, headers=headers, timeout=300, trust_env=False)

    def call(self, method: str, route: str, **options: Any) -> Any:
        try:
            reply = self.request(method, route, **options)
        except httpx.HTTPError as error:
            raise BurnishError(
                f"Ray does not answer at {self.base_url}: {first_line(error)}"
            ) from None
        if reply.status_code in (401, 403):
            raise UserError("Ray refused the token. Set RAY_AUTH_TOKEN to the cluster's.")
        if reply.is_error or (
            reply.content and "json" not in reply.headers.get("content-type", "")
        ):
            said = reply.text.strip().rpartition("\n")[2]
            raise BurnishError(
                f"{self.base_url} answered {route} with {reply.status_code}: {said:.300}"
            )
        return reply.json() if reply.content else None

    def jobs(self) -> list[Any]:
        """Those that Burnish submitted, oldest first."""
        ours = (job for job in self.call("GET", "/api/jobs/") if _MARK in (job["metadata"] or {}))
        return sorted(ours, key=lambda job: job["start_time"])

    def find(self, name: str | None) -> Any:
        """Or else the newest."""
        if found := [job for job in self.jobs() if name in (None, job["submission_id"])]:
            return found[-1]
        raise UserError(
            f"There is no job{f' {name}' if name else ''}. See `burnish cluster status`."
        )

    def upload(self, files: Mapping[str, bytes]) -> str:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, contents in files.items():
                archive.writestr(zipfile.ZipInfo(name), contents, zipfile.ZIP_DEFLATED)
        package = f"_ray_pkg_{hashlib.sha256(packed.getvalue()).hexdigest()[:16]}.zip"
        self.call("PUT", f"/api/packages/gcs/{package}", content=packed.getvalue())
        self.call("GET", f"/api/packages/gcs/{package}")  # which keeps it until the job starts
        return f"gcs://{package}"

    def stop(self, job: Any) -> str:
        """This waits while the run saves."""
        route = f"/api/jobs/{job['submission_id']}"
        self.call("POST", f"{route}/stop")
        while (status := self.call("GET", route)["status"]) in _ACTIVE:
            time.sleep(_POLL_SECONDS)
        return f"{job['submission_id']}  {status}"


def _own_token() -> str | None:
    """Where Ray's own commands find it."""
    if os.environ.get("RAY_AUTH_MODE") == "disabled":
        return None
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser()
    return os.environ.get("RAY_AUTH_TOKEN") or (
        file.read_text().strip() if file.is_file() else None
    )
