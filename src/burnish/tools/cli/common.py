"""What the commands share: reading a run's settings, and printing results."""

import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from burnish.config.schema import Config

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE | FILE.yaml] [key=value ...]",
        help="A recipe such as quickstart, or a config file; then settings such as train.steps=20.",
        show_default=False,
    ),
]


def load(arguments: list[str], needs_secrets: bool = True) -> "Config":
    from burnish.config.load import load_config

    return load_config(*split(arguments), needs_secrets)


def split(arguments: list[str]) -> tuple[str | None, dict[str, Any]]:
    """The recipe, file or folder, if there is one, and the overrides."""
    from burnish.config.load import parse_overrides

    names_source = bool(arguments) and "=" not in arguments[0].partition("/")[0]
    source = arguments[0] if names_source else None
    return source, parse_overrides(arguments[names_source:])


def print_file(text: str) -> None:
    """Print text that is meant to be saved as a file, as UTF-8 whatever the locale is."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def show(lines: Iterable[str], end: str = "\n") -> None:
    """They are made as they are printed, with warnings on standard error."""
    from burnish.plugins.finding import forgetting_imports
    from burnish.telemetry.console import logging_to, plain_console

    out = sys.stdout
    with logging_to(plain_console(stderr=True)), forgetting_imports(), redirect_stdout(sys.stderr):
        for line in lines:  # what a reward prints must not be among them
            print(line, end=end, file=out, flush=True)
