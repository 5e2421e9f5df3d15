"""Turns the results of the on-call commands into text: the answer first, then the evidence, then commands to paste.

An `Answer` is the dictionary that the command prints with ``--json``. One that is called `now` is a run's status. Among
the keys, ``headline`` names the run's main metric (loss or reward), ``place`` has a rank's coordinates on the parallel
axes, and ``next`` lists the suggested commands.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from k3train.cli.common import shell_path
from k3train.cli.render.table import table
from k3train.config.serialize import describe
from k3train.errors import some
from k3train.launch.common.stacks import format_ranks
from k3train.monitoring.budget.text import UNKNOWN_NOTE, gpu_hours_text, has_unknowns, source_rows
from k3train.monitoring.format import amount, long_duration, number
from k3train.monitoring.primary_metric import reward_text, secondary_metric_phrases, validation_phrases
from k3train.oncall.next_steps import is_read_only
from k3train.rundir import RunDir

Answer = Mapping[str, Any]
Field = tuple[str, str | None]  # A name and its value. A field without a value is not shown.
_MAX_GROUPS = 5
_MAX_FRAMES = 8
_MAX_EARLIER_FAULTS = 4
_MAX_RANK_RANGES = 6
_MAX_SOURCES = 12
_MAX_SCORES = 6
_MAX_LINE_LENGTH = 2000
# The commands that need write access to the run directory.
_COMMANDS_THAT_WRITE = ("k3 resume", "k3 exclude", "k3 rollback", "k3 stop", "k3 sync", "k3 checkpoint release")
# Frames of torch's own wrappers, which say nothing about where a rank is.
_HIDDEN_FRAMES = ("torch/nn/modules/module.py", "torch/distributed/c10d_logger.py", "torch/utils/_contextlib.py")


def text_of(lines: Iterable[str]) -> str:
    """Joins lines for the terminal, with long ones cut and all unprintable characters escaped.

    So no text from a run can control the terminal, reverse a line's direction, or begin a line of its own.
    """
    return "\n".join("".join(map(_escape, line[:_MAX_LINE_LENGTH])).rstrip() for line in lines)


def _escape(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]


def _ago(moment: float) -> str:
    return f"{long_duration(time.time() - moment)} ago"


def _field_lines(fields: Sequence[Field]) -> list[str]:
    return table((name, value) for name, value in fields if value)


def _labelled(name: str, values: Iterable[str]) -> list[Field]:
    """Returns one field for each value. Only the first shows the name."""
    return [("" if index else name, value) for index, value in enumerate(values)]


def _warning_fields(answer: Answer) -> list[Field]:
    return [
        *_labelled("SUSPECT", map(_anomaly, answer["anomalies"])),
        *_labelled("UNREADABLE", answer["unreadable"]),
        *_labelled("noticed", map(_finding, answer["findings"])),
    ]


def _finding(finding: Answer) -> str:
    count = f" (one of {finding['count']})" if finding["count"] > 1 else ""
    return f"{_ago(finding['time'])}{count}: {finding['text']}"


def _anomaly(anomaly: Answer) -> str:
    """Describes a spike, divergence or corruption, and the earlier checkpoints that are kept to roll back to."""
    steps = [str(step) for step in anomaly["held_steps"]]
    held = " and ".join(steps) if len(steps) <= 2 else some(steps, 8)
    targets = f"Kept from before it: step {held}" if held else "No checkpoint is from before it"
    return f"{anomaly['text'].rstrip('.')}. {targets}"


def _advice_lines(answer: Answer) -> list[str]:
    """Returns the commands under ``next``, after an empty line, with a note if this user may not run them."""
    lines = []
    need_write_access = []
    for advice in answer["next"]:
        lines += [f"{advice['purpose']}:", f"  {advice['command']}"]
        need_write_access += [name for name in _COMMANDS_THAT_WRITE if advice["command"].startswith(name)]
    if need_write_access and is_read_only(RunDir(answer["dir"])):
        commands = " and ".join(dict.fromkeys(need_write_access))
        lines.append(f"You cannot write to this run, so its owner has to run {commands}.")
    return ["", *lines] if lines else []


def _coordinates(place: Mapping[str, int] | None) -> str:
    return f" ({' '.join(f'{axis}={index}' for axis, index in place.items())})" if place else ""


def _state(now: Answer) -> str:
    return now["state"] + (f" ({now['reason']})" if now["reason"] else "")


def _last_change(change: Answer | None) -> str | None:
    if change is None:
        return None
    return f"after step {change['step']}, by {', '.join(change['users'])}: {describe(change['changes'])}"


def _pending_change(change: Answer) -> str:
    when = "now" if change["on_trial"] or change["latest_step"] == 0 else "at the next save or start"
    return f"{when}, for {change['user']}: {describe(change['changes'])}"


def _checkpoints(now: Answer) -> str:
    tiers = {"local": "on the nodes", "shared": "on the shared file system", "remote": "in checkpoint.remote"}
    steps = {where: now[f"{tier}_checkpoint_step"] for tier, where in tiers.items()}
    return "; ".join(f"step {step} {where}" for where, step in steps.items() if step is not None) or "none yet"


def _slurm_job(now: Answer) -> str | None:
    parts = [now["slurm_state"] or "state unknown", now["slurm_reason"]]
    if now["slurm_start_time"] and now["slurm_start_time"] > time.time():
        parts.append(f"may start in {long_duration(now['slurm_start_time'] - time.time())}")
    if now["slurm_seconds_left"] is not None:
        parts.append(f"{long_duration(now['slurm_seconds_left'])} to its time limit")
    return now["job_id"] and f"{now['job_id']} ({', '.join(filter(None, parts))})"


def _primary_metric(now: Answer) -> str:
    """Formats the run's loss, or in RL its reward."""
    if not now["step"] or (now.get("parent") and now["step_age_seconds"] is None):
        return ""
    return reward_text(now["reward"]) if now["headline"] == "reward" else number(now[now["headline"]])


