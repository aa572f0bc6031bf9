"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import io
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from burnish.errors import BurnishError, UserError

if TYPE_CHECKING:
    from burnish.config.schema import Config

app = typer.Typer(
    help="Post-train language models with reinforcement learning from verifiable rewards.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE | FILE.yaml] [key=value ...]",
        help="A recipe such as quickstart, or a config file; then settings such as train.steps=20.",
        show_default=False,
    ),
]


@app.command()
def train(arguments: Arguments = None) -> None:
    """Train a model. The same command again resumes."""
    from burnish.cli.summary import summarise
    from burnish.launch.start import start

    print(summarise(start(_load(arguments or []), functions={})))


@app.command()
def config(arguments: Arguments = None) -> None:
    """Print the resolved config as YAML."""
    from burnish.config.load import dump_config

    print(dump_config(_load(arguments or [])), end="")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the locale cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="burnish")
    except BurnishError as error:
        from burnish.telemetry.console import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def _load(arguments: list[str]) -> "Config":
    from burnish.config.load import load_config, parse_overrides

    names_source = bool(arguments) and "=" not in arguments[0].partition("/")[0]
    source = arguments[0] if names_source else None
    return load_config(source, parse_overrides(arguments[names_source:]))
