"""Defines the `burnish` commands. Each imports its code when it runs, so `--help` stays fast."""

import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.errors import BurnishError, UserError
from burnish.redaction import redacting_errors
from burnish.tools.cli import cluster
from burnish.tools.cli.common import Arguments, load, print_file, show, split

if TYPE_CHECKING:
    from burnish.config.schema import Config

app = typer.Typer(
    help="Post-train language models with reinforcement learning from verifiable rewards.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(cluster.app, name="cluster")

File = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="A dataset (anything that data.train accepts), or a config file.",
        show_default=False,
    ),
]
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[key=value ...]", show_default=False)
]


@app.command()
def train(arguments: Arguments = None) -> None:
    """Train a model. Run the same command again to resume."""
    from burnish.launch.start import start
    from burnish.tools.cli.summary import summarize_run

    print(summarize_run(start(load(arguments or []), given={})))


@app.command()
def config(arguments: Arguments = None) -> None:
    """Print the resolved config as YAML."""
    from burnish.config.load import dump_config

    print_file(dump_config(load(arguments or [], needs_secrets=False)))


@app.command()
def plan(
    arguments: Arguments = None,
    devices: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=2**16, help="Total number of devices.")
    ] = None,
    memory: Annotated[
        float | None,
        typer.Option(metavar="GB", help="Memory per GPU. Default: this machine's devices."),
    ] = None,
    per_node: Annotated[int, typer.Option(metavar="N", min=1, help="GPUs per node.")] = 8,
) -> None:
    """Estimate memory per rank, and suggest a parallel layout. No weights are loaded."""
    from burnish.tools.cli.plan import plan

    show(plan(load(arguments or [], needs_secrets=False), devices, memory, per_node))


@app.command()
def data(
    file: File,
    settings: Settings = None,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print every task as a JSON line.")
    ] = False,
) -> None:
    """Preview how a dataset is read. Add model=NAME to apply its chat template and tokenizer."""
    from burnish.tools.cli.data import describe_tasks, format_tasks_as_jsonl

    config = _load_data_config(file, settings or [])
    show(
        format_tasks_as_jsonl(config) if jsonl else (f"{part}\n" for part in describe_tasks(config))
    )


@app.command()
def grade(
    file: File,
    settings: Settings = None,
    jsonl: Annotated[
        bool, typer.Option("--jsonl", help="Print every reward as a JSON line.")
    ] = False,
    response: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column that holds the responses.")
    ] = None,
) -> None:
    """Run a reward function on a file of responses and answers. No model is loaded."""
    from burnish.tools.cli.grade import grade_file

    show(grade_file(_load_data_config(file, settings or []), response, jsonl))


@app.command()
def doctor(arguments: Arguments = None) -> None:
    """Check this machine. With a config, also test its data, reward, memory and one small step."""
    from burnish.tools.doctor.runner import run_doctor

    show(run_doctor(load(arguments) if arguments else None))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN [RUN ...]", show_default=False)],
    step: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=0, help="Also include this step's responses. Repeatable."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: report.html in the first run's folder."),
    ] = None,
) -> None:
    """Write an offline HTML report of curves, diagnoses and responses. Works during training."""
    from burnish.tools.report.page import write_report

    show(write_report(runs, step or [], output))


@app.command(name="eval")
def evaluate(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN | CHECKPOINT | RECIPE | FILE.yaml] [key=value ...]",
            help="What to evaluate, such as runs/quickstart, or model=NAME data=test.jsonl "
            "reward=math. Decoding is greedy by default. For pass@k, add "
            "eval.samples_per_prompt=8 eval.temperature=0.7.",
            show_default=False,
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="A model, run or checkpoint to compare with, task by task."
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Use only the first N tasks of each source."),
    ] = None,
    passing: Annotated[
        float, typer.Option(metavar="REWARD", help="The minimum reward that counts as a pass.")
    ] = 1.0,
    responses: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the responses to this Parquet file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Evaluate a model or checkpoint. Reports mean reward, pass@k and majority@k."""
    from burnish.tools.evaluation.evaluator import EvalOptions, run_evaluation
    from burnish.tools.evaluation.scores import format_scores
    from burnish.tools.evaluation.settings import load_eval_config

    config = load_eval_config(*split(arguments or []))
    show(
        format_scores(
            lambda: run_evaluation(config, EvalOptions(against, limit, passing, responses)), as_json
        )
    )


@app.command()
def export(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="RUN | CHECKPOINT",
            help="A checkpoint, or a run folder for its newest checkpoint.",
            show_default=False,
        ),
    ],
    target: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.", show_default=False)
    ],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the LoRA adapter.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The run's initial model, if it has moved.")
    ] = None,
) -> None:
    """Export a checkpoint as a Hugging Face model. Any LoRA adapter is merged in."""
    from burnish.tools.export import export

    print(f"Wrote {export(source, target.expanduser(), adapter, base)} to {target}")


@app.command(context_settings={"ignore_unknown_options": True})
def verl(
    options: Settings = None,
    only_print: Annotated[
        bool, typer.Option("--print", help="Print the equivalent Burnish config, without training.")
    ] = False,
) -> None:
    """Train with verl's command-line options. Accepts those of main_ppo and the DAPO recipe."""
    from burnish.config.load import dump_config
    from burnish.launch.start import start
    from burnish.telemetry.console import logging_to, plain_console
    from burnish.tools.cli.summary import summarize_run
    from burnish.tools.verl.translate import translate

    with logging_to(plain_console(stderr=True)):
        config = translate(options or [])
    if only_print:
        print_file(dump_config(config))
    else:
        print(summarize_run(start(config, given={})))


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


def _load_data_config(file: str, settings: list[str]) -> "Config":
    """Load a config for `data` or `grade`, whose argument is a dataset or a YAML config file."""
    from burnish.config.load import load_config, parse_overrides

    overrides = parse_overrides(settings)
    if not file.endswith((".yaml", ".yml")):
        return load_config(None, overrides | {"data.train": file})
    config = load_config(file, overrides)
    if config.data.train is None:
        raise UserError(f"{file} names no data. Add data=FILE.")
    return config
