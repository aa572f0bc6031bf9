"""Runs the doctor's checks in order, and formats their results."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from burnish.config.schema import Config
from burnish.errors import BurnishError, UserError, first_line
from burnish.telemetry.console import log_level, printable
from burnish.tools.doctor import checks
from burnish.tools.doctor.checks import CheckResult
from burnish.tools.doctor.dry_run import DryRun


def run_doctor(config: Config | None) -> Iterator[str]:
    """Check the machine, and the config if there is one. Yields the lines to print.

    If a check fails, this raises after the last line: `UserError` if it was a check of the config,
    and otherwise `BurnishError`.
    """
    failed: list[str] = []

    def run(name: str, check: Iterator[CheckResult]) -> Iterator[str]:
        for status, text in _catch_errors(check):
            if status == "FAILED" and name not in failed:
                failed.append(name)
            yield printable(f"{status:9}{name:15}{text}")

    with _warnings_only():
        yield from run("packages", checks.check_packages())
        if failed:
            raise BurnishError("Nothing else can be checked until those packages import.")
        yield from run("devices", checks.check_devices())
        yield from run("shared memory", checks.check_shared_memory())
        if not config:
            yield from run("disk", checks.check_disk(Path("runs")))
        yield from run("sandbox", checks.check_sandbox())
        yield from run("tiny step", _check_tiny_step(config))
        machine_failures = len(failed)
        if config:
            dry_run = DryRun(config)
            yield from run("data", dry_run.check_data())
            if "data" not in failed:
                yield from run("reward", dry_run.check_reward())
                yield from run("memory", dry_run.check_memory())
                yield from run("folder", dry_run.check_folder())
                yield from run("disk", dry_run.check_disk())
                yield from run("parity", dry_run.check_trial_step(fits="memory" not in failed))
    if failed:
        error = UserError if len(failed) > machine_failures else BurnishError
        raise error(f"These checks failed: {', '.join(failed)}.")
    yield "Nothing failed." if config else "Nothing failed. Give a config to check that too."


def _check_tiny_step(config: Config | None) -> Iterator[CheckResult]:
    """Check the gradient of one training step on a tiny model.

    `tiny.py` imports torch, so it is imported only here, after the packages have been checked.
    """
    from burnish.tools.doctor.tiny import check_step

    yield from check_step(config.run.device if config and not config.placement.ray else "auto")


def _catch_errors(check: Iterator[CheckResult]) -> Iterator[CheckResult]:
    """Run a check, which is a generator, and turn any exception into a FAILED result."""
    try:
        yield from check
    except BurnishError as error:
        yield CheckResult("FAILED", str(error))
    except Exception as error:
        # A broken machine can raise anything, and the remaining checks are still useful.
        yield CheckResult("FAILED", f"{type(error).__name__}: {first_line(error)}")


def _warnings_only() -> AbstractContextManager[None]:
    """Log only warnings and errors, and each message only once."""
    seen = set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        """Filter out repeated messages, which arise because the checks read the data twice."""
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    for handler in logging.getLogger("burnish").handlers:
        handler.addFilter(is_new)
    return log_level("burnish", logging.WARNING)
