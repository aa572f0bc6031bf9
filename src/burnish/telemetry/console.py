"""Standard error: where progress and warnings go."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from burnish.redaction import redact


class _Handler(logging.Handler):
    """Prints above the live display, if there is one."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._console.print(f"warning: {printable(record.getMessage())}", style="yellow")
        else:
            self._console.print(printable(record.getMessage()))


def _redact_record(record: logging.LogRecord) -> bool:
    """A logging filter that removes the secrets from a record's message."""
    message = record.getMessage()
    if (redacted := redact(message)) != message:
        record.msg, record.args = redacted, ()
    return True


def plain_console(stderr: bool) -> Console:
    """Prints text as it is: brackets and colons in users' text are not markup."""
    return Console(
        stderr=stderr,
        markup=False,
        emoji=False,
        highlight=False,
        soft_wrap=True,
        force_jupyter=False,
    )


def printable(text: str) -> str:
    """With control characters spelt out, so that no text can drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"


@contextmanager
def logging_to(console: Console) -> Iterator[None]:
    """Shows the `burnish` logger's messages, from INFO up unless its level has been set.

    Within another of these, it takes that one's place and keeps its filters. Secrets are
    redacted, also for any handler that the user has added to that logger.
    """
    logger, handler = logging.getLogger("burnish"), _Handler(console)
    level, propagate = logger.level, logger.propagate
    outer = [other for other in logger.handlers if isinstance(other, _Handler)]
    for other in outer:
        handler.filters += other.filters
        logger.removeHandler(other)
    logger.addHandler(handler)
    for each in logger.handlers:
        each.addFilter(_redact_record)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        for other in outer:
            logger.addHandler(other)
        logger.setLevel(level)
        logger.propagate = propagate
