"""Every on-call command, in this process, so that a test can afford them all after each fault."""

import json

from typer.testing import CliRunner

import k3train
from k3train.cli.main import app
from k3train.errors import K3Error


def invoke(*arguments, may_refuse=False):
    """Gives the output; or, if the command `may_refuse`, the message of an error that has no traceback."""
    result = CliRunner().invoke(app, [str(word) for word in arguments])
    if may_refuse and isinstance(result.exception, K3Error | OSError):
        return str(result.exception)
    if result.exception:
        raise result.exception
    return result.output


def ask_the_run_directory(run):
    """The commands that must answer in any state. Gives the status."""
    now = k3train.Run(run).status()
    assert f"{now['steps']}" in invoke("status", run)
    assert [row["state"] != "unreadable" for row in json.loads(invoke("list", run, "--json"))] == [True]
    assert "STATE" in invoke("list", run)
    assert "checkpoint" in invoke("why", run)
    assert "Goodput" in invoke("report", run)
    assert invoke("stacks", run, "--timeout", 1)
    assert invoke("logs", run, "--no-follow")
    assert invoke("exclude", run)
    assert invoke("profile", run, "--steps", 0)
    return now


def ask_the_storage(run, may_refuse=False):
    """The commands that also read checkpoints, and change nothing. A live run refuses a resume."""
    assert invoke("checkpoint", "list", run, may_refuse=may_refuse)
    assert invoke("resume", run, "--dry-run", may_refuse=True)
