"""What supervising costs as a job grows, by counting."""

import itertools
import resource
import subprocess
import sys
from types import SimpleNamespace

import pytest

from benchmarks import control
from benchmarks.control import SimulatedLauncher
from k3train import load_config
from k3train.launch.agent.dedup_log import DedupLog
from k3train.launch.common.faults import Symptom
from k3train.launch.common.messages import NodeReady, RanksDone, StartRanks, Train
from k3train.launch.common.rpc import Connection
from k3train.launch.common.stacks import Stack, merged
from k3train.launch.supervisor import node_pool as pool_module
from k3train.launch.supervisor import supervisor as supervisor_module
from k3train.launch.supervisor.node_pool import NodePool
from k3train.rundir import RunDir
from tests.support.commands import events, started, training
from tests.support.counting import lines_run


def gathered(nodes, folder):
    """Lines that the supervisor runs for one attempt, if each message comes in a poll of its own."""
    launcher = SimulatedLauncher(nodes, 0, lambda *_: None)
    pool = NodePool(load_config("tiny", ["parallel.ep=8", "parallel.dp=8"]), launcher, folder, lambda *_: None)
    agents = []
    lines = 0
    for name in launcher.names:
        agents.append(Connection.to_supervisor(name, pool.address))
        while not agents[-1].receive():
            lines += lines_run(pool.poll)
        agents[-1].send(NodeReady("127.0.0.1", 1, []))
        lines += lines_run(pool.poll)
    waiting = iter(agents)
    lines += lines_run(lambda: pool.run(Train(), 1, folder, lambda: next(waiting).send(RanksDone(0))))
    assert all(isinstance(agent.receive(5)[0], StartRanks) for agent in agents)
    pool.close(0)
    for agent in agents:
        agent.close()
    return lines


def test_the_supervisors_work_for_a_node_does_not_grow_with_the_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(pool_module, "SuspendAwareClock", lambda: lambda: 0.0)
    assert gathered(256, tmp_path) <= 16.5 * gathered(16, tmp_path)


def test_one_node_that_breaks_the_launch_of_all_is_found_with_few_steps(tmp_path, monkeypatch):
    class Aborting(SimulatedLauncher):
        """A step with the broken node in it fails as a whole, as srun's does."""

        def may_start_again(self, name, *, silent):
            return True

        def exit_status(self, name):
            return 1 if "node700" in next(step for step in reversed(steps) if name in step) else None

    steps = []
    ticks = itertools.count()
    monkeypatch.setattr(pool_module, "SuspendAwareClock", lambda: lambda: next(ticks) / 100)
    launcher = Aborting(2048, 0, lambda names, _: steps.append(set(names)))
    pool = NodePool(load_config("tiny"), launcher, tmp_path, lambda *_: None)
    faults = []
    monkeypatch.setattr(pool._server, "poll", lambda _: [])
    while not faults:
        pool.poll()
        faults = pool.take_faults()
    pool.close(1)
    assert [(fault.node, fault.seen) for fault in faults] == [("node700", Symptom.UNFIT)] and len(steps) < 70


def test_a_pause_looks_for_a_request_by_the_clock_however_many_heartbeats_come(tmp_path, monkeypatch):
    looks = []
    ticks = itertools.count()
    monkeypatch.setattr(supervisor_module, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 2048))
    monkeypatch.setattr(RunDir, "requests", lambda _: looks.append(1) or [])
    supervisor = supervisor_module.Supervisor(load_config("tiny"), SimulatedLauncher(1, 0, None))
    supervisor._pool = SimpleNamespace(poll=lambda: None)
    supervisor._wait(10)
    assert 10 <= len(looks) <= 20


def test_the_real_supervisor_replaces_dead_nodes_among_512(tmp_path):
    control.job(tmp_path / "run", 512, with_silence=False)
    kinds = [event.kind for event in RunDir(tmp_path / "run").events.entries()]
    assert kinds == ["start", *["fault", "node_excluded", "start"] * 3, "finished"]
    assert {(event["class"], event["action"]) for event in events(tmp_path / "run", "fault")} == {("node", "restart")}


@pytest.mark.parametrize(("hard", "said"), [(4096, ""), (1024, "2048 agents, but may open only 1024 files")])
def test_the_limit_on_open_files_is_raised_or_named(hard, said):
    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))

    code = "from k3train.launch.common.subprocesses import *; require_connections(2048, 'it', 'agents')"
    done = subprocess.run([sys.executable, "-c", code], preexec_fn=limit, capture_output=True, text=True)
    assert said in done.stderr and done.returncode == bool(said)


def test_a_log_has_once_what_differs_only_in_numbers(tmp_path):
    log = DedupLog(tmp_path / "log")
    for rank in (10, 8, 9, 11, 13):
        log.add(rank, f"File a, line 3\nError: GPU {rank} at 0x{rank:x}f\n")
    log.add(12, "File a, line 4\nError: GPU 12 at 0xcf\n")
    log.flush()
    assert (tmp_path / "log").read_text().splitlines() == [
        *("rank 10: File a, line 3", "Error: GPU 10 at 0xaf"),
        *("rank 12: File a, line 4", "Error: GPU 12 at 0xcf"),
        "ranks 8-9, 11, 13 too: Error: GPU 10 at 0xaf",
    ]


def test_the_odd_stack_stands_out_among_4096():
    def stack(rank):
        text = f"Current thread 0x{rank:08x} (most recent call first):\n  in {'read' if rank == 77 else 'wait'}\n"
        return Stack([rank], f"node{rank // 8}", ", in step 3", text)

    by_node = [each for first in range(0, 4096, 8) for each in merged(map(stack, range(first, first + 8)))]
    usual, odd = map(str, merged(reversed(by_node)))
    assert len(by_node) == 513 and usual.startswith("rank 0 on node0, in step 3\nThe same in ranks 1-76, 78-4095.\n")
    assert odd.startswith("rank 77 on node9, in step 3\nCurrent") and "read" in odd


EVERY_RANK_FAILS = """
import os, sys, warnings
def fail(*_):
    dist = sys.modules["torch.distributed"]
    warnings.warn(f"all is not well on {dist.get_rank()}")
    dist.barrier()
    raise ZeroDivisionError(f"on rank {dist.get_rank()}")
def plant():
    if trainer := sys.modules.get("k3train.orchestrator.trainer"):
        trainer.Trainer.__init__ = fail
os.register_at_fork(after_in_child=plant)
"""


def test_when_every_rank_raises_the_same_a_node_logs_it_once(text_data, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(EVERY_RANK_FAILS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    run = tmp_path / "run"
    once = ["resilience.max_restarts_without_progress=0", "resilience.preflight=false"]
    with started(*training(run, text_data, "parallel.dp=4", "train.global_batch=4", *once)) as launcher:
        assert launcher.wait(120) == 1
    (log,) = (run / "logs").glob("*/*")
    text = log.read_text()
    assert text.count("Traceback") == 1 and 1 <= text.count("UserWarning: all is not well") <= 2, text
    assert " too: " in text and len(events(run, "fault")) == 1
