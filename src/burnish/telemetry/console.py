"""Console output: the log handler for progress and warnings, and helpers to format text."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console

from burnish.redaction import REDACTED, redact, redact_known
from burnish.types import Metrics


class _Handler(logging.Handler):
    """Prints log records to a rich console, above the progress bar if there is one."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = ("warning: ", "yellow") if record.levelno >= logging.WARNING else ("", None)
        self._console.print(prefix + printable(record.getMessage()), style=style)


def _redact_record(record: logging.LogRecord) -> bool:
    """A logging filter that removes the secrets from a record's message."""
    message = record.getMessage()
    if (redacted := redact(message)) != message:
        record.msg, record.args = redacted, ()
    return True


def plain_console(stderr: bool) -> Console:
    """Return a console with markup disabled, so brackets and colons in users' text print as is."""
    plain: dict[str, Any] = dict.fromkeys(("markup", "emoji", "highlight", "force_jupyter"), False)
    return Console(stderr=stderr, soft_wrap=True, **plain)


def printable(text: str) -> str:
    """Escape control characters, so that untrusted text cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def shortened(text: str, max_length: int) -> str:
    """Replace the middle of `text` with an ellipsis if it is over `max_length` characters."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]} ... {text[-max_length // 2 :]}"


def excerpt(text: str, max_length: int) -> str:
    """Redact known credentials and then shorten `text`, so that no part of a credential is left."""
    return shortened(redact_known(text), max_length)


def warn_of_redacted_output(count: int, unit: str) -> None:
    """Warn that a credential was replaced in `count` lines or tasks of a command's output.

    Users may train on that output, and a dummy password can be an ordinary part of their data.
    """
    if count:
        logging.getLogger("burnish").warning(
            "In the output, %d of the %s quoted a credential from the config or the environment. "
            "It was replaced with `${NAME}` or `%s`. If that text is not a secret, unset the "
            "variable or the setting, and run the command again.",
            count,
            unit,
            REDACTED,
        )


@contextmanager
def logging_to(console: Console) -> Iterator[None]:
    """Show the `burnish` logger's messages on `console`, from INFO up unless its level is set.

    When nested, the inner handler replaces the outer one and keeps its filters. Secrets are
    redacted, also for any handler that the user has added to that logger.
    """
    logger, handler = logging.getLogger("burnish"), _Handler(console)
    propagate = logger.propagate
    outer = [other for other in logger.handlers if isinstance(other, _Handler)]
    for other in outer:
        handler.filters += other.filters
        logger.removeHandler(other)
    logger.addHandler(handler)
    for each in logger.handlers:
        each.addFilter(_redact_record)
    logger.propagate = False
    try:
        with log_level(logger.name, logger.level or logging.INFO):
            yield
    finally:
        logger.removeHandler(handler)
        for other in outer:
            logger.addHandler(other)
        logger.propagate = propagate


@contextmanager
def log_level(name: str, level: int) -> Iterator[None]:
    """Set the level of the logger `name` within this context."""
    logger = logging.getLogger(name)
    previous = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(previous)


def evaluation_label(*records: Metrics) -> str:
    """Return "held-out", or "training" if any task of these evaluations is also trained on."""
    return "training" if any(record.get("val/trained_on") for record in records) else "held-out"