def _metrics_field(now: Answer) -> tuple[str, str]:
    phrases = [_primary_metric(now), *secondary_metric_phrases(now), *validation_phrases(now)]
    if now.get("val_loss") is not None:
        phrases.append(f"validation loss {number(now['val_loss'])}")
    return now["headline"], ", ".join(phrases)


def _end(now: Answer) -> str | None:
    """Says when the run is expected to end, or how long it still needs if that cannot be told."""
    if not now["seconds_left"]:
        return None
    left = long_duration(now["seconds_left"])
    if now["expected_end"]:
        date = time.strftime("%a %Y-%m-%d %H:%M %Z", time.localtime(now["expected_end"]))
        return f"{date}, if it starts when Slurm expects" if now["state"] == "queued" else f"{date}, in {left}"
    conditions = {"running": "from now", "queued": "after its job starts", "stalled": "after it goes on"}
    return f"{left} {conditions.get(now['state'], 'after it is resumed')}"


def _benchmark_lines(benchmarks: Answer) -> list[str]:
    rows = [(name, number(score["value"]), f"at step {score['step']}") for name, score in benchmarks.items()]
    more = [f"and {len(rows) - _MAX_SCORES} more, which k3 report lists"] if len(rows) > _MAX_SCORES else []
    return [*table(rows[:_MAX_SCORES], right=[1]), *more]


def _source_lines(sources: Sequence[Answer]) -> list[str]:
    """Returns the table of sources. Of many, it has those that will be repeated the most."""
    if not sources:
        return []
    most_repeated = sorted(sources, key=lambda source: -(source["epochs_at_end"] or 0))[:_MAX_SOURCES]
    rows = source_rows([source for source in sources if source in most_repeated])
    lines = table(rows, right=range(1, len(rows[0])))
    if hidden := len(sources) - len(most_repeated):
        lines.append(f"and {hidden} with fewer epochs, which k3 report lists")
    return [*lines, UNKNOWN_NOTE] if has_unknowns(rows) else lines


