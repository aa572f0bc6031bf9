"""Submits and manages jobs on a running Ray cluster, through Ray's HTTP job API.

Ray's own `JobSubmissionClient` cannot be used, for two reasons:

- It is part of `ray[default]`, and the machine that submits a job does not need to have Ray.
- It sends requests through any `HTTP_PROXY`, even those for the loopback port that kubectl
  forwards, and has no option against that. The proxy would then receive the cluster's token.

Files still travel as Ray's client sends them, as the `working_dir` of the job's `runtime_env`.
"""

import hashlib
import io
import os
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from burnish.errors import BurnishError, UserError, first_line
from burnish.tools.cluster.file import Cluster
from burnish.tools.cluster.job import CONFIG_FILE, JobBundle

_ACTIVE_STATES = ("PENDING", "RUNNING")
_RUN_FOLDER_KEY = "burnish_run"
"""The job metadata key that holds the run folder. It also marks a job as Burnish's."""
_POLL_SECONDS = 2


class RayJob(NamedTuple):
    """A job that Burnish submitted to Ray."""

    id: str
    status: str
    run_folder: str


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
        """Check that Ray's job API responds. Nothing is started."""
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
        env = job_environment(self.cluster)
        if self.cluster.kind == "ray":  # Pods already have the cluster's environment.
            env |= self.cluster.env
        with self._api() as api:
            for other in api.active_jobs():
                if other.run_folder == job.folder:
                    raise UserError(f"The job {other.id} is still running in {job.folder}.")
            now = f"{datetime.now(UTC):%Y%m%d-%H%M%S}"
            request = {
                "entrypoint": f"exec burnish train {CONFIG_FILE}",
                "submission_id": f"{self.cluster.name}-{now}-{os.urandom(2).hex()}",
                "runtime_env": {"working_dir": api.upload(job.files), "env_vars": env},
                "metadata": {_RUN_FOLDER_KEY: job.folder},
            }
            return api.call("POST", "/api/jobs/", json=request)["submission_id"]

    def status(self) -> Iterator[str]:
        with self._api() as api:
            yield from ["  ".join(job) for job in api.list_jobs()] or ["No jobs."]

    def logs(self, name: str | None, follow: bool) -> Iterator[str]:
        """Yield a job's log. With `follow`, yield new text until it ends, and raise if it fails."""
        with self._api() as api:
            route, printed = f"/api/jobs/{api.find(name).id}", 0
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
        """Stop the job `name`. If `name` is None, at most one job may be running."""
        with self._api() as api:
            active = [] if name else api.active_jobs()
            if len(active) > 1:
                names = ", ".join(job.id for job in active)
                raise UserError(f"Several jobs are running. Name one of: {names}.")
            yield api.stop((active[0] if active else api.find(name)).id)

    def _stop_all(self) -> Iterator[str]:
        with self._api() as api:
            yield from (api.stop(job.id) for job in api.active_jobs())

    def _api(self) -> AbstractContextManager["JobApi"]:
        return JobApi(self.cluster.address, _read_local_token())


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
            problem = first_line(error)
            raise BurnishError(f"Ray does not answer at {self.base_url}: {problem}") from None
        if reply.status_code in (401, 403):
            raise UserError("Ray refused the token. Set RAY_AUTH_TOKEN to the cluster's token.")
        is_json = "json" in reply.headers.get("content-type", "")
        if reply.is_error or (reply.content and not is_json):
            status, detail = reply.status_code, reply.text.strip().rpartition("\n")[2]
            raise BurnishError(f"{self.base_url} answered {route} with {status}: {detail:.300}")
        return reply.json() if reply.content else None

    def list_jobs(self) -> list[RayJob]:
        """List the jobs that Burnish submitted, oldest first."""
        all_jobs = self.call("GET", "/api/jobs/")
        ours = [job for job in all_jobs if _RUN_FOLDER_KEY in (job["metadata"] or {})]
        return [
            RayJob(job["submission_id"], job["status"], job["metadata"][_RUN_FOLDER_KEY])
            for job in sorted(ours, key=lambda job: job["start_time"])
        ]

    def active_jobs(self) -> list[RayJob]:
        return [job for job in self.list_jobs() if job.status in _ACTIVE_STATES]

    def find(self, name: str | None) -> RayJob:
        """Return the job with this id, or the newest job if `name` is None."""
        if found := [job for job in self.list_jobs() if name in (None, job.id)]:
            return found[-1]
        wanted = f"job {name}" if name else "job"
        raise UserError(f"There is no {wanted}. See `burnish cluster status`.")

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

    def stop(self, job_id: str) -> str:
        """Stop a job, wait while it saves a checkpoint, and return a line with its final status."""
        route = f"/api/jobs/{job_id}"
        self.call("POST", f"{route}/stop")
        while (status := self.call("GET", route)["status"]) in _ACTIVE_STATES:
            time.sleep(_POLL_SECONDS)
        return f"{job_id}  {status}"


def job_environment(cluster: Cluster) -> dict[str, str]:
    """Return the environment variables that every Ray job needs."""
    # By default Ray kills a job three seconds after asking it to stop, too soon to save.
    return {"RAY_JOB_STOP_WAIT_TIME_S": str(cluster.grace), "PYTHONUNBUFFERED": "1"}


def _read_local_token() -> str | None:
    """Read Ray's authentication token from the places where Ray's own commands look for it."""
    if os.environ.get("RAY_AUTH_MODE") == "disabled":
        return None
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")).expanduser()
    return file.read_text().strip() if file.is_file() else None
