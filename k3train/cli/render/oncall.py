"""The on-call answers in words: the answer first, then the evidence, then commands to paste."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from k3train.cli.common import typed
from k3train.errors import some
from k3train.launch.common.stacks import spell_ranks
from k3train.monitoring.format import amount, duration, number
from k3train.monitoring.primary_metric import beside_headline, of_validation, reward_words
from k3train.oncall.next_steps import is_read_only
from k3train.rundir import RunDir

Answer = Mapping[str, Any]
_GROUPS = 5
_FRAMES = 8
_EARLIER = 4
_RANK_PARTS = 6
_LONGEST_LINE = 2000
_WRITING = ("k3 resume", "k3 exclude", "k3 rollback", "k3 stop", "k3 sync", "k3 checkpoint release")
_PLUMBING = ("torch/nn/modules/module.py", "torch/distributed/c10d_logger.py", "torch/utils/_contextlib.py")


def text_of(lines: Iterable[str]) -> str:
    """No text from a run can steer the terminal, turn a line around, or begin a line of its own."""
    return "\n".join(
        "".join(c if c.isprintable() else repr(c)[1:-1] for c in line[:_LONGEST_LINE]).rstrip() for line in lines
    )


def _ago(moment: float) -> str:
    seconds = time.time() - moment
    return f"{_span(seconds)} ago"


def _span(seconds: float) -> str:
    return f"{seconds / 86400:.1f} days" if seconds > 2 * 86400 else duration(seconds)


def _rows(rows: Sequence[tuple[str, str | None]]) -> list[str]:
    shown = [(name, value) for name, value in rows if value]
    width = max((len(name) for name, _ in shown), default=0)
    return [f"{name:<{width}}  {value}" for name, value in shown]


def _labelled(name: str, values: Iterable[str]) -> list[tuple[str, str | None]]:
    return [("" if index else name, value) for index, value in enumerate(values)]


def _findings(answer: Answer) -> list[tuple[str, str | None]]:
    def words(finding: Answer) -> str:
        count = f" (one of {finding['count']})" if finding["count"] > 1 else ""
        return f"{_ago(finding['time'])}{count}: {finding['text']}"

    def doubt(anomaly: Answer) -> str:
        steps = [str(step) for step in anomaly["held_steps"]]
        held = " and ".join(steps) if len(steps) <= 2 else some(steps, 8)
        return f"{anomaly['text'].rstrip('.')}. " + (
            f"Kept from before it: step {held}" if held else "No checkpoint is from before it"
        )

    return [
        *_labelled("SUSPECT", map(doubt, answer["anomalies"])),
        *_labelled("UNREADABLE", answer["unreadable"]),
        *_labelled("noticed", map(words, answer["findings"])),
    ]


def _next(answer: Answer) -> list[str]:
    lines = [line for step in answer["next"] for line in (f"{step['purpose']}:", f"  {step['command']}")]
    writing = dict.fromkeys(name for step in answer["next"] for name in _WRITING if step["command"].startswith(name))
    if writing and is_read_only(RunDir(answer["dir"])):
        lines.append(f"You cannot write to this run, so its owner has to run {' and '.join(writing)}.")
    return ["", *lines] if lines else []


def _place(place: Mapping[str, int] | None) -> str:
    return f" ({' '.join(f'{axis}={at}' for axis, at in place.items())})" if place else ""


def _state(now: Answer) -> str:
    return now["state"] + (f" ({now['reason']})" if now["reason"] else "")


def _saved(now: Answer) -> str:
    tiers = {"local": "on the nodes", "shared": "on the shared file system", "remote": "in checkpoint.remote"}
    steps = {where: now[f"{tier}_checkpoint_step"] for tier, where in tiers.items()}
    return "; ".join(f"step {step} {where}" for where, step in steps.items() if step is not None) or "none yet"


def _job(now: Answer) -> str | None:
    parts = [now["slurm_state"] or "state unknown", now["slurm_reason"]]
    if now["slurm_start_time"] and now["slurm_start_time"] > time.time():
        parts.append(f"may start in {_span(now['slurm_start_time'] - time.time())}")
    if now["slurm_seconds_left"] is not None:
        parts.append(f"{_span(now['slurm_seconds_left'])} to its time limit")
    return now["job_id"] and f"{now['job_id']} ({', '.join(filter(None, parts))})"


def _headline(now: Answer) -> str:
    return (reward_words if now["headline"] == "reward" else number)(now[now["headline"]]) if now["step"] else ""


def _figures(now: Answer) -> tuple[str, str]:
    return now["headline"], ", ".join([_headline(now), *beside_headline(now), *of_validation(now)])


def status_lines(now: Answer) -> list[str]:
    step = f"{now['step']} of {now['steps']}"
    running = now["state"] == "running"
    backlog = now["upload_backlog"]
    if now["step_age_seconds"] is not None:
        step += f", {_span(now['step_age_seconds'])} ago"
    if running and now["seconds_left"]:
        step += f"; about {_span(now['seconds_left'])} to go"
    speed = None
    if running and now["tokens_per_second"]:
        speed = f"{amount(now['tokens_per_second'])} tokens/s"
        speed += f", {now['step_seconds']:.3g} s a step" if now["step_seconds"] else ""
        speed += f", MFU {now['mfu']:.1%}" if now["mfu"] else ""
    waiting = f"{len(backlog)} waiting: step {some(map(str, backlog))}" if backlog else "none waiting"
    rows = [
        ("run", f"{now['name']} ({typed(now['dir'])})"),
        ("state", _state(now)),
        ("step", step),
        _figures(now),
        ("speed", speed),
        ("ranks", now["timing"] and now["timing"]["summary"]),
        ("rollback", None if (to := now["pending_rollback_step"]) is None else f"to step {to}, still to be done"),
        ("checkpoint", _saved(now)),
        ("uploads", None if backlog is None else waiting),
        ("bad nodes", some(now["bad_nodes"], 8)),
        ("attempt", now["host"] and f"{now['attempt']} on {now['host']}"),
        ("Slurm job", _job(now)),
        ("MLflow", now["mlflow_url"] or (f"k3 ui {typed(now['dir'])}" if now["step"] else None)),
        *_findings(now),
    ]
    return _rows(rows) + _next(now)


def _notes(now: Answer) -> Iterator[str]:
    """The most pressing first."""
    yield from (anomaly["text"] for anomaly in now["anomalies"])
    yield from (note.replace(f"{now['dir']}/", "") for note in now["unreadable"])
    yield from (finding["text"] for finding in now["findings"])


def list_lines(runs: Sequence[Answer]) -> list[str]:
    names = [name for name in ("reward", "loss") if any(now.get("headline", "loss") == name for now in runs)]
    table = [["RUN", "STATE", "STEP", "LAST STEP", *map(str.upper, names), "TOKENS/S", "JOB", "NOTE"]]
    for now in runs:
        figures = [""] * (4 + len(names))
        if now["state"] != "unreadable":
            age = now["step_age_seconds"]
            speed = now["state"] == "running" and now["tokens_per_second"]
            figures = [f"{now['step']}/{now['steps']}", "" if age is None else f"{_span(age)} ago"]
            figures += [_headline(now) if now["headline"] == name else "" for name in names]
            figures += [amount(speed) if speed else "", now["job_id"] or ""]
        note = now["reason"] or next(_notes(now), "")
        table.append([typed(now["dir"]), now["state"], *figures, note if len(note) <= 70 else f"{note[:67]}..."])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)) for row in table]
    return lines + (
        _next({**runs[0], "next": runs[0]["next"][:1]}) if runs[0]["state"] in ("stalled", "failed") else []
    )


def _fault(fault: Answer) -> str:
    """An error of the trainer's own is a whole sentence. The others say what the rank did."""
    rank = fault["rank"]
    host = fault["host"]
    error = fault["error"] or "no reason is on record"
    who = host if rank is None else f"rank {rank} on {host}{_place(fault.get('place'))}"
    follows = error.startswith(("raised ", "was ", "has ", "made ", "does ", "exited ", "cannot ", "failed ", "is "))
    return f"{who}{' ' if follows else ': '}{error}" if host else error