def status_lines(now: Answer) -> list[str]:
    """Formats the result of ``k3 status``."""
    step = f"{now['step']} of {now['steps']}"
    running = now["state"] == "running"
    backlog = now["upload_backlog"]
    if now["step_age_seconds"] is not None:
        step += f", {long_duration(now['step_age_seconds'])} ago"
    speed = None
    if running and now["tokens_per_second"]:
        speed = f"{amount(now['tokens_per_second'])} tokens/s"
        if now["step_seconds"]:
            speed += f", {now['step_seconds']:.3g} s a step"
        if now["mfu"]:
            speed += f", MFU {now['mfu']:.1%}"
    rollback_step = now["pending_rollback_step"]
    waiting = f"{len(backlog)} waiting: step {some(map(str, backlog))}" if backlog else "none waiting"
    rows = [
        ("run", f"{now['name']} ({shell_path(now['dir'])})"),
        ("parent", now["parent"] and f"{shell_path(now['parent']['dir'])}, at step {now['parent']['step']}"),
        ("state", _state(now)),
        ("step", step),
        _metrics_field(now),
        *_labelled("benchmarks", _benchmark_lines(now["benchmarks"])),
        ("speed", speed),
        ("expected end", _end(now)),
        ("still needs", now["gpu_hours_left"] and gpu_hours_text(now["gpu_hours_left"], now["cost_left"])),
        *_labelled("data", _source_lines(now["sources"])),
        ("ranks", now["timing"] and now["timing"]["summary"]),
        ("rollback", None if rollback_step is None else f"to step {rollback_step}, still to be done"),
        ("changed", _last_change(now["last_change"])),
        *_labelled("to change", (_pending_change(change) for change in now["pending_changes"] if change["changes"])),
        ("checkpoint", _checkpoints(now)),
        ("uploads", None if backlog is None else waiting),
        ("bad nodes", some(now["bad_nodes"], 8)),
        ("attempt", now["host"] and f"{now['attempt']} on {now['host']}"),
        ("Slurm job", _slurm_job(now)),
        ("MLflow", now["mlflow_url"] or (f"k3 ui {shell_path(now['dir'])}" if now["step_age_seconds"] else None)),
        *_warning_fields(now),
    ]
    return _field_lines(rows) + _advice_lines(now)


def _notes(now: Answer) -> Iterator[str]:
    """Yields a run's warnings, the most pressing first."""
    yield from (anomaly["text"] for anomaly in now["anomalies"])
    yield from (note.replace(f"{now['dir']}/", "") for note in now["unreadable"])
    yield from (finding["text"] for finding in now["findings"])


def list_lines(runs: Sequence[Answer]) -> list[str]:
    """Formats the result of ``k3 list``: a row for each run, and advice for the first if it is in trouble."""
    metrics = [name for name in ("reward", "loss") if any(now.get("headline", "loss") == name for now in runs)]
    if any(now.get("val_loss") is not None for now in runs):
        metrics.append("val_loss")
    progress_header = ["STEP", "LAST STEP", *(name.upper().replace("_", " ") for name in metrics), "TOKENS/S", "JOB"]
    rows = [["RUN", "STATE", *progress_header, "NOTE"]]
    for now in runs:
        progress = [""] * len(progress_header) if now["state"] == "unreadable" else _progress_cells(now, metrics)
        note = now["reason"] or next(_notes(now), "")
        rows.append([shell_path(now["dir"]), now["state"], *progress, note if len(note) <= 70 else f"{note[:67]}..."])
    lines = table(rows)
    worst = runs[0]
    if worst["state"] in ("stalled", "failed"):
        lines += _advice_lines({"dir": worst["dir"], "next": worst["next"][:1]})
    return lines


