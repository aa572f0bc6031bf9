"""A pytest plugin that decides which cases of a large matrix run, and reports missing data.

A parametrized test marked `representatives("a-*", "b-2")` runs only the cases whose ids match one
of those glob patterns. `--exhaustive`, which `make test-all` passes, runs every case. So does
selecting tests by name.
"""

from collections import Counter, defaultdict
from fnmatch import fnmatchcase

import pytest

from tests.support import shared


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case of each matrix")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    by_name = config.option.keyword or any("::" in argument for argument in config.args)
    if config.option.exhaustive or by_name:
        return
    matrices = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("representatives"):
            matrices[item.function, marker.args].append(item)
    left_out = set()
    for (function, patterns), cases in matrices.items():
        left_out.update(cases)
        for pattern in patterns:
            matching = [case for case in cases if fnmatchcase(case.callspec.id, pattern)]
            if not matching:
                raise pytest.UsageError(f"No case of {function.__name__} matches {pattern!r}.")
            left_out.difference_update(matching)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(terminalreporter):
    skipped = Counter(
        report.nodeid.partition("[")[0]
        for report in terminalreporter.stats.get("skipped", [])
        if shared.SKIP_REASON in str(report.longrepr)
    )
    if skipped:
        title = f"{skipped.total()} tests were skipped because {shared.SKIP_REASON}"
        terminalreporter.section(title, yellow=True)
        for test, cases in sorted(skipped.items()):
            terminalreporter.line(test if cases == 1 else f"{test} ({cases} cases)")
        terminalreporter.line('See "Tests" in CONTRIBUTING.md for where the data comes from.')
