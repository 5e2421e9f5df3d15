"""Adds the ends of the ranks' logs to the report of a failed test, since the GPU's machine may be gone by then."""

import pytest

_LAST_LINES = 40


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    folder = item.funcargs.get("tmp_path")
    if report.failed and folder:
        for log in sorted(folder.glob("*/logs/*/*.log")):
            lines = log.read_text(errors="replace").splitlines()
            if lines:
                report.sections.append((str(log.relative_to(folder)), "\n".join(lines[-_LAST_LINES:])))
    return report