def _metric_cell(now: Answer, name: str) -> str:
    if name == "val_loss":
        return "" if now[name] is None else number(now[name])
    return _primary_metric(now) if now["headline"] == name else ""


def _progress_cells(now: Answer, metrics: Sequence[str]) -> list[str]:
    age = now["step_age_seconds"]
    speed = now["tokens_per_second"] if now["state"] == "running" else None
    return [
        f"{now['step']}/{now['steps']}",
        "" if age is None else f"{long_duration(age)} ago",
        *(_metric_cell(now, name) for name in metrics),
        amount(speed) if speed else "",
        now["job_id"] or "",
    ]


def _fault(fault: Answer) -> str:
    """Says who failed and how.

    An error that begins with a verb, such as "raised ValueError", continues the rank's name. Any other is a whole
    sentence, and follows a colon.
    """
    rank = fault["rank"]
    host = fault["host"]
    error = fault["error"] or "no reason is on record"
    who = host if rank is None else f"rank {rank} on {host}{_coordinates(fault.get('place'))}"
    follows = error.startswith(("raised ", "was ", "has ", "made ", "does ", "exited ", "cannot ", "failed ", "is "))
    return f"{who}{' ' if follows else ': '}{error}" if host else error


def why_lines(answer: Answer) -> list[str]:
    """Formats the result of ``k3 why``."""
    state = answer["state"]
    kind = answer["class"]
    if answer["ended_it"]:  # The answer is about what ended the run, not about a fault that the run survived.
        lines = [f"{'back in the queue' if state == 'queued' else state}: {_fault(answer)}"]
    else:
        verdict = "It has finished" if state == "finished" else f"It has not stopped: it is {_state(answer)}"
        lines = [f"{verdict}. " + (f"Its last fault: {_fault(answer)}" if kind else "No fault is on record.")]
    when = answer["time"] and f"{time.strftime('%Y-%m-%d %H:%M:%S %Z', time.localtime(answer['time']))}"
    earlier = [f"{_ago(fault['time'])}: {_fault(fault):.200}" for fault in answer["earlier"][:_MAX_EARLIER_FAULTS]]
    if more := answer["earlier_count"] - len(earlier):
        earlier.append(f"and {more} more")
    rows = [
        *([_metrics_field(answer)] if answer["headline"] == "reward" else []),
        ("class", kind and kind.replace("_", " ")),
        ("when", when and f"{when} ({_ago(answer['time'])}), after step {answer['step']}, attempt {answer['attempt']}"),
        *_labelled("where", map(str.strip, _frames(answer["traceback"], everything=False))),
        *_labelled("done", answer["done"]),
        ("checkpoint", f"step {answer['checkpoint_step']}" if answer["checkpoint_step"] else "none"),
        ("log", answer["log"] and shell_path(answer["log"])),
        *(("", f"| {line}") for line in answer["log_tail"]),
        *_labelled("earlier", earlier),
        *_warning_fields(answer),
    ]
    return [*lines, "", *_field_lines(rows), *(_advice_lines(answer) or ["", "There is nothing to do."])]


def _group_ranks(group: Answer) -> str:
    """Names the ranks that share a stack, with their hosts and the coordinates that they have in common."""
    ranks = format_ranks(group["ranks"], _MAX_RANK_RANGES)
    if len(group["ranks"]) > 2:
        ranks = f"{len(group['ranks'])} ranks ({ranks.removeprefix('ranks ')})"
    return f"{ranks} on {some(group['hosts'], 3)}{_coordinates(group['place'])}"


