"""These tests run on the simulated device, and each fails if any of its processes broke one of its rules."""

import os
from pathlib import Path

import pytest

from tests.simulated_cuda import findings

pytest.register_assert_rewrite("tests.support.cuda_runs")

if findings.LOG_VARIABLE not in os.environ:
    raise pytest.UsageError("tests/cuda needs the simulated device: python -m tests.simulated_cuda python -m pytest …")

# Each of xdist's workers has a log of its own. It is named now, since the ranks' fork server keeps its environment.
LOG = Path(f"{os.environ[findings.LOG_VARIABLE]}.{os.getpid()}")
os.environ[findings.LOG_VARIABLE] = str(LOG)


@pytest.fixture(autouse=True)
def take_findings():
    """Gives the findings so far, for a test that plants a fault. Any that are left fail the test."""
    yield lambda: findings.take(LOG)
    left = findings.take(LOG)
    assert not left, "\n".join(map(str, left))
