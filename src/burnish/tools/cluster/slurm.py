"""Runs jobs on Slurm. Each job is an sbatch script that starts Ray on its own allocation."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from burnish.errors import UserError
from burnish.tools.cluster.fetch import download_command
from burnish.tools.cluster.file import Cluster
from burnish.tools.cluster.job import CONFIG_FILE, JobBundle
from burnish.tools.cluster.programs import require_program, run_program

_POLL_SECONDS = 2


class _QueuedJob(NamedTuple):
    """One line of `squeue`. While the job is waiting, `nodes` holds the reason."""

    id: str
    state: str
    nodes: str
    run_folder: str


class SlurmCluster:
    """The backend for `kind: slurm`. Each public method is a `burnish cluster` command."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._logs = Path(cluster.storage.path, "logs")

    def render(self, job: JobBundle | None) -> str:
        """Fill in job.sbatch. With no `job`, the script passes its arguments to `burnish train`."""
        cluster, nodes = self.cluster, self.cluster.nodes
        script = Path(__file__).with_name("job.sbatch").read_text(encoding="utf-8")
        cpus = f" --num-cpus={nodes.cpus}" if nodes.cpus else ""
        passed_arguments = '"$@" placement.ray=auto placement.wait=900'
        values = {
            "directives": "\n".join(f"#SBATCH {flag}" for flag in self._sbatch_flags()),
            "setup": cluster.slurm.setup,
            "environment": shlex.join(f"{name}={x}" for name, x in cluster.environment.items()),
            "container": self._container_args(),
            "gpus": shlex.join(self._gpu_env_command()),
            "resources": f"--num-gpus={nodes.gpus}{cpus}",
            "download": shlex.join(download_command(cluster) or []),
            "private": shlex.quote(f"{cluster.storage.path}/.burnish"),
            "config": shlex.quote(job.files[CONFIG_FILE].decode() if job else ""),
            "arguments": '"$private/config.yaml"' if job else passed_arguments,
        }
        return re.sub(r"@\{(\w+)\}", lambda match: values[match[1]], script)

    def up(self) -> Iterator[str]:
        """Ask Slurm whether it would accept the sbatch script. Nothing is started."""
        self._logs.mkdir(parents=True, exist_ok=True)
        run_program("sbatch", "--test-only", stdin=self.render(None))
        yield "Slurm accepts the script. Each job starts Ray on its own nodes."

    def down(self) -> Iterator[str]:
        yield from [self._stop(job) for job in self._list_queue()] or ["No jobs."]

    def submit(self, job: JobBundle) -> str:
        """Queue the job, unless its run folder is in use. Returns Slurm's job id."""
        for other in self._list_queue():
            if other.run_folder == job.folder:
                raise UserError(f"The job {other.id} is still queued or running in {job.folder}.")
        self._logs.mkdir(parents=True, exist_ok=True)
        command = ["sbatch", "--parsable", f"--comment={job.folder}"]
        return run_program(*command, stdin=self.render(job)).strip().partition(";")[0]

    def status(self) -> Iterator[str]:
        lines = ["  ".join(job) for job in self._list_queue()]
        yield from lines or ["No jobs are queued or running."]

    def logs(self, name: str | None, follow: bool) -> Iterator[str]:
        """Yield a job's log, by default the newest job's. With `follow`, go on until it ends."""
        prefix = f"{self.cluster.name}-"
        stems = (file.stem.removeprefix(prefix) for file in self._logs.glob(f"{prefix}*.log"))
        known = [job_id for job_id in (*stems, *self._queued_ids()) if job_id.isdigit()]
        if not known or name not in (None, *known):
            raise UserError(f"There is no log of such a job in {self._logs}.")
        job_id, offset = name or max(known, key=int), 0
        while True:
            active = follow and job_id in self._queued_ids()
            if (file := self._logs / f"{prefix}{job_id}.log").exists():
                with file.open("rb") as log:
                    log.seek(offset)
                    yield log.read().decode(errors="replace")
                    offset = log.tell()
            if not active:
                return
            time.sleep(_POLL_SECONDS)

    def stop(self, name: str | None) -> Iterator[str]:
        yield self._stop(self._find_queued_job(name))

    def dashboard(self, port: int) -> Iterator[str]:
        """Open an SSH tunnel to Ray's dashboard on the first node of the running job."""
        job = self._find_queued_job(None)
        if job.state != "RUNNING":
            raise UserError(f"The job {job.id} has not started.")
        head = run_program("scontrol", "show", "hostnames", job.nodes).split()[0]
        require_program("ssh")
        token = f"{self.cluster.storage.path}/.burnish/{job.id}/token"
        yield f"http://127.0.0.1:{port}, with the token in {token}"
        subprocess.run(["ssh", "-N", "-L", f"127.0.0.1:{port}:127.0.0.1:8265", head])

    def _find_queued_job(self, name: str | None) -> _QueuedJob:
        """Return the queued job with the id `name`, or the only queued job if `name` is None."""
        found = [job for job in self._list_queue() if name in (None, job.id)]
        if len(found) != 1:
            how_many = "several jobs, so name one" if found else "no such job"
            raise UserError(f"The queue has {how_many}. See `burnish cluster status`.")
        return found[0]

    def _stop(self, job: _QueuedJob) -> str:
        """Ask a job to save and exit, and cancel it if that takes over `grace` seconds."""
        graceful = ["--batch", "--signal=TERM"] if job.state == "RUNNING" else []
        run_program("scancel", *graceful, job.id)
        deadline = time.monotonic() + self.cluster.grace
        while job.id in self._queued_ids():
            if time.monotonic() > deadline:
                run_program("scancel", job.id)
            time.sleep(_POLL_SECONDS)
        return f"{job.id}  STOPPED"

    def _list_queue(self) -> list[_QueuedJob]:
        filters = (f"--user={os.getuid()}", f"--name={self.cluster.name}")
        lines = run_program("squeue", "--noheader", *filters, "--format=%i|%T|%R|%k")
        rows = (line.split("|", 3) for line in lines.splitlines())
        # Other lines, such as the heading `CLUSTER: name`, are not jobs.
        return [_QueuedJob(*fields) for fields in rows if len(fields) == 4]

    def _queued_ids(self) -> list[str]:
        return [job.id for job in self._list_queue()]

    def _sbatch_flags(self) -> Iterator[str]:
        """Yield the flags of the #SBATCH lines: the defaults, overridden by `slurm.options`."""
        cluster, nodes, options = self.cluster, self.cluster.nodes, self.cluster.slurm.options
        defaults = {
            "job-name": cluster.name,
            "nodes": nodes.count,
            "ntasks-per-node": 1,
            "gpus-per-node": nodes.gpus or None,
            **({"cpus-per-task": nodes.cpus} if nodes.cpus else {"exclusive": "true"}),
            "mem": nodes.memory.removesuffix("i") if nodes.memory else 0,
            "output": self._logs / f"{cluster.name}-%j.log",
            "open-mode": "append",
            "requeue": "true",
            "signal": f"B:USR1@{cluster.grace}",
        }
        if options.keys() & {"mem-per-cpu", "mem-per-gpu"}:
            del defaults["mem"]
        if 0 < _parse_time_limit(options.get("time", "")) <= 2 * cluster.grace:
            raise UserError(
                f"A job stops `grace` seconds (now {cluster.grace}) before its time limit. "
                "Lower `grace` to under half of `slurm.options.time`."
            )
        if reserved := options.keys() & {"job-name", "output", "signal", "comment"}:
            raise UserError(f"`slurm.options` cannot hold `{min(reserved)}`, which Burnish sets.")
        for name, value in (defaults | options).items():
            if value not in (None, "false"):
                yield f"--{name}" if value == "true" else f"--{name}={value}"

    def _container_args(self) -> str:
        """Return the `srun` arguments that run a command in the container, or "" with no `image`.

        The job steps must share /tmp, because Ray's sockets are there.
        """
        cluster, storage, nodes = self.cluster, self.cluster.storage.path, self.cluster.nodes
        if not cluster.image:
            return ""
        if cluster.slurm.runtime == "pyxis":
            image_flags = [f"--container-image={cluster.image}", f"--container-name={cluster.name}"]
            mounts = f"--container-mounts={storage}:{storage},/tmp:/tmp,$PWD:$PWD"
            return f'{shlex.join(image_flags)} "{mounts}" "--container-workdir=$PWD"'
        gpus = ["--rocm" if nodes.vendor == "amd" else "--nv"] if nodes.gpus else []
        return shlex.join(["apptainer", "exec", *gpus, f"--bind={storage}", cluster.image])

    def _gpu_env_command(self) -> list[str]:
        """Return an `env` command that unsets the other GPU vendor's visible-device variables.

        Slurm may set the variables of every vendor. On AMD, the command also sets
        HIP_VISIBLE_DEVICES, which Ray needs whenever ROCR_VISIBLE_DEVICES is set. HIP's indices
        count within the devices that ROCR selects, so they start at 0.
        """
        nodes = self.cluster.nodes
        if nodes.vendor == "nvidia":
            return ["env", "-u", "ROCR_VISIBLE_DEVICES", "-u", "HIP_VISIBLE_DEVICES"]
        indices = ",".join(map(str, range(nodes.gpus)))
        unset = ("-u", "CUDA_VISIBLE_DEVICES", "-u", "GPU_DEVICE_ORDINAL")
        return ["env", *unset, f"HIP_VISIBLE_DEVICES={indices}"]


def _parse_time_limit(limit: str) -> int:
    """Convert a Slurm time limit to seconds, or return 0 if its format is unknown.

    The formats are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S.
    """
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        return 0
    days, _, rest = limit.rpartition("-")
    parts = list(map(int, rest.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(n * unit for n, unit in zip(parts, units, strict=False))