def why_lines(answer: Answer) -> list[str]:
    state = answer["state"]
    kind = answer["class"]
    if answer["ended_it"]:
        lines = [f"{'back in the queue' if state == 'queued' else state}: {_fault(answer)}"]
    else:
        verdict = "It has finished" if state == "finished" else f"It has not stopped: it is {_state(answer)}"
        lines = [f"{verdict}. " + (f"Its last fault: {_fault(answer)}" if kind else "No fault is on record.")]
    when = answer["time"] and f"{time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(answer['time']))}"
    earlier = [f"{_ago(fault['time'])}: {_fault(fault):.200}" for fault in answer["earlier"][:_EARLIER]]
    earlier += [f"and {more} more"] if (more := answer["earlier_count"] - len(earlier)) else []
    rows = [
        *([_figures(answer)] if answer["headline"] == "reward" else []),
        ("class", kind and kind.replace("_", " ")),
        ("when", when and f"{when} ({_ago(answer['time'])}), after step {answer['step']}, attempt {answer['attempt']}"),
        *_labelled("where", map(str.strip, _frames(answer["traceback"], everything=False))),
        *_labelled("done", answer["done"]),
        ("checkpoint", f"step {answer['checkpoint_step']}" if answer["checkpoint_step"] else "none"),
        ("log", answer["log"] and typed(answer["log"])),
        *(("", f"| {line}") for line in answer["log_tail"]),
        *_labelled("earlier", earlier),
        *_findings(answer),
    ]
    return [*lines, "", *_rows(rows), *(_next(answer) or ["", "There is nothing to do."])]


