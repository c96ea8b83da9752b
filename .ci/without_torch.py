"""A pytest plugin that skips the files and the tests which turn out to need torch."""

import re
from collections.abc import Generator

import pytest

_Report = pytest.CollectReport | pytest.TestReport
_LACKS_TORCH = re.compile(
    r"No module named '(?:torch|torchdata|opacus|lightning|transformers|accelerate)\b"
    r"|needs torch, which is not installed"
)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, _Report, _Report]:
    return _skipped_if_lacking((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, _Report, _Report]:
    return _skipped_if_lacking((yield))


def _skipped_if_lacking(report: _Report) -> _Report:
    errors = (line for line in report.longreprtext.splitlines() if line.startswith("E "))
    if report.failed and any(map(_LACKS_TORCH.search, errors)):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, "It needs torch.")
    return report
