"""`burnish cluster`. Each command takes a cluster file."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.tools.cli.common import Arguments, load, print_file, show

if TYPE_CHECKING:
    from burnish.tools.cluster.file import Cluster
    from burnish.tools.cluster.job import JobBundle
    from burnish.tools.cluster.rayjobs import RayCluster
    from burnish.tools.cluster.slurm import SlurmCluster

app = typer.Typer(
    help="Run on Kubernetes, Slurm or a Ray cluster.", no_args_is_help=True, rich_markup_mode=None
)

File = Annotated[Path, typer.Argument(metavar="CLUSTER.yaml", show_default=False)]
Name = Annotated[str | None, typer.Argument(metavar="[JOB]", show_default=False)]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Print the log until the job ends.")]


@app.command()
def render(file: File, arguments: Arguments = None) -> None:
    """Print the manifests or the sbatch script. With a run's settings, those of that job."""
    place = _open(file, renders=True)
    print_file(place.render(_job(place.cluster, arguments) if arguments else None))


@app.command()
def up(file: File) -> None:
    """Start the cluster, and download its models and data."""
    show(_open(file, renders=True).up())


@app.command()
def submit(file: File, arguments: Arguments = None, follow: Follow = False) -> None:
    """Start a run, with your files, and print the job's name. The same command again resumes."""
    from burnish.telemetry.console import logging_to, plain_console

    place = _open(file, renders=True)
    with logging_to(plain_console(stderr=True)):
        name = place.submit(_job(place.cluster, arguments or []))
    show([name])
    if follow:
        _show_log(place.logs(name, follow))


@app.command()
def status(file: File) -> None:
    """Show the cluster and its jobs."""
    show(_open(file).status())


@app.command()
def logs(file: File, job: Name = None, follow: Follow = False) -> None:
    """Print a job's log, or the newest job's."""
    _show_log(_open(file).logs(job, follow))


@app.command()
def stop(file: File, job: Name = None) -> None:
    """Let a job save, and end it."""
    show(_open(file).stop(job))


@app.command()
def dashboard(file: File, port: Annotated[int, typer.Option(min=1, max=65535)] = 8265) -> None:
    """Forward Ray's dashboard to 127.0.0.1, until Ctrl-C."""
    show(_open(file).dashboard(port))


@app.command()
def down(file: File) -> None:
    """Stop the jobs, and remove the cluster. No data is deleted."""
    show(_open(file).down())


def _open(file: Path, renders: bool = False) -> "RayCluster | SlurmCluster":
    """Load a cluster file. If the command `renders` its values, they may hold no secret."""
    from burnish.tools.cluster.file import load_cluster, refuse_secrets
    from burnish.tools.cluster.kuberay import KubeRayCluster
    from burnish.tools.cluster.rayjobs import RayCluster
    from burnish.tools.cluster.slurm import SlurmCluster

    cluster = load_cluster(file.expanduser())
    if renders:
        refuse_secrets(cluster, file)
    if cluster.kind == "slurm":
        return SlurmCluster(cluster)
    return KubeRayCluster(cluster) if cluster.kind == "kubernetes" else RayCluster(cluster)


def _job(cluster: "Cluster", arguments: list[str]) -> "JobBundle":
    from burnish.config.variables import leave_secret_variables_unexpanded
    from burnish.tools.cluster.job import make_job

    with leave_secret_variables_unexpanded():
        return make_job(cluster, load(arguments))


def _show_log(pieces: Iterable[str]) -> None:
    from burnish.telemetry.console import printable

    show(map(printable, pieces), end="")
