"""Submits and manages jobs on a running Ray cluster, through Ray's HTTP job API.

This calls the API directly because Ray's `JobSubmissionClient` is part of the `ray` package, and
the machine that submits a job does not need to have Ray installed.
"""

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

_ACTIVE_STATES = ("PENDING", "RUNNING")
_RUN_FOLDER_KEY = "burnish_run"
"""The job metadata key that holds the run folder. It also marks a job as Burnish's."""
_POLL_SECONDS = 2


class RayCluster:
    """The backend for `kind: ray`: a Ray cluster that the user has already started.

    Each public method implements the `burnish cluster` command of the same name. The Kubernetes and
    Slurm backends have the same methods.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def render(self, job: JobBundle | None) -> str:
        """Return the job's config, because this kind of cluster has no manifests or script."""
        if not job:
            raise UserError("`kind: ray` has no manifests. Give a config to render its job.")
        return job.files[CONFIG_FILE].decode()

    def up(self) -> Iterator[str]:
        """Check that the cluster answers."""
        with self._api() as api:
            version = api.call("GET", "/api/version")["ray_version"]
        yield f"Ray {version} answers at {self.cluster.address}."

    def down(self) -> Iterator[str]:
        """Stop Burnish's jobs, and leave the cluster running."""
        yield from self._stop_all()
        yield "Burnish did not start this cluster, and leaves it running."

    def dashboard(self, port: int) -> Iterator[str]:
        yield self.cluster.address

    def submit(self, job: JobBundle) -> str:
        """Upload the job's files and start it, unless its run folder is in use. Returns its id."""
        with self._api() as api:
            for other in api.list_jobs():
                if (
                    other["status"] in _ACTIVE_STATES
                    and other["metadata"][_RUN_FOLDER_KEY] == job.folder
                ):
                    raise UserError(
                        f"The job {other['submission_id']} is still running in {job.folder}."
                    )
            # By default Ray kills a job three seconds after asking it to stop, too soon to save.
            job_env = {"RAY_JOB_STOP_WAIT_TIME_S": str(self.cluster.grace), "PYTHONUNBUFFERED": "1"}
            now = f"{datetime.now(UTC):%Y%m%d-%H%M%S}"
            request = {
                "entrypoint": f"exec burnish train {CONFIG_FILE}",
                "submission_id": f"{self.cluster.name}-{now}-{os.urandom(2).hex()}",
                "runtime_env": {
                    "working_dir": api.upload(job.files),
                    "env_vars": {**job_env, **self._env},
                },
                "metadata": {_RUN_FOLDER_KEY: job.folder},
            }
            return api.call("POST", "/api/jobs/", json=request)["submission_id"]

    def status(self) -> Iterator[str]:
        with self._api() as api:
            lines = [
                f"{x['submission_id']}  {x['status']}  {x['metadata'][_RUN_FOLDER_KEY]}"
                for x in api.list_jobs()
            ]
        yield from lines or ["No jobs."]

    def logs(self, name: str | None, follow: bool) -> Iterator[str]:
        """Yield a job's log. With `follow`, yield new text until it ends, and raise if it fails."""
        with self._api() as api:
            route, printed = f"/api/jobs/{api.find(name)['submission_id']}", 0
            while True:
                job = api.call("GET", route)
                text = api.call("GET", f"{route}/logs")["logs"]
                yield text[printed:]
                printed = max(printed, len(text))
                if not follow or job["status"] not in _ACTIVE_STATES:
                    break
                time.sleep(_POLL_SECONDS)
        if follow and job["status"] == "FAILED":
            raise BurnishError(f"The job failed: {job['message'].partition(', last available')[0]}")

    def stop(self, name: str | None) -> Iterator[str]:
        """Stop the named job, or else the only active one."""
        with self._api() as api:
            active = [job for job in api.list_jobs() if job["status"] in _ACTIVE_STATES]
            if len(active) > 1 and not name:
                names = ", ".join(job["submission_id"] for job in active)
                raise UserError(f"Several jobs are running. Name one of: {names}.")
            yield api.stop(active[0] if active and not name else api.find(name))

    def _stop_all(self) -> Iterator[str]:
        with self._api() as api:
            yield from (api.stop(job) for job in api.list_jobs() if job["status"] in _ACTIVE_STATES)

    @property
    def _env(self) -> Mapping[str, str]:
        """The environment variables to send with each job."""
        return self.cluster.env

    @contextmanager
    def _api(self) -> Iterator["JobApi"]:
        with JobApi(self.cluster.address, _read_local_token()) as api:
            yield api


class JobApi(httpx.Client):
    """An HTTP client for Ray's job API."""

    def __init__(self, address: str, token: str | None) -> None:
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        super().__init__(base_url=address, headers=headers, timeout=300, trust_env=False)

    def call(self, method: str, route: str, **options: Any) -> Any:
        """Send a request, and return the decoded JSON reply, or None if the reply is empty."""
        try:
            reply = self.request(method, route, **options)
        except httpx.HTTPError as error:
            raise BurnishError(
                f"Ray does not answer at {self.base_url}: {first_line(error)}"
            ) from None
        if reply.status_code in (401, 403):
            raise UserError("Ray refused the token. Set RAY_AUTH_TOKEN to the cluster's token.")
        if reply.is_error or (
            reply.content and "json" not in reply.headers.get("content-type", "")
        ):
            detail = reply.text.strip().rpartition("\n")[2]
            raise BurnishError(
                f"{self.base_url} answered {route} with {reply.status_code}: {detail:.300}"
            )
        return reply.json() if reply.content else None

    def list_jobs(self) -> list[Any]:
        """List the jobs that Burnish submitted, oldest first."""
        submitted = (
            job
            for job in self.call("GET", "/api/jobs/")
            if _RUN_FOLDER_KEY in (job["metadata"] or {})
        )
        return sorted(submitted, key=lambda job: job["start_time"])

    def find(self, name: str | None) -> Any:
        """Return the job with this id, or the newest job if `name` is None."""
        if found := [job for job in self.list_jobs() if name in (None, job["submission_id"])]:
            return found[-1]
        raise UserError(
            f"There is no job{f' {name}' if name else ''}. See `burnish cluster status`."
        )

    def upload(self, files: Mapping[str, bytes]) -> str:
        """Upload files as a zip package, and return the URI to use as the job's `working_dir`."""
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for name, contents in files.items():
                archive.writestr(zipfile.ZipInfo(name), contents, zipfile.ZIP_DEFLATED)
        package = f"_ray_pkg_{hashlib.sha256(packed.getvalue()).hexdigest()[:16]}.zip"
        self.call("PUT", f"/api/packages/gcs/{package}", content=packed.getvalue())
        # A GET pins the package, so that Ray keeps it until the job starts.
        self.call("GET", f"/api/packages/gcs/{package}")
        return f"gcs://{package}"

    def stop(self, job: Any) -> str:
        """Stop a job, wait while it saves a checkpoint, and return a line with its final status."""
        route = f"/api/jobs/{job['submission_id']}"
        self.call("POST", f"{route}/stop")
        while (status := self.call("GET", route)["status"]) in _ACTIVE_STATES:
            time.sleep(_POLL_SECONDS)
        return f"{job['submission_id']}  {status}"


def _read_local_token() -> str | None:
    """Read Ray's authentication token from the places where Ray's own commands look for it."""
    if os.environ.get("RAY_AUTH_MODE") == "disabled":
        return None
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser()
    return os.environ.get("RAY_AUTH_TOKEN") or (
        file.read_text().strip() if file.is_file() else None
    )