def _who(group: Answer) -> str:
    count = f"{len(group['ranks'])} " if len(group["ranks"]) > 2 else ""
    ranks = spell_ranks(group["ranks"], _RANK_PARTS)
    ranks = f"{count}ranks ({ranks.removeprefix('ranks ')})" if count else ranks
    return f"{ranks} on {some(group['hosts'], 3)}{_place(group['place'])}"


def _verdict(answer: Answer) -> str:
    if answer["unanswered"]:
        return f"No answer from {some(answer['unanswered'])}: look there first."
    if answer["advancing"]:
        return "No rank is hanging: the run is advancing. This is where each happened to be."
    if not (suspects := answer["suspects"]):
        waiting = len(answer["groups"]) > 0 and all(group["waits"] for group in answer["groups"])
        return "No rank stands out." + (" All wait for others: suspect the network." if waiting else "")
    first = suspects[0]
    rest = answer["ranks"] - len(suspects)
    place = {axis: at for axis, at in first["place"].items() if answer["degrees"][axis] > 1}
    who = f"rank {first['rank']} on {first['host']}{_place(place)}"
    if suspects[1:]:
        hosts = dict.fromkeys(suspect["host"] or "another node" for suspect in suspects)
        who = f"{spell_ranks([suspect['rank'] for suspect in suspects], _RANK_PARTS)} on {some(hosts, 3)}"
    others = f" The other {rest} wait." if rest > 1 else " The other rank waits." if rest else ""
    return f"{'Hanging' if answer['hang'] or answer['state'] == 'stalled' else 'Holding things up'}: {who}.{others}"


def _frames(stack: Sequence[str], everything: bool) -> list[str]:
    shown = stack if everything else [frame for frame in stack if not frame.startswith(_PLUMBING)][:_FRAMES]
    return [f"    {frame}" for frame in shown]


def stacks_lines(answer: Answer, everything: bool) -> list[str]:
    notes = [answer["note"]] if answer["note"] else []
    if answer["time"] is None:
        return [*notes, "No stacks have been saved" + (f" in attempt {n}." if (n := answer["attempt"]) else ".")]
    lines = [_verdict(answer)]
    if not answer["live"]:
        taken = (
            f"{_ago(answer['time'])} in attempt {answer['attempt']}, {'at a hang' if answer['hang'] else 'as it ran'}"
        )
        lines = [*notes, f"These stacks are NOT LIVE: they were saved {taken}.", *lines]
    groups = answer["groups"]
    # The largest group says what the others wait in.
    largest = max(groups, key=lambda group: len(group["ranks"]), default=None)
    shown = [group for index, group in enumerate(groups) if everything or index < _GROUPS - 1 or group is largest]
    for group in shown:
        waits = group["waits"] and f"waiting in {' and '.join(group['collectives']) or 'a transfer'}"
        doing = filter(None, [group["condition"], f"in {group['activity']}", waits])
        lines += ["", f"{_who(group)}: {', '.join(doing)}", *_frames(group["stack"], everything)]
        for thread in group["other_threads"] if everything else group["other_threads"][: 2 * group["suspect"]]:
            lines += ["  and another thread:", *_frames(thread, everything)]
    if hidden := len(groups) - len(shown):
        ranks = answer["ranks"] - sum(len(group["ranks"]) for group in shown)
        lines += ["", f"{ranks} ranks have {hidden} other stacks. --all shows them."]
    if answer["flight_recorder"]:
        lines += ["", f"Each rank's last collectives: {typed(answer['flight_recorder'])}"]
    return lines + _next(answer)


def exclude_lines(answer: Answer) -> list[str]:
    if not answer["changed"]:
        rows = [(row["node"], row["reason"] or "no reason given") for row in answer["excluded"]]
        return _rows(rows) or ["No node is excluded."]
    alike: dict[tuple[bool, str], list[str]] = {}
    for change in answer["changed"]:
        alike.setdefault((change["effect"] == "readmitted", change["text"]), []).append(change["node"])
    lines = [f"{'Let in' if back else 'Excluded'} {some(nodes, 8)}. {text}" for (back, text), nodes in alike.items()]
    return lines + _next(answer)
