"""A server's processes: their end, and the cause in their log."""

import os
import sys

import psutil

from tests.support.faults import is_alive
from tests.support.services import running, wait_for

# Runs a "server" that has a worker, and prints how it has ended.
AGENT = """
import os, pathlib, sys, time
from k3train.launch.engines.process import ServerProcess
server = ServerProcess(["sh", "-c", "sleep 600 & " + sys.argv[2]], os.environ, pathlib.Path(sys.argv[1]))
while not server.ending():
    time.sleep(0.02)
pathlib.Path(sys.argv[1] + ".end").write_text(server.ending())
server.kill()
"""


def test_no_worker_outlives_an_agent_that_is_killed(tmp_path):
    log = tmp_path / "log"
    with running([sys.executable, "-c", AGENT, log, "echo up; wait"]) as agent:
        wait_for(lambda: log.exists() and log.read_text().endswith("\nup\n"), "the server")
        members = psutil.Process(agent.pid).children(recursive=True)
        assert len(members) == 3 and os.getpgid(members[0].pid) != agent.pid
        agent.kill()
        wait_for(lambda: not any(map(is_alive, members)), "the server's end", seconds=20)


def test_the_cause_is_this_starts_inner_error(tmp_path):
    log = tmp_path / "log"
    log.write_text("OSError: of an earlier start\n")
    inner = "(Worker pid=7) ERROR 01-01 [x.py:1] torch.OutOfMemoryError: CUDA out of memory"
    outer = "RuntimeError: Engine core initialization failed. See root cause above."
    for script, cause in [
        (f"echo '{inner}'; echo '{outer}'; exit 1", "exited with status 1: torch.OutOfMemoryError: CUDA out of memory"),
        ("echo no such image; exit 3", "exited with status 3: no such image"),
    ]:
        with running([sys.executable, "-c", AGENT, log, script]) as agent:
            assert agent.wait() == 0
        assert (tmp_path / "log.end").read_text() == cause
