"""A person's word that a run is to stay off a node, or may use it again."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from k3train.errors import InputError, K3Error, did_you_mean, some
from k3train.launch.slurm import client, exclusion
from k3train.oncall.control import pauses, takes_requests
from k3train.oncall.next_steps import advise
from k3train.oncall.status import status
from k3train.oncall.user import user_name
from k3train.rundir import RunDir, bad_nodes
from k3train.rundir.bad_nodes import bad_node_records, excluded_by_hand, forget_bad_node, record_by_hand
from k3train.rundir.events import NodeExcluded
from k3train.rundir.jobs import current_job, likely_job
from k3train.rundir.salvage import last_known_config

_NAME = re.compile(r"\w[\w.-]{0,252}", re.ASCII)
_EFFECTS = {
    "swap": "The ranks save at the end of this step, and a spare takes its place.",
    "now": "The ranks have been ended, and go on without it from the last save.",
    "start": "No rank is running just now. They will start without it if a spare is ready.",
    "spare": "It was a spare, and has been sent away.",
    "absent": "This job does not use it, and no later one will.",
    "later": "NO SPARE IS FREE, so it goes on training until the job is next requeued.",
    "old": "THIS JOB IS OF AN EARLIER RELEASE, and keeps its nodes until it is next requeued.",
    "unanswered": "THE JOB HAS NOT ANSWERED YET. It will act on this once it does.",
    "queued": "The job in the queue will not get it.",
    "recorded": "No later job of this run will get it.",
    "local": "That has no effect until the run is submitted to Slurm.",
    "readmitted": "The run may use it again.",
}


def listing(run: RunDir) -> dict[str, Any]:
    records = bad_node_records(run).items()
    rows = [{"node": node} | {key: record[key] for key in ("time", "reason", "by_hand")} for node, record in records]
    return {"dir": str(run), "excluded": rows, "changed": [], "next": []}


def exclude(run: RunDir, words: Sequence[str], reason: str | None, *, now: bool, timeout: float) -> dict[str, Any]:
    nodes = _names(words)
    state = status(run)
    offset = run.events.size()
    if state["slurm_state"]:
        _check_partition(run, state, nodes)
    try:
        for node in nodes:
            record_by_hand(run, node, f"k3 exclude, by {user_name()}" + (f": {reason}" if reason else ""), now=now)
        effect = _tell_job(run, state)
    except OSError as error:
        raise _refusal(run, error) from None
    effects = dict.fromkeys(nodes, effect)
    for _ in pauses(timeout, longest=0.5) if effect == "unanswered" else ():
        answers = (event for event, _ in run.events.read(offset) if isinstance(event, NodeExcluded))
        effects |= {event.node: event.effect for event in answers if event.effect and event.node in effects}
        if "unanswered" not in effects.values():
            break
    steps = []
    if {"later", "old"} & {*effects.values()}:
        moved = " && ".join(advise(run, "", command)["command"] for command in ("stop", "resume"))
        steps = [{"purpose": "To leave it now, save and go back into the queue", "command": moved}]
    elif {"swap", "now", "start", "unanswered"} & {*effects.values()}:
        steps = [advise(run, "Watch that", "status", "--watch")]
    return _answer(run, effects) | {"next": [*steps, advise(run, "Undo it", "exclude", *nodes, "--remove")]}


def readmit(run: RunDir, words: Sequence[str]) -> dict[str, Any]:
    nodes = _names(words)
    bad = bad_node_records(run)
    if unknown := [node for node in nodes if node not in bad]:
        raise InputError(f"{run} does not exclude {some(unknown)}. It excludes {some(bad) or 'no node'}.")
    try:
        for node in nodes:
            forget_bad_node(run, node)
        _tell_job(run, status(run))
    except OSError as error:
        raise _refusal(run, error) from None
    return _answer(run, dict.fromkeys(nodes, "readmitted"))


def _answer(run: RunDir, effects: dict[str, str]) -> dict[str, Any]:
    changed = [{"node": node, "effect": effect, "text": _EFFECTS[effect]} for node, effect in effects.items()]
    return listing(run) | {"changed": changed}


def _refusal(run: RunDir, error: OSError) -> InputError:
    return InputError(f"k3 exclude needs write access to {run} ({error.strerror}). Run it as the run's owner.")


def _names(words: Sequence[str]) -> list[str]:
    """Each word is a name, or a list in Slurm's form."""
    names: list[str] = []
    for word in words:
        listed = client.expand(word) if "[" in word and word[0].isalnum() else word.split(",")
        if not listed or not all(map(_NAME.fullmatch, listed)):
            raise InputError(f"{word!r} is not the name of a node. Give names as sinfo prints them, such as gpu017.")
        names += listed
    return list(dict.fromkeys(names))


def _check_partition(run: RunDir, state: dict[str, Any], nodes: Sequence[str]) -> None:
    slurm = last_known_config(run).slurm
    job = client.job_state(state["job_id"])
    if not (known := client.nodes_in_service((job and job.partition) or slurm.partition)):
        return
    for node in nodes:
        if node not in known:
            raise InputError(f"the job's partition has no node {node}.{did_you_mean(node, known)}")
    out = {*nodes, *excluded_by_hand(run), *client.expand(slurm.options.get("exclude") or "")}
    if (left := len(known.keys() - out)) < slurm.nodes:
        raise InputError(
            f"without {some(nodes)}, the partition has {left} nodes for a job that needs slurm.nodes={slurm.nodes}. "
            "Let another node back in with --remove, or stop the run and resume it on fewer."
        )


def _tell_job(run: RunDir, state: dict[str, Any]) -> str:
    """Gives the effect, as far as it is known yet."""
    if likely_job(run) is None:
        return "local"
    if state["state"] == "queued":
        slurm = last_known_config(run).slurm
        with suppress(K3Error):  # A job that gets the node all the same does not train on it.
            if current_job(run) and (job := client.job_state(state["job_id"])) and job.is_waiting:
                exclusion.amend(state["job_id"], slurm, exclusion.request(run, slurm, job.partition), job.cpus)
                return "queued"
    if state["state"] not in ("running", "stalled"):
        return "recorded"
    if not takes_requests(run):
        return "old"
    run.request(bad_nodes.REQUEST)
    return "unanswered"
