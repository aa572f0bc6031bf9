"""Slurm: each job is an sbatch script that starts Ray on its own allocation."""

import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from burnish.errors import UserError
from burnish.tools.cluster import fetch, programs
from burnish.tools.cluster.file import Cluster
from burnish.tools.cluster.job import CONFIG_FILE, JobBundle

_POLL_SECONDS = 2


class SlurmCluster:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._logs = Path(cluster.storage.path, "logs")

    def render(self, job: JobBundle | None) -> str:
        """With no `job`, the script trains on its own arguments."""
        cluster, nodes = self.cluster, self.cluster.nodes
        script = Path(__file__).with_name("job.sbatch").read_text(encoding="utf-8")
        resources = [
            f"--num-gpus={nodes.gpus}",
            *([f"--num-cpus={nodes.cpus}"] if nodes.cpus else []),
        ]
        values = {
            "directives": "\n".join(f"#SBATCH {flag}" for flag in self._flags()),
            "setup": cluster.slurm.setup,
            "environment": shlex.join(f"{name}={x}" for name, x in cluster.environment.items()),
            "container": self._container(),
            "gpus": shlex.join(self._gpu_variables()),
            "resources": shlex.join(resources),
            "download": shlex.join(fetch.command(cluster) or []),
            "private": shlex.quote(f"{cluster.storage.path}/.burnish"),
            "config": shlex.quote(job.files[CONFIG_FILE].decode() if job else ""),
            "arguments": '"$private/config.yaml"'
            if job
            else '"$@" placement.ray=auto placement.wait=900',
        }
        return re.sub(r"@\{(\w+)\}", lambda match: values[match[1]], script)

    def up(self) -> Iterator[str]:
        self._logs.mkdir(parents=True, exist_ok=True)
        programs.call(["sbatch", "--test-only"], self.render(None))
        yield "Slurm accepts the script. Each job starts Ray on its own nodes."

    def down(self) -> Iterator[str]:
        yield from [self._stop(*job[:2]) for job in self._queued()] or ["No jobs."]

    def submit(self, job: JobBundle) -> str:
        for number, *_, folder in self._queued():
            if folder == job.folder:
                raise UserError(f"The job {number} is still queued or running in {folder}.")
        self._logs.mkdir(parents=True, exist_ok=True)
        command = ["sbatch", "--parsable", f"--comment={job.folder}"]
        return programs.call(command, self.render(job)).strip().partition(";")[0]

    def status(self) -> Iterator[str]:
        yield from ["  ".join(job) for job in self._queued()] or ["No jobs are queued or running."]

    def logs(self, name: str | None, follow: bool) -> Iterator[str]:
        prefix = f"{self.cluster.name}-"
        stems = (file.stem.removeprefix(prefix) for file in self._logs.glob(f"{prefix}*.log"))
        known = [
            number for number in (*stems, *(job[0] for job in self._queued())) if number.isdigit()
        ]
        if not known or name not in (None, *known):
            raise UserError(f"There is no log of such a job in {self._logs}.")
        number, shown = name or max(known, key=int), 0
        while True:
            active = follow and any(job[0] == number for job in self._queued())
            if (file := self._logs / f"{prefix}{number}.log").exists():
                with file.open("rb") as log:
                    log.seek(shown)
                    yield log.read().decode(errors="replace")
                    shown = log.tell()
            if not active:
                return
            time.sleep(_POLL_SECONDS)

    def stop(self, name: str | None) -> Iterator[str]:
        yield self._stop(*self._one(name)[:2])

    def dashboard(self, port: int) -> Iterator[str]:
        number, state, where, _ = self._one(None)
        if state != "RUNNING":
            raise UserError(f"The job {number} has not started.")
        head = programs.call(["scontrol", "show", "hostnames", where]).split()[0]
        programs.require("ssh")
        token = f"{self.cluster.storage.path}/.burnish/{number}/token"
        yield f"http://127.0.0.1:{port}, with the token in {token}"
        subprocess.run(["ssh", "-N", "-L", f"127.0.0.1:{port}:127.0.0.1:8265", head])

    def _one(self, name: str | None) -> list[str]:
        found = [job for job in self._queued() if name in (None, job[0])]
        if len(found) != 1:
            how_many = "several jobs, so name one" if found else "no such job"
            raise UserError(f"The queue has {how_many}. See `burnish cluster status`.")
        return found[0]

    def _stop(self, number: str, state: str) -> str:
        gently = ["--batch", "--signal=TERM"] if state == "RUNNING" else []
        programs.call(["scancel", *gently, number])
        deadline = time.monotonic() + self.cluster.grace
        while any(job[0] == number for job in self._queued()):
            if time.monotonic() > deadline:
                programs.call(["scancel", number])
            time.sleep(_POLL_SECONDS)
        return f"{number}  STOPPED"

    def _queued(self) -> list[list[str]]:
        """Each job's number, state, nodes or reason for waiting, and run folder."""
        whose = (f"--user={os.getuid()}", f"--name={self.cluster.name}")
        lines = programs.call(["squeue", "--noheader", *whose, "--format=%i|%T|%R|%k"])
        return [line.split("|", 3) for line in lines.splitlines()]

    def _flags(self) -> Iterator[str]:
        cluster, nodes = self.cluster, self.cluster.nodes
        usual = {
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
        if cluster.slurm.options.keys() & {"mem-per-cpu", "mem-per-gpu"}:
            del usual["mem"]
        if 0 < _seconds(cluster.slurm.options.get("time", "")) <= 2 * cluster.grace:
            raise UserError(
                f"A job stops `grace` seconds before its time limit, and that is {cluster.grace}. "
                "Lower it to under half of `slurm.options.time`."
            )
        if taken := cluster.slurm.options.keys() & {"job-name", "output", "signal", "comment"}:
            raise UserError(f"`slurm.options` cannot hold `{min(taken)}`, which Burnish sets.")
        for name, value in (usual | cluster.slurm.options).items():
            if value not in (None, "false"):
                yield f"--{name}" if value == "true" else f"--{name}={value}"

    def _container(self) -> str:
        """Shell words, after srun's own flags. Ray's sockets are in /tmp, which steps share."""
        cluster, storage, nodes = self.cluster, self.cluster.storage.path, self.cluster.nodes
        if not cluster.image:
            return ""
        if cluster.slurm.runtime == "pyxis":
            named = [f"--container-image={cluster.image}", f"--container-name={cluster.name}"]
            mounts = f"--container-mounts={storage}:{storage},/tmp:/tmp,$PWD:$PWD"
            return f'{shlex.join(named)} "{mounts}" "--container-workdir=$PWD"'
        gpus = ["--rocm" if nodes.vendor == "amd" else "--nv"] if nodes.gpus else []
        return shlex.join(["apptainer", "exec", *gpus, f"--bind={storage}", cluster.image])

    def _gpu_variables(self) -> list[str]:
        """Slurm may set every maker's. Ray wants HIP's beside ROCR's, counting within that."""
        nodes = self.cluster.nodes
        if nodes.vendor == "nvidia":
            return ["env", "-u", "ROCR_VISIBLE_DEVICES", "-u", "HIP_VISIBLE_DEVICES"]
        every = ",".join(map(str, range(nodes.gpus)))
        unset = ("-u", "CUDA_VISIBLE_DEVICES", "-u", "GPU_DEVICE_ORDINAL")
        return ["env", *unset, f"HIP_VISIBLE_DEVICES={every}"]


def _seconds(limit: str) -> int:
    """Of a time limit: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Any other is 0."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        return 0
    days, _, rest = limit.rpartition("-")
    parts = list(map(int, rest.split(":")))
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(n * unit for n, unit in zip(parts, units, strict=False))
