"""The checks in their order, and what is printed of them."""

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from burnish.config.schema import Config
from burnish.errors import BurnishError, UserError, first_line
from burnish.telemetry.console import printable
from burnish.tools.doctor import machine
from burnish.tools.doctor.dry_run import DryRun
from burnish.tools.doctor.packages import check_packages
from burnish.tools.doctor.results import CheckResult

Check = Callable[[], Iterator[CheckResult]]
Lines = Generator[str, None, list[str]]
"""It returns the names of the checks that failed."""


def examine(config: Config | None) -> Iterator[str]:
    """A failure is an error, once all has been said: the user's, if it is of the config."""
    with _warnings_only():
        if (yield from _run({"packages": check_packages})):
            raise BurnishError("Nothing else can be checked until those packages import.")
        checks: dict[str, Check] = {
            "devices": machine.check_devices,
            "shared memory": machine.check_shared_memory,
            **({} if config else {"disk": partial(machine.check_disk, Path("runs"))}),
            "sandbox": machine.check_sandbox,
            "tiny step": partial(_tiny_step, config),
        }
        of_machine = yield from _run(checks)
        of_config = (yield from _rehearse(DryRun(config))) if config else []
    if failed := [*of_machine, *of_config]:
        raise (UserError if of_config else BurnishError)(f"These failed: {', '.join(failed)}.")
    yield "Nothing failed." + " Give a config to check that too." * (not config)


def _rehearse(rehearsal: DryRun) -> Lines:
    if failed := (yield from _run({"data": rehearsal.data})):
        return failed
    checks = (rehearsal.reward, rehearsal.memory, rehearsal.folder, rehearsal.disk)
    failed = yield from _run({check.__name__: check for check in checks})
    if "memory" in failed:
        yield _line("parity", CheckResult("skipped", "The model may not fit in memory."))
        return failed
    return failed + (yield from _run({"parity": rehearsal.step}))


def _tiny_step(config: Config | None) -> Iterator[CheckResult]:
    from burnish.tools.doctor.tiny import check_step

    return check_step(config.run.device if config and not config.placement.ray else "auto")


def _run(checks: dict[str, Check]) -> Lines:
    failed = []
    for name, check in checks.items():
        for result in _caught(check):
            failed += [name] if result.status == "FAILED" and name not in failed else []
            yield _line(name, result)
    return failed


def _caught(check: Check) -> Iterator[CheckResult]:
    try:
        yield from check()
    except BurnishError as error:
        yield CheckResult("FAILED", str(error))
    except Exception as error:  # a broken machine can raise anything, and the rest may still tell
        yield CheckResult("FAILED", f"{type(error).__name__}: {first_line(error)}")


def _line(name: str, result: CheckResult) -> str:
    return printable(f"{result.status:9}{name:15}{result.text}")


@contextmanager
def _warnings_only() -> Iterator[None]:
    logger = logging.getLogger("burnish")
    level, said = logger.level, set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        """The data is read twice."""
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    logger.setLevel(logging.WARNING)
    for handler in logger.handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        logger.setLevel(level)
