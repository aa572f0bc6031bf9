"""Helpers that the commands share, for parsing config arguments and printing results."""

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
        help="A recipe (such as quickstart) or a config file, then overrides like train.steps=20.",
        show_default=False,
    ),
]


def load(arguments: list[str], needs_secrets: bool = True) -> "Config":
    """Load a config from command-line arguments: an optional source, then key=value overrides."""
    from burnish.config.load import load_config

    return load_config(*split(arguments), needs_secrets)


def split(arguments: list[str]) -> tuple[str | None, dict[str, Any]]:
    """Split arguments into the config source (recipe, file, folder or None) and the overrides."""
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
    """Print a command's results on stdout, and everything else on stderr.

    Pass a generator, so that its work runs in here. Logs and anything that a reward function prints
    then go to stderr, and cannot mix with the results.
    """
    from burnish.plugins.finding import isolated_imports
    from burnish.telemetry.console import logging_to, plain_console

    out = sys.stdout
    with logging_to(plain_console(stderr=True)), isolated_imports(), redirect_stdout(sys.stderr):
        for line in lines:
            print(line, end=end, file=out, flush=True)
