"""Helpers to break a run, and to show that this made no difference."""

import contextlib
import os

import psutil

import k3train
from k3train.rundir import RunDir
from tests.support.commands import exact
from tests.support.ranks import HANG_SECONDS
from tests.support.services import wait_for
from tests.support.training import differing, quick, run_loop, saved_tensors

# A run that lasts as long as its test needs, and whose steps do not depend on how long that is.
ENDLESS = ["train.steps=1000000", "optim.schedule=constant", "optim.warmup_steps=0"]


def flip(position):
    """Returns a function that flips one bit of a file, in the byte at `position`."""

    def damage(file):
        data = bytearray(file.read_bytes())
        data[position] ^= 1
        file.write_bytes(data)

    return damage


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def all_gone(processes):
    wait_for(lambda: not any(map(is_alive, processes)), "the processes to end", seconds=20)


def _with(processes, word):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if word in process.cmdline():
                found.append(process)
    return found


def agents_of(root):
    """Returns the agents among the descendants of the process `root`."""
    family = _with(psutil.Process(root).children(recursive=True), "k3train.launch.agent.main")
    agents = []
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            is_forked = "k3train.launch.agent.main" in process.parent().cmdline()
            if not is_forked and process.name() != "srun":
                agents.append(process)
    return agents


def ranks_of(root):
    """Returns the ranks of those agents, in the order in which they were forked."""
    ranks = []
    for agent in agents_of(root):
        with contextlib.suppress(psutil.NoSuchProcess):
            ranks += sorted(filter(is_alive, agent.children()), key=lambda process: process.pid)
    return ranks


def assert_as_if_unbroken(run, data, *settings, state="finished"):
    """Asserts that every metrics record of every attempt, and the final state, equal those of an unbroken run."""
    lines = RunDir(run).metrics.entries()
    reference = f"{os.fspath(run)}-unbroken"
    assert k3train.Run(run).status()["state"] == state
    steps = lines[-1]["step"]  # A soak has hundreds.
    assert run_loop(quick(reference, data, *settings, f"train.steps={steps}"), seconds=HANG_SECONDS + 3 * steps) == 0
    expected = exact(k3train.Run(reference).metrics())
    assert exact(k3train.Run(run).metrics()) == expected
    assert exact(lines) == [expected[line["step"] - 1] for line in lines]
    assert differing(saved_tensors(run), saved_tensors(reference)) == []
