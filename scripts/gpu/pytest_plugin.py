"""A pytest plugin that tells `make gpu` of each test, and replaces a worker that can no longer use the GPU."""

from __future__ import annotations

import os

import pytest

from scripts.gpu.records import send


def pytest_configure(config: pytest.Config) -> None:
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(_Worker() if is_worker else _Controller())


class _Controller:
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._send_outcome(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        send({"test": nodeid, "outcome": "unfinished"})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._send_outcome(report)

    def _send_outcome(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        record = {"test": report.nodeid, "outcome": report.outcome}
        if isinstance(report, pytest.TestReport):
            record["seconds"] = round(report.duration, 1)
            if report.user_properties:
                record["figures"] = dict(report.user_properties)
        if report.failed:
            sections = [f"--- {title}\n{text}" for title, text in report.sections]
            record["error"] = "\n".join([report.longreprtext, *sections])
        elif report.skipped and isinstance(report.longrepr, tuple):
            record["reason"] = report.longrepr[-1]
        send(record)


class _Worker:
    """After an illegal access, CUDA fails every later call of the process, and with it every later test."""

    def __init__(self) -> None:
        self._failed = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._failed |= report.failed

    def pytest_runtest_logfinish(self) -> None:
        if self._failed and not _gpu_is_usable():
            os._exit(1)  # xdist starts another worker, and gives it the remaining tests.
        self._failed = False


def _gpu_is_usable() -> bool:
    import torch

    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
