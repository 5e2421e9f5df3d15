"""Runs whose job starts its own engines, which are the stand-in for vLLM."""

import shlex

import psutil

from k3train.rundir import RunDir
from tests.support.commands import events
from tests.support.engines import STAND_IN
from tests.support.faults import ENDLESS
from tests.support.services import ROOT, wait_for

COMMAND = f"rl.engine.command={shlex.join(STAND_IN)}"
ENVIRONMENT = {"PYTHONPATH": str(ROOT)}
SETTINGS = [
    *ENDLESS,
    *("rl.prompts=4", "rl.answers=4", "rl.max_rounds=1", "train.micro_batch=16", "train.eval_every_steps=null"),
    *("mlflow.enabled=false", COMMAND),
]


def servers_of(run):
    """Returns the processes that serve a folder of the run."""
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if "serve" in (words := process.info["cmdline"] or []) and any(word.startswith(f"{run}/") for word in words)
    ]


def server_at(run, url):
    (server,) = (process for process in servers_of(run) if f"--port={url.rpartition(':')[2]}" in process.cmdline())
    return server


def await_events(run, kind, count, **details):
    """Returns the events of a kind, once there are `count` of them."""

    def found():
        assert not events(run, "failed")
        matching = events(run, kind, **details)
        return matching if len(matching) >= count else None

    return wait_for(found, f"{count} of {kind}")


def await_step_with(run, replicas):
    """Waits for a step, begun after this call, in which that many replicas have the current weights."""
    metrics = RunDir(run).metrics
    seen = len(metrics.entries()) + 1

    def found():
        assert not events(run, "failed")
        return any(line.get("engine_replicas") == replicas for line in metrics.entries()[seen:])

    wait_for(found, f"a step with {replicas} replicas", pause=0.3)
