"""Defines the `burnish` commands. Each imports its code when it runs, so `--help` stays fast."""

import io
import math
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from burnish.errors import BurnishError, UserError
from burnish.redaction import known_secrets, redacting_errors, replace_known

if TYPE_CHECKING:
    from burnish.config.schema import Config
    from burnish.tools.cluster.file import Cluster
    from burnish.tools.cluster.job import JobBundle
    from burnish.tools.cluster.rayjobs import RayCluster
    from burnish.tools.cluster.slurm import SlurmCluster

app = Typer(
    help="Post-train language models with reinforcement learning from verifiable rewards.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
cluster_app = Typer(
    help="Run on Kubernetes, Slurm or a Ray cluster.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(cluster_app, name="cluster")


def _argument(metavar: str, description: str | None = None) -> Any:
    return Argument(metavar=metavar, help=description, show_default=False)


_CONFIG = _argument(
    "[RECIPE | FILE.yaml] [key=value ...]",
    "A recipe (such as quickstart) or a config file, then overrides like train.steps=20.",
)
_EVALUATED = _argument(
    "[RUN | CHECKPOINT | RECIPE | FILE.yaml] [key=value ...]",
    "What to evaluate, such as runs/quickstart, or model=NAME data=test.jsonl reward=math. "
    "Decoding is greedy by default. For pass@k, add eval.samples_per_prompt=8 "
    "eval.temperature=0.7.",
)
_GENERATED = _argument(
    "[RUN | CHECKPOINT | RECIPE | FILE.yaml] [key=value ...]",
    "The model and the tasks, such as runs/quickstart, or model=NAME data=prompts.jsonl. For "
    "several responses to each prompt, add rollout.samples_per_prompt=8.",
)
_DATA = _argument("FILE", "A dataset (anything that data.train accepts), or a config file.")
_SERVED = _argument("MODEL | RUN | CHECKPOINT", "What to serve, such as runs/quickstart.")
_SAVED = _argument("RUN | CHECKPOINT", "A checkpoint, or a run folder for its newest checkpoint.")

Arguments = Annotated[list[str] | None, _CONFIG]
OverrideArguments = Annotated[list[str] | None, _argument("[key=value ...]")]
Limit = Annotated[
    int | None, Option(metavar="N", min=1, help="Use only the first N tasks of each source.")
]
ClusterFile = Annotated[Path, _argument("CLUSTER.yaml")]
JobName = Annotated[str | None, _argument("[JOB]")]
Follow = Annotated[bool, Option("--follow", "-f", help="Print the log until the job ends.")]


def main() -> None:
    """Run the command line. Exits with 2 after a `UserError`, and 1 after any other error."""
    # A model's output may contain characters that the locale cannot encode.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with redacting_errors():
            app(prog_name="burnish")
    except BurnishError as error:
        from burnish.telemetry.console import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


@app.command()
def train(arguments: Arguments = None) -> None:
    """Train a model. Run the same command again to resume."""
    _train(parse_config(arguments))


@app.command()
def config(arguments: Arguments = None) -> None:
    """Print the resolved config as YAML."""
    from burnish.config.load import dump_config

    _print_file(dump_config(parse_config(arguments, needs_secrets=False)))


@app.command()
def plan(
    arguments: Arguments = None,
    devices: Annotated[
        int | None, Option(metavar="N", min=1, max=2**16, help="Total number of devices.")
    ] = None,
    memory: Annotated[
        float | None, Option(metavar="GB", help="Memory per GPU. Default: this machine's devices.")
    ] = None,
    per_node: Annotated[int, Option(metavar="N", min=1, help="GPUs per node.")] = 8,
) -> None:
    """Estimate memory per rank, and suggest a parallel layout. No weights are loaded."""
    from burnish.tools.cli.plan import plan

    _show(plan(parse_config(arguments, needs_secrets=False), devices, memory, per_node))


@app.command()
def data(
    file: Annotated[str, _DATA],
    settings: Arguments = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Print every task as a JSON line.")] = False,
) -> None:
    """Preview how a dataset is read. Add model=NAME to apply its chat template and tokenizer."""
    from burnish.tools.cli.data import describe_tasks, format_tasks_as_jsonl

    config = _load_data_config(file, settings, needs_reward=False)
    if jsonl:
        _show(format_tasks_as_jsonl(config))
    else:
        _show(describe_tasks(config), end="\n\n")


@app.command()
def grade(
    file: Annotated[str, _DATA],
    settings: Arguments = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Print every reward as a JSON line.")] = False,
    response: Annotated[
        str | None, Option(metavar="COLUMN", help="The column that holds the responses.")
    ] = None,
) -> None:
    """Run a reward function on a file of responses and answers. No model is loaded."""
    from burnish.tools.cli.grade import grade_file

    _show(grade_file(_load_data_config(file, settings, needs_reward=True), response, jsonl))


@app.command()
def doctor(arguments: Arguments = None) -> None:
    """Check this machine. With a config, also test its data, reward, memory and one small step."""
    from burnish.tools.doctor.runner import run_doctor

    _show(run_doctor(parse_config(arguments) if arguments else None))


@app.command()
def report(
    runs: Annotated[list[Path], _argument("RUN [RUN ...]")],
    step: Annotated[
        list[int] | None,
        Option(metavar="N", min=0, help="Also include this step's responses. Repeatable."),
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Default: report.html in the first run's folder.")
    ] = None,
    watch: Annotated[
        bool, Option("--watch", help="Serve a page on 127.0.0.1 that follows the runs.")
    ] = False,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="The port for --watch. Default: a free one.")
    ] = None,
) -> None:
    """Write an HTML report of curves, diagnoses and responses, or follow a run with --watch."""
    from burnish.tools.report.page import write_report
    from burnish.tools.report.watch import watch_runs

    if watch and output:
        raise UserError("--output would do nothing with --watch, which writes no file.")
    if port is not None and not watch:
        raise UserError("--port would do nothing without --watch.")
    steps = step or []
    _show(watch_runs(runs, steps, port or 0) if watch else write_report(runs, steps, output))


