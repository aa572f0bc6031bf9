"""Runs the doctor's checks in order, and formats their results."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from burnish.config.schema import Config
from burnish.errors import BurnishError, UserError, first_line
from burnish.telemetry.console import printable
from burnish.tools.doctor.checks import (
    CheckResult,
    check_devices,
    check_disk,
    check_packages,
    check_sandbox,
    check_shared_memory,
)
from burnish.tools.doctor.dry_run import DryRun

Check = Callable[[], Iterator[CheckResult]]
CheckOutput = Generator[str, None, list[str]]
"""A generator that yields lines to print, and returns the names of the checks that failed."""


def run_doctor(config: Config | None) -> Iterator[str]:
    """Check the machine, and the config if there is one. Yields the lines to print.

    If a check fails, this raises after the last line: `UserError` if it was a check of the config,
    and otherwise `BurnishError`.
    """
    with _warnings_only():
        if (yield from _run_checks({"packages": check_packages})):
            raise BurnishError("Nothing else can be checked until those packages import.")
        checks: dict[str, Check] = {
            "devices": check_devices,
            "shared memory": check_shared_memory,
            **({} if config else {"disk": partial(check_disk, Path("runs"))}),
            "sandbox": check_sandbox,
            "tiny step": partial(_tiny_step, config),
        }
        machine_failures = yield from _run_checks(checks)
        config_failures = (yield from _run_config_checks(DryRun(config))) if config else []
    if failed := [*machine_failures, *config_failures]:
        raise (UserError if config_failures else BurnishError)(
            f"These checks failed: {', '.join(failed)}."
        )
    yield "Nothing failed." + " Give a config to check that too." * (not config)


def _run_config_checks(dry_run: DryRun) -> CheckOutput:
    if failed := (yield from _run_checks({"data": dry_run.check_data})):
        return failed
    checks: dict[str, Check] = {
        "reward": dry_run.check_reward,
        "memory": dry_run.check_memory,
        "folder": dry_run.check_folder,
        "disk": dry_run.check_disk,
    }
    failed = yield from _run_checks(checks)
    if "memory" in failed:
        yield _format_result("parity", CheckResult("skipped", "The model may not fit in memory."))
        return failed
    return failed + (yield from _run_checks({"parity": dry_run.check_parity}))


def _tiny_step(config: Config | None) -> Iterator[CheckResult]:
    """Run the gradient check. Its module imports torch, so it loads after the package check."""
    from burnish.tools.doctor.tiny import check_step

    return check_step(config.run.device if config and not config.placement.ray else "auto")


def _run_checks(checks: dict[str, Check]) -> CheckOutput:
    failed = []
    for name, check in checks.items():
        for result in _catch_errors(check):
            failed += [name] if result.status == "FAILED" and name not in failed else []
            yield _format_result(name, result)
    return failed


def _catch_errors(check: Check) -> Iterator[CheckResult]:
    """Run a check, and turn any exception into a FAILED result."""
    try:
        yield from check()
    except BurnishError as error:
        yield CheckResult("FAILED", str(error))
    except Exception as error:
        # A broken machine can raise anything, and the remaining checks are still useful.
        yield CheckResult("FAILED", f"{type(error).__name__}: {first_line(error)}")


def _format_result(name: str, result: CheckResult) -> str:
    return printable(f"{result.status:9}{name:15}{result.text}")


@contextmanager
def _warnings_only() -> Iterator[None]:
    """Log only warnings and errors, and each message only once."""
    logger = logging.getLogger("burnish")
    level, seen = logger.level, set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        """Filter out repeated messages, which arise because the checks read the data twice."""
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    logger.setLevel(logging.WARNING)
    for handler in logger.handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        logger.setLevel(level)
