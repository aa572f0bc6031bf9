"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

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
        metavar="FILE", help="Anything that data.train takes, or a config file.", show_default=False
    ),
]
Settings = Annotated[
    list[str] | None, typer.Argument(metavar="[key=value ...]", show_default=False)
]


@app.command()
def train(arguments: Arguments = None) -> None:
    """Train a model. The same command again resumes."""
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
        int | None, typer.Option(metavar="N", min=1, max=2**16, help="How many there are in all.")
    ] = None,
    memory: Annotated[
        float | None,
        typer.Option(metavar="GB", help="Of each GPU. Without it, the devices are this machine's."),
    ] = None,
    per_node: Annotated[int, typer.Option(metavar="N", min=1, help="GPUs in a node.")] = 8,
) -> None:
    """Show each rank's memory, and suggest a layout. Only the model's config is read."""
    from burnish.tools.cli.plan import plan

    show(plan(load(arguments or [], needs_secrets=False), devices, memory, per_node))


@app.command()
def data(
    file: File,
    settings: Settings = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print every prompt and answer.")] = False,
) -> None:
    """Show how tasks are read. With model=NAME, as the model sees them."""
    from burnish.tools.cli.data import as_jsonl, describe

    config = _load_for(file, settings or [])
    show(as_jsonl(config) if jsonl else (f"{part}\n" for part in describe(config)))


@app.command()
def grade(
    file: File,
    settings: Settings = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print every row's reward.")] = False,
    response: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Where the responses are.")
    ] = None,
) -> None:
    """Try a reward on rows that hold a response and an answer. No model is loaded."""
    from burnish.tools.cli.grade import grade_file

    show(grade_file(_load_for(file, settings or []), response, jsonl))


@app.command()
def doctor(arguments: Arguments = None) -> None:
    """Check this machine. Given a config, also try its data, reward, memory and one small step."""
    from burnish.tools.doctor.runner import examine

    show(examine(load(arguments) if arguments else None))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN [RUN ...]", show_default=False)],
    step: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=0, help="Hold this step's responses too. May be repeated."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In place of the first run's report.html.")
    ] = None,
) -> None:
    """Write one offline page of curves, diagnoses and responses. A run may still be going."""
    from burnish.tools.report.page import write_report

    show(write_report(runs, step or [], output))


@app.command(name="eval")
def evaluate(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN | CHECKPOINT | RECIPE | FILE.yaml] [key=value ...]",
            help="Such as runs/quickstart, or model=NAME data=test.jsonl reward=math. For pass@k, "
            "add eval.samples_per_prompt=8 eval.temperature=0.7.",
            show_default=False,
        ),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Compare with this model, run or checkpoint, by task."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Ask the first N tasks of each source.")
    ] = None,
    passing: Annotated[
        float, typer.Option(metavar="REWARD", help="The least reward of a response that passes.")
    ] = 1.0,
    responses: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the responses there, as Parquet.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Score a model or checkpoint: the mean with its interval, pass@k and majority@k."""
    from burnish.tools.cli.scores import as_lines
    from burnish.tools.evaluation.evaluator import EvalOptions, examine
    from burnish.tools.evaluation.settings import load_eval_config

    config = load_eval_config(*split(arguments or []))
    show(
        as_lines(lambda: examine(config, EvalOptions(against, limit, passing, responses)), as_json)
    )


@app.command()
def export(
    source: Annotated[Path, typer.Argument(metavar="RUN | CHECKPOINT", show_default=False)],
    target: Annotated[Path, typer.Argument(metavar="FOLDER", show_default=False)],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only the LoRA adapter.")
    ] = False,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The run's initial model, if it has moved.")
    ] = None,
) -> None:
    """Write a checkpoint, or a run's newest, as a model. Any LoRA adapter is merged in."""
    from burnish.tools.export import export

    print(f"Wrote {export(source, target.expanduser(), adapter, base)} to {target}")


@app.command(context_settings={"ignore_unknown_options": True})
def verl(
    options: Settings = None,
    only_print: Annotated[
        bool, typer.Option("--print", help="Print the same run as a Burnish config.")
    ] = False,
) -> None:
    """Train with the options of verl.trainer.main_ppo, or of its DAPO recipe."""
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
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with redacting_errors():
            app(prog_name="burnish")
    except BurnishError as error:
        from burnish.telemetry.console import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _load_for(file: str, settings: list[str]) -> "Config":
    from burnish.config.load import load_config, parse_overrides

    overrides = parse_overrides(settings)
    if not file.endswith((".yaml", ".yml")):
        return load_config(None, overrides | {"data.train": file})
    config = load_config(file, overrides)
    if config.data.train is None:
        raise UserError(f"{file} names no data. Add data=FILE.")
    return config