@app.command(name="eval")
def evaluate(
    arguments: Annotated[list[str] | None, _EVALUATED] = None,
    against: Annotated[
        str | None,
        Option(metavar="MODEL", help="A model, run or checkpoint to compare with, task by task."),
    ] = None,
    limit: Limit = None,
    passing: Annotated[
        float, Option(metavar="REWARD", help="The minimum reward that counts as a pass.")
    ] = 1.0,
    responses: Annotated[
        Path | None, Option(metavar="FILE", help="Save the responses to this Parquet file.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Evaluate a model or checkpoint. Reports mean reward, pass@k and majority@k."""
    from burnish.tools.evaluation.evaluator import run_evaluation
    from burnish.tools.evaluation.settings import load_eval_config

    config = load_eval_config(*split_arguments(arguments))
    _check_passing(passing)
    _show(run_evaluation(config, against, limit, passing, responses, as_json))


@app.command()
def generate(
    output: Annotated[Path, Option(metavar="FILE", help="A new .jsonl file for the responses.")],
    arguments: Annotated[list[str] | None, _GENERATED] = None,
    best: Annotated[bool, Option("--best", help="Keep only each task's best response.")] = False,
    correct: Annotated[bool, Option("--correct", help="Keep only responses that pass.")] = False,
    passing: Annotated[
        float | None, Option(metavar="REWARD", help="The minimum reward for --correct. Default: 1.")
    ] = None,
    unfinished: Annotated[
        bool, Option("--keep-unfinished", help="Also keep responses that were cut off or failed.")
    ] = False,
    limit: Limit = None,
) -> None:
    """Write a model's responses to prompts, as data for SFT. Run it again to resume."""
    from burnish.tools.evaluation.settings import load_generate_config
    from burnish.tools.generation.generate import Selection, run_generation

    if passing is not None and not correct:
        raise UserError("--passing would do nothing without --correct.")
    _check_passing(passing)
    selection = Selection(best, correct, 1.0 if passing is None else passing, unfinished)
    config = load_generate_config(*split_arguments(arguments), selection.needs_reward)
    _show(run_generation(config, output, selection, limit))


@app.command()
def serve(
    source: Annotated[str, _SERVED],
    settings: OverrideArguments = None,
    port: Annotated[
        int, Option(min=0, max=65535, help="The port on 127.0.0.1. 0 picks a free one.")
    ] = 8000,
    max_model_len: Annotated[
        int | None,
        Option(
            metavar="N", min=2, help="Token limit of a prompt and its reply. Default: the model's."
        ),
    ] = None,
) -> None:
    """Serve a model with OpenAI's and Anthropic's APIs. BURNISH_API_KEY sets the API key."""
    from burnish.config.load import parse_overrides
    from burnish.telemetry.console import logging_to, plain_console
    from burnish.tools.evaluation.settings import load_serve_config

    config = load_serve_config(source, parse_overrides(settings or []))
    from burnish.tools.serve import run_server  # This is last, since it imports torch.

    with logging_to(plain_console(stderr=True)):
        run_server(config, port, max_model_len)


@app.command()
def export(
    source: Annotated[Path, _SAVED],
    target: Annotated[
        Path | None, _argument("[FOLDER]", "A new or empty folder. Default: RUN/export-step-N.")
    ] = None,
    best: Annotated[
        bool, Option("--best", help="Export the run's checkpoint with the best held-out score.")
    ] = False,
    adapter: Annotated[bool, Option("--adapter", help="Write only the LoRA adapter.")] = False,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="The run's initial model, if it has moved.")
    ] = None,
) -> None:
    """Export a checkpoint as a Hugging Face model. Any LoRA adapter is merged in."""
    from burnish.tools.export import export

    print("Wrote {} to {}".format(*export(source, target, adapter, base, best)))


@app.command(context_settings={"ignore_unknown_options": True})
def verl(
    options: OverrideArguments = None,
    only_print: Annotated[
        bool, Option("--print", help="Print the equivalent Burnish config, without training.")
    ] = False,
) -> None:
    """Train with verl's command-line options. Accepts those of main_ppo and the DAPO recipe."""
    from burnish.config.load import dump_config
    from burnish.telemetry.console import logging_to, plain_console
    from burnish.tools.verl.translate import translate

    with logging_to(plain_console(stderr=True)):
        config = translate(options or [])
    if only_print:
        _print_file(dump_config(config))
    else:
        _train(config)


@cluster_app.command()
def render(file: ClusterFile, arguments: Arguments = None) -> None:
    """Print the Kubernetes manifests or the sbatch script. Add a config to render that job."""
    backend = _open_backend(file, renders=True)
    _print_file(backend.render(_build_job(backend.cluster, arguments) if arguments else None))


@cluster_app.command()
def up(file: ClusterFile) -> None:
    """Start the cluster, and download its models and data."""
    _show(_open_backend(file, renders=True).up())


@cluster_app.command()
def submit(file: ClusterFile, arguments: Arguments = None, follow: Follow = False) -> None:
    """Upload your files, start a run, and print the job's name. Submit again to resume."""
    from burnish.telemetry.console import logging_to, plain_console, printable

    backend = _open_backend(file, renders=True)
    with logging_to(plain_console(stderr=True)):
        name = backend.submit(_build_job(backend.cluster, arguments))
    _show([name])
    if follow:
        _show(map(printable, backend.logs(name, follow)), end="")


@cluster_app.command()
def status(file: ClusterFile) -> None:
    """Show the cluster and its jobs."""
    _show(_open_backend(file).status())


@cluster_app.command()
def logs(file: ClusterFile, job: JobName = None, follow: Follow = False) -> None:
    """Print a job's log. The default is the newest job."""
    from burnish.telemetry.console import printable

    _show(map(printable, _open_backend(file).logs(job, follow)), end="")


@cluster_app.command()
def stop(file: ClusterFile, job: JobName = None) -> None:
    """Stop a job, after it has saved a checkpoint."""
    _show(_open_backend(file).stop(job))


@cluster_app.command()
def dashboard(
    file: ClusterFile, port: Annotated[int, Option(min=1, max=65535, help="The local port.")] = 8265
) -> None:
    """Forward Ray's dashboard to 127.0.0.1, until Ctrl-C."""
    _show(_open_backend(file).dashboard(port))


@cluster_app.command()
def down(file: ClusterFile) -> None:
    """Stop the jobs, and remove the cluster. No data is deleted."""
    _show(_open_backend(file).down())


def parse_config(arguments: list[str] | None, needs_secrets: bool = True) -> "Config":
    """Load a config from command-line arguments: an optional source, then key=value overrides."""
    from burnish.launch.initial_model import load_training_config

    return load_training_config(*split_arguments(arguments), needs_secrets)


def split_arguments(arguments: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    """Split arguments into the config source (recipe, file, folder or None) and the overrides."""
    from burnish.config.load import parse_overrides

    if arguments and "=" not in arguments[0].partition("/")[0]:
        return arguments[0], parse_overrides(arguments[1:])
    return None, parse_overrides(arguments or [])


def _check_passing(passing: float | None) -> None:
    if passing is not None and not math.isfinite(passing):
        raise UserError("--passing should be a reward, such as 0.5.")


def _load_data_config(file: str, settings: list[str] | None, needs_reward: bool) -> "Config":
    """Load the config for `burnish data` or `burnish grade`.

    `file` is a YAML config or a dataset. After a dataset, `settings` may start with a config
    source, whose `data.train` the dataset replaces.
    """
    from burnish.config.load import complete, load_config, load_settings, parse_overrides, validate

    if not file.endswith((".yaml", ".yml")):
        source, overrides = split_arguments(settings)
        merged = load_settings(source, overrides)
        if needs_reward and "reward" not in overrides:
            replaced = validate({"data.train": merged.get("data.train")}, whole=False).data.train
            if isinstance(replaced, tuple) and any(x.reward for x in replaced):
                raise UserError(
                    f"The data sources of {source} have their own rewards. Add reward=NAME."
                )
        return complete(merged | {"data.train": file}, source)
    config = load_config(file, parse_overrides(settings or []))
    if config.data.train is None:
        raise UserError(f"{file} names no data. Add data=FILE.")
    return config


def _train(config: "Config") -> None:
    from burnish.launch.start import start
    from burnish.tools.cli.summary import summarize_run

    print(summarize_run(start(config, given={})))


def _open_backend(file: Path, renders: bool = False) -> "RayCluster | SlurmCluster":
    """Load a cluster file, and return the backend for its `kind`.

    Set `renders` for a command that copies the file's values into manifests, scripts or jobs. A
    secret among those values is then refused.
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


def _build_job(cluster: "Cluster", arguments: list[str] | None) -> "JobBundle":
    """Bundle a config and its files as a cluster job. Secret `${NAME}`s stay unexpanded."""
    from burnish.config.variables import leave_secret_variables_unexpanded
    from burnish.tools.cluster.job import make_job

    with leave_secret_variables_unexpanded():
        return make_job(cluster, parse_config(arguments))


def _print_file(text: str) -> None:
    """Print text that is meant to be saved as a file, as UTF-8 whatever the locale is."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _show(lines: Iterable[str], end: str = "\n") -> None:
    """Print a command's results on stdout, without credentials, and everything else on stderr.

    `lines` should be a generator, so that the command runs while stdout is redirected. Logs and
    anything that a reward function prints then go to stderr, and cannot mix with the results.
    """
    from burnish.plugins.finding import isolated_imports
    from burnish.telemetry.console import logging_to, plain_console, warn_of_redacted_output

    out, secrets, redacted_lines = sys.stdout, known_secrets(), 0
    with logging_to(plain_console(stderr=True)), isolated_imports(), redirect_stdout(sys.stderr):
        for line in lines:
            redacted = replace_known(line, secrets)
            redacted_lines += redacted != line
            print(redacted, end=end, file=out, flush=True)
        warn_of_redacted_output(redacted_lines, "lines")