def _hang_verdict(answer: Answer) -> str:
    """Returns the first line of ``k3 stacks``, which says who is holding the run up."""
    if answer["unanswered"]:
        return f"No answer from {some(answer['unanswered'])}: look there first."
    if answer["advancing"]:
        return "No rank is hanging: the run is advancing. This is where each happened to be."
    suspects = answer["suspects"]
    if not suspects:
        waiting = len(answer["groups"]) > 0 and all(group["waits"] for group in answer["groups"])
        return "No rank stands out." + (" All wait for others: suspect the network." if waiting else "")
    first = suspects[0]
    rest = answer["ranks"] - len(suspects)
    place = {axis: index for axis, index in first["place"].items() if answer["degrees"][axis] > 1}
    who = f"rank {first['rank']} on {first['host']}{_coordinates(place)}"
    if len(suspects) > 1:
        hosts = dict.fromkeys(suspect["host"] or "another node" for suspect in suspects)
        who = f"{format_ranks([suspect['rank'] for suspect in suspects], _MAX_RANK_RANGES)} on {some(hosts, 3)}"
    others = ""
    if rest > 1:
        others = f" The other {rest} wait."
    elif rest:
        others = " The other rank waits."
    is_hanging = answer["hang"] or answer["state"] == "stalled"
    return f"{'Hanging' if is_hanging else 'Holding things up'}: {who}.{others}"


def _frames(stack: Sequence[str], everything: bool) -> list[str]:
    shown = stack if everything else [frame for frame in stack if not frame.startswith(_HIDDEN_FRAMES)][:_MAX_FRAMES]
    return [f"    {frame}" for frame in shown]


def stacks_lines(answer: Answer, everything: bool) -> list[str]:
    """Formats the result of ``k3 stacks``. Without `everything`, only the most telling groups and frames are shown."""
    notes = [answer["note"]] if answer["note"] else []
    if answer["time"] is None:
        attempt = f" in attempt {answer['attempt']}" if answer["attempt"] else ""
        return [*notes, f"No stacks have been saved{attempt}."]
    lines = [_hang_verdict(answer)]
    if not answer["live"]:
        occasion = "at a hang" if answer["hang"] else "as it ran"
        taken = f"{_ago(answer['time'])} in attempt {answer['attempt']}, {occasion}"
        lines = [*notes, f"These stacks are NOT LIVE: they were saved {taken}.", *lines]
    groups = answer["groups"]
    # The largest group is always shown, since it tells what most ranks are waiting in.
    largest = max(groups, key=lambda group: len(group["ranks"]), default=None)
    shown = [group for index, group in enumerate(groups) if everything or index < _MAX_GROUPS - 1 or group is largest]
    for group in shown:
        waits = group["waits"] and f"waiting in {' and '.join(group['collectives']) or 'a transfer'}"
        doing = filter(None, [group["condition"], f"in {group['activity']}", waits])
        lines += ["", f"{_group_ranks(group)}: {', '.join(doing)}", *_frames(group["stack"], everything)]
        threads = group["other_threads"]
        if not everything:
            threads = threads[:2] if group["suspect"] else []
        for thread in threads:
            lines += ["  and another thread:", *_frames(thread, everything)]
    if hidden := len(groups) - len(shown):
        ranks = answer["ranks"] - sum(len(group["ranks"]) for group in shown)
        lines += ["", f"{ranks} ranks have {hidden} other stacks. --all shows them."]
    if answer["flight_recorder"]:
        lines += ["", f"Each rank's last collectives: {shell_path(answer['flight_recorder'])}"]
    return lines + _advice_lines(answer)


def exclude_lines(answer: Answer) -> list[str]:
    """Formats the result of ``k3 exclude``: a line for each effect, or the list of excluded nodes if none changed."""
    if not answer["changed"]:
        rows = [(row["node"], row["reason"] or "no reason given") for row in answer["excluded"]]
        return _field_lines(rows) or ["No node is excluded."]
    nodes_by_effect: dict[tuple[str, str], list[str]] = {}
    for change in answer["changed"]:
        verb = "Let in" if change["effect"] == "readmitted" else "Excluded"
        nodes_by_effect.setdefault((verb, change["text"]), []).append(change["node"])
    lines = [f"{verb} {some(nodes, 8)}. {text}" for (verb, text), nodes in nodes_by_effect.items()]
    return lines + _advice_lines(answer)
