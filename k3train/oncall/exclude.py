"""``k3 exclude``: keeps a run off some nodes, lets them back in, or lists them.

A spare is an idle node that the job has allocated (``slurm.spare_nodes``), ready to take an excluded node's place.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from k3train.errors import InputError, K3Error, did_you_mean, some
from k3train.launch.slurm import client, exclusion
from k3train.oncall.next_steps import advise
from k3train.oncall.polling import poll
from k3train.oncall.status import status
from k3train.oncall.user import user_name
from k3train.rundir import RunDir, bad_nodes
from k3train.rundir.bad_nodes import bad_node_records, excluded_by_hand, forget_bad_node, record_by_hand
from k3train.rundir.events import NodeExcluded
from k3train.rundir.group import advice_for_refusal
from k3train.rundir.jobs import current_job, likely_job
from k3train.rundir.salvage import last_known_config

_NODE_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
# What excluding a node does, in words. The first six are a live supervisor's answers, in its `NodeExcluded` events.
_EFFECTS = {
    "swap": "The ranks save at the end of this step, and a spare takes its place.",
    "now": "The ranks have been ended, and go on without it from the last save.",
    "start": "No rank is running just now. They will start without it if a spare is ready.",
    "spare": "It was a spare, and has been sent away.",
    "absent": "This job does not use it, and no later one will.",
    "later": "NO SPARE IS FREE, so it goes on training until the job is next requeued.",
    "unanswered": "THE JOB HAS NOT ANSWERED YET. It will act on this once it does.",
    "queued": "The job in the queue will not get it.",
    "recorded": "No later job of this run will get it.",
    "local": "That has no effect until the run is submitted to Slurm.",
    "readmitted": "The run may use it again.",
}


def list_excluded(run: RunDir) -> dict[str, Any]:
    """Returns the nodes that the run excludes, each with when and why."""
    records = bad_node_records(run).items()
    rows = [{"node": node} | {key: record[key] for key in ("time", "reason", "by_hand")} for node, record in records]
    return {"dir": str(run), "excluded": rows, "changed": [], "next": []}


def exclude_nodes(
    run: RunDir, words: Sequence[str], reason: str | None, *, now: bool, timeout: float
) -> dict[str, Any]:
    """Excludes the nodes that `words`, the command's arguments, name. Returns the effect on each node.

    With `now`, a live job ends its ranks at once, without a save. `timeout` is how long to wait for its answer.
    """
    nodes = _parse_nodes(words)
    run_status = status(run)
    offset = run.events.size()
    if run_status["slurm_state"]:
        _check_partition(run, run_status, nodes)
    try:
        for node in nodes:
            record_by_hand(run, node, f"k3 exclude, by {user_name()}" + (f": {reason}" if reason else ""), now=now)
        effect = _tell_job(run, run_status)
    except OSError as error:
        raise _no_write_access(run, error) from None
    effects = _wait_for_effects(run, nodes, offset, timeout) if effect == "unanswered" else dict.fromkeys(nodes, effect)
    advice = []
    if "later" in effects.values():
        command = " && ".join(advise(run, "", verb)["command"] for verb in ("stop", "resume"))
        advice.append({"purpose": "To leave it now, save and go back into the queue", "command": command})
    elif {"swap", "now", "start", "unanswered"} & set(effects.values()):
        advice.append(advise(run, "Watch that", "status", "--watch"))
    advice.append(advise(run, "Undo it", "exclude", *nodes, "--remove"))
    return _answer(run, effects) | {"next": advice}


def _wait_for_effects(run: RunDir, nodes: Sequence[str], offset: int, timeout: float) -> dict[str, str]:
    """Returns the supervisor's answer for each node, from the event log after the byte `offset`."""
    effects = dict.fromkeys(nodes, "unanswered")
    for _ in poll(timeout, max_delay=0.5):
        for event, _end in run.events.read(offset):
            if isinstance(event, NodeExcluded) and event.effect and event.node in effects:
                effects[event.node] = event.effect
        if "unanswered" not in effects.values():
            break
    return effects


def readmit_nodes(run: RunDir, words: Sequence[str]) -> dict[str, Any]:
    """Lets the run use the nodes that `words` name again."""
    nodes = _parse_nodes(words)
    bad = bad_node_records(run)
    if unknown := [node for node in nodes if node not in bad]:
        raise InputError(f"{run} does not exclude {some(unknown)}. It excludes {some(bad) or 'no node'}.")
    try:
        for node in nodes:
            forget_bad_node(run, node)
        _tell_job(run, status(run))
    except OSError as error:
        raise _no_write_access(run, error) from None
    return _answer(run, dict.fromkeys(nodes, "readmitted"))


def _answer(run: RunDir, effects: dict[str, str]) -> dict[str, Any]:
    changed = [{"node": node, "effect": effect, "text": _EFFECTS[effect]} for node, effect in effects.items()]
    return list_excluded(run) | {"changed": changed}


def _no_write_access(run: RunDir, error: OSError) -> InputError:
    return InputError(f"k3 exclude needs write access to {run} ({error.strerror}).{advice_for_refusal(run.path)}")


def _parse_nodes(words: Sequence[str]) -> list[str]:
    """Returns the node names in `words`. Each word is a name, or a Slurm host list such as ``gpu[017-020]``."""
    names: list[str] = []
    for word in words:
        listed = client.expand(word) if "[" in word and word[0].isalnum() else word.split(",")
        if not listed or not all(map(_NODE_NAME.fullmatch, listed)):
            raise InputError(f"{word!r} is not the name of a node. Give names as sinfo prints them, such as gpu017.")
        names += listed
    return list(dict.fromkeys(names))


def _check_partition(run: RunDir, run_status: dict[str, Any], nodes: Sequence[str]) -> None:
    """Raises `InputError` if the job's partition lacks one of the nodes, or would have too few without them."""
    slurm = exclusion.whole_job(last_known_config(run))
    job = client.job_state(run_status["job_id"])
    known = client.nodes_in_service((job and job.partition) or slurm.partition)
    if not known:  # Slurm cannot be asked.
        return
    for node in nodes:
        if node not in known:
            raise InputError(f"the job's partition has no node {node}.{did_you_mean(node, known)}")
    excluded = {*nodes, *excluded_by_hand(run), *client.expand(slurm.options.get("exclude") or "")}
    left = len(known.keys() - excluded)
    if left < slurm.nodes:
        raise InputError(
            f"without {some(nodes)}, the partition has {left} nodes for a job that needs {slurm.nodes}. "
            "Let another node back in with --remove, or stop the run and resume it on fewer."
        )


def _tell_job(run: RunDir, run_status: dict[str, Any]) -> str:
    """Tells a queued or running job that the excluded nodes have changed. Returns a key of `_EFFECTS`."""
    if likely_job(run) is None:
        return "local"
    if run_status["state"] == "queued":
        slurm = exclusion.whole_job(last_known_config(run))
        with suppress(K3Error):  # If this fails and the job gets the node, it still does not train on it.
            job = client.job_state(run_status["job_id"]) if current_job(run) else None
            if job and job.is_waiting:
                exclusion.amend(run_status["job_id"], slurm, exclusion.request(run, slurm, job.partition), job.cpus)
                return "queued"
    if run_status["state"] not in ("running", "stalled"):
        return "recorded"
    run.request(bad_nodes.REQUEST)
    return "unanswered"
