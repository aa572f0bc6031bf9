"""The `burnish cluster` subcommands. Each takes a cluster file as its first argument."""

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
    """Print the Kubernetes manifests or the sbatch script. Add a config to render that job."""
    backend = _open_backend(file, renders=True)
    print_file(backend.render(_build_job(backend.cluster, arguments) if arguments else None))


@app.command()
def up(file: File) -> None:
    """Start the cluster, and download its models and data."""
    show(_open_backend(file, renders=True).up())


@app.command()
def submit(file: File, arguments: Arguments = None, follow: Follow = False) -> None:
    """Upload your files, start a run, and print the job's name. Submit again to resume."""
    from burnish.telemetry.console import logging_to, plain_console

    backend = _open_backend(file, renders=True)
    with logging_to(plain_console(stderr=True)):
        name = backend.submit(_build_job(backend.cluster, arguments or []))
    show([name])
    if follow:
        _show_log(backend.logs(name, follow))


@app.command()
def status(file: File) -> None:
    """Show the cluster and its jobs."""
    show(_open_backend(file).status())


@app.command()
def logs(file: File, job: Name = None, follow: Follow = False) -> None:
    """Print a job's log. The default is the newest job."""
    _show_log(_open_backend(file).logs(job, follow))


@app.command()
def stop(file: File, job: Name = None) -> None:
    """Stop a job, after it has saved a checkpoint."""
    show(_open_backend(file).stop(job))


@app.command()
def dashboard(
    file: File, port: Annotated[int, typer.Option(min=1, max=65535, help="The local port.")] = 8265
) -> None:
    """Forward Ray's dashboard to 127.0.0.1, until Ctrl-C."""
    show(_open_backend(file).dashboard(port))


@app.command()
def down(file: File) -> None:
    """Stop the jobs, and remove the cluster. No data is deleted."""
    show(_open_backend(file).down())


def _open_backend(file: Path, renders: bool = False) -> "RayCluster | SlurmCluster":
    """Load a cluster file, and return the backend for its `kind`.

    Set `renders` if the command copies the file's values into manifests, scripts or jobs. Secrets
    among those values are then refused.
    """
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


def _build_job(cluster: "Cluster", arguments: list[str]) -> "JobBundle":
    """Build the job, leaving variables that hold secrets for the cluster to expand."""
    from burnish.config.variables import leave_secret_variables_unexpanded
    from burnish.tools.cluster.job import make_job

    with leave_secret_variables_unexpanded():
        return make_job(cluster, load(arguments))


def _show_log(chunks: Iterable[str]) -> None:
    from burnish.telemetry.console import printable

    show(map(printable, chunks), end="")
