"""Copies a run's journals into MLflow.

How far it has come is a tag of the first MLflow run, and a point that MLflow already has is left out. So any process,
on any machine, may take over at any time, and nothing is lost or doubled.
"""

from __future__ import annotations

import itertools
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from k3train.checkpoint.store.tiers import committed
from k3train.config.loader import from_dict
from k3train.config.secrets import redact
from k3train.config.serialize import as_dict, changes_since, describe, without_private_values
from k3train.monitoring.goodput import TimeBreakdown
from k3train.monitoring.history import RunHistory
from k3train.monitoring.mlflow import artifacts, metrics
from k3train.monitoring.mlflow import tags as labels
from k3train.monitoring.mlflow.client import artifact_root, connect, databricks_host
from k3train.monitoring.mlflow.run import MlflowRun, experiment_id
from k3train.monitoring.mlflow.url import remember_link
from k3train.monitoring.report.incidents import in_words, one_line
from k3train.monitoring.report.report import Report
from k3train.monitoring.state import RunState, state_of
from k3train.rundir import RunDir
from k3train.rundir.events import CodeChanged, JobEnding, Profiled, RolledBack, Saved, StacksSaved, Start
from k3train.rundir.journal import Journal, Record
from k3train.rundir.lease import Attempt, attempt_folder, latest_attempt
from k3train.rundir.model_stats import interval
from k3train.rundir.samples import read_samples, sampled_steps
from k3train.storage import locate

_STATUS = {
    "queued": "SCHEDULED",
    "running": "RUNNING",
    "stalled": "RUNNING",
    "finished": "FINISHED",
    "stopped": "KILLED",
    "failed": "FAILED",
}
_CURSOR_TAG = "k3.cursor"
# Offsets in the two journals; the newest branch and its highest step; the last attempt whose config was sent, and whose
# datasets were; how many events have had their files sent; and the last step whose rollouts were, with its branch.
_NOTHING_SENT = dict.fromkeys(
    ("offset", "events", "branch", "step", "attempt", "datasets", "attached", "sampled", "sampled_on"), 0
)
_LINES_AT_ONCE = 500
# While a run goes on, its pictures are drawn again after this long: with a new event, and without one.
_REDRAW_SECONDS = 30.0, 300.0


@dataclass(frozen=True)
class _Fork:
    """A rollback, as MLflow shows it."""

    step: int
    time: float
    skip: list[int] | None = None
    reason: str | None = None


class MlflowSync:
    """`run_id` is of the newest branch. `state` may know more than the run directory does."""

    def __init__(self, run: RunDir, uri: str, state: Callable[[RunDir], RunState] = state_of) -> None:
        self._run = run
        self._uri = uri
        self._state = state
        self._client = connect(uri)
        self._config = run.config()
        self._history = RunHistory(run)
        self.experiment_id = experiment_id(self._client, self._config.mlflow.experiment, artifact_root(uri))
        self._branches: dict[int, MlflowRun] = {}
        self._root = self._branch(0)
        self.run_id = self._root.id
        self._cursor = _NOTHING_SENT
        self._labelled = 0
        self._accounted = -1
        self._drawn: tuple[int, int, str] | None = None
        self._drawn_at = -math.inf

    def page(self, server: str) -> str:
        if server.startswith("databricks"):
            return f"{databricks_host(server)}/ml/experiments/{self.experiment_id}/runs/{self.run_id}"
        return f"{server.partition('?')[0].rstrip('/')}/{self._address(self.run_id)}"

    def _address(self, run_id: str) -> str:
        return f"#/experiments/{self.experiment_id}/runs/{run_id}/model-metrics?workflowType=machine_learning"

    def _branch(self, number: int) -> MlflowRun:
        if number not in self._branches and number and number not in self._history.forks():
            self._branches[number] = self._root  # The run began on it.
        if number not in self._branches:
            identity = self._run.identity()
            name = self._config.run.name
            began = self._rollbacks()[number].time if number else identity.time
            key, name = (f"{identity.id}-{number}", f"{name} (rollback {number})") if number else (identity.id, name)
            self._branches[number] = MlflowRun(self._client, self.experiment_id, key, name, began)
        return self._branches[number]

    def _rollbacks(self) -> dict[int, _Fork]:
        """By the branch that each began. One whose event is lost is told by the first step of its branch."""
        events = {event.branch: event for event in self._history.events if isinstance(event, RolledBack)}
        columns = self._history.columns
        forks = {}
        for number, step in sorted(self._history.forks().items()):
            if event := events.get(number):
                forks[number] = _Fork(step, event.time, list(event.skip) if event.skip else None, event.reason)
            else:
                forks[number] = _Fork(step, float(columns["time"][np.argmax(columns["branch"] == number)]))
        return forks

    def _branch_at(self, moment: float) -> MlflowRun:
        return self._branch(max((n for n, fork in self._rollbacks().items() if fork.time <= moment), default=0))

    def sync(self) -> None:
        """Sends what is new. Files go last: an artifact store that fails must not hold up the charts."""
        # Read first, so that MLflow never shows an end before the last step.
        state = self._state(self._run)
        attempt = latest_attempt(self._run)
        self._history.update()
        self._root.refresh()
        self._cursor = _NOTHING_SENT | json.loads(self._root.tags.get(_CURSOR_TAG, "{}"))
        if attempt and attempt.number != self._labelled:
            self._config = self._run.config()
        newest = self._link_branches()
        self._send_configs(attempt.number if attempt else 0, newest)
        self._send_code_changes()
        self._send_steps()
        self._send_saves()
        self._send_goodput(state)
        self._send_state(newest, self._foreseen(state, attempt), attempt)
        self._send_files(newest, state)
        if self._config.rl.tasks:
            self._send_samples(newest)

    def _foreseen(self, state: RunState, attempt: Attempt | None) -> RunState:
        """A job that Slurm is ending may be killed before it can say so, and must not be left as running."""
        endings = (e for e in reversed(self._history.events) if isinstance(e, JobEnding))
        if (ending := next(endings, None)) and attempt and ending.attempt == attempt.number and state.is_live:
            return RunState("stopped", "scancel") if ending.cancelled else RunState("queued")
        return state

    def _advance(self, **cursor: int) -> None:
        self._root.tag({_CURSOR_TAG: json.dumps(self._cursor | cursor)})
        self._cursor = self._cursor | cursor

    def _link_branches(self) -> MlflowRun:
        """Ends each branch that a rollback left, and gives the newest."""
        old = self._root
        for number, fork in self._rollbacks().items():
            new = self._branch(number)
            note = f"A rollback to step {fork.step} began this run, from [another]({self._address(old.id)})."
            facts = {"step": fork.step, "skip": fork.skip, "reason": fork.reason, "of": old.id}
            new.tag({f"k3.rollback_{name}": one_line(value) for name, value in facts.items() if value is not None})
            new.tag({"mlflow.parentRunId": self._root.id, "k3.run_dir": self._run.path})
            if "k3.continued_in" not in old.tags:  # Once, because people write in these notes too.
                onward = f"Rolled back to step {fork.step}. It goes on in [a new run]({self._address(new.id)})."
                new.tag({"mlflow.note.content": note})
                old.tag({"mlflow.note.content": f"{old.tags.get('mlflow.note.content', '')}\n\n{onward}".strip()})
            old.tag({"k3.continued_in": new.id, "k3.state": "rolled back"})
            old.set_status("KILLED", fork.time)
            old = new
        if old is not self._root:
            old.refresh()
        self.run_id = old.id
        if self._uri.startswith(("http://", "https://")):
            remember_link(self._run, self.page(redact(self._uri)))
        return old

    def _send_configs(self, attempts: int, newest: MlflowRun) -> None:
        """A branch's first config is its parameters, and changes are tags."""
        before = None
        first = min(self._cursor["attempt"], self._cursor["datasets"])
        for number in range(max(first, 1), attempts + 1) if first < attempts else ():
            file = locate(attempt_folder(self._run, number) / "config.json")
            if not file.is_file():
                continue
            values = without_private_values(file.read_json(), str(self._run))
            branches = self._history.columns["branch"]
            own = branches[self._history.columns["attempt"] == number]
            starts = [e.time for e in self._history.events if isinstance(e, Start) and e.attempt == number]
            tracked = self._branch(int(own[0])) if len(own) else self._branch_at(starts[0] if starts else math.inf)
            tracked.offer_parameters(values)
            if before is not None and (changes := changes_since(before, values)):
                tracked.tag({f"k3.changes.attempt_{number}": describe(changes)})
            if number > first:
                self._client.log_inputs(tracked.id, labels.dataset_inputs(from_dict(values)))
                self._advance(attempt=max(number, self._cursor["attempt"]), datasets=number)
            before = values
        if newest is not self._root and "k3.layout" not in newest.tags:  # It may have begun inside an attempt.
            newest.offer_parameters(as_dict(self._config))
            self._client.log_inputs(newest.id, labels.dataset_inputs(self._config))

    def _send_code_changes(self) -> None:
        for event in self._history.events:
            if isinstance(event, CodeChanged):
                self._branch_at(event.time).tag({f"k3.code_changes.attempt_{event.attempt}": in_words(event)})

    def _send_steps(self) -> None:
        for lines, offset in _batches(self._run.metrics, self._cursor["offset"]):
            self._history.update()
            branch = self._cursor["branch"]
            highest = self._cursor["step"]
            found: dict[int, list[metrics.Point]] = defaultdict(list)
            for line in (line for line in lines if {"step", "time", "attempt", "loss"} <= line.keys()):
                if line.get("branch", 0) != branch:
                    branch = line.get("branch", 0)
                    highest = 0
                found[branch] += (
                    metrics.of_step(line) if line["step"] > highest else metrics.of_replay(line, self._history)
                )
                highest = max(highest, line["step"])
            for number, new in found.items():
                self._branch(number).log(new)
            self._advance(offset=offset, branch=branch, step=highest)

    def _send_saves(self) -> None:
        for events, offset in _batches(self._run.events, self._cursor["events"]):
            began = {number: fork.time for number, fork in self._rollbacks().items()}
            found: dict[int, list[metrics.Point]] = defaultdict(list)
            for event in (event for event in events if isinstance(event, Saved)):
                found[max((n for n in began if began[n] <= event.time), default=0)] += metrics.of_save(event)
            for number, new in found.items():
                self._branch(number).log(new)
            self._advance(events=offset)

    def _send_goodput(self, state: RunState) -> None:
        """Later records can change what a moment counts as. So MLflow is asked which steps it has, and keeps those."""
        steps = self._history.columns["step"]
        branches = self._history.columns["branch"]
        wanted = np.flatnonzero(steps % interval(self._config.train.steps) == 0)
        if len(steps) and not state.is_live:
            wanted = np.union1d(wanted, [len(steps) - 1])
        if not len(wanted := wanted[wanted > self._accounted]):
            return
        account = TimeBreakdown(self._history, state, self._config.train.steps)
        for number in np.unique(branches[wanted]).tolist():
            tracked = self._branch(number)
            known = [point.step for point in self._client.get_metric_history(tracked.id, metrics.GOODPUT)]
            rows = wanted[(branches[wanted] == number) & ~account.replayed[wanted] & ~np.isin(steps[wanted], known)]
            tracked.log(metrics.of_goodput(self._history, account, rows))
        self._accounted = int(wanted[-1])

    def _send_state(self, tracked: MlflowRun, state: RunState, attempt: Attempt | None) -> None:
        saved = committed(self._run)[-1:]
        tags: dict[str, object] = {"k3.run_dir": self._run.path, "k3.state": state.name}
        tags |= {"k3.checkpoint_step": saved[0].step, "k3.checkpoint": saved[0].folder} if saved else {}
        tracked.tag(tags | (labels.attempt_tags(self._run, attempt, self._config) if attempt else {}))
        tracked.tag({"k3.reason": one_line(state.reason)}) if state.reason else tracked.untag("k3.reason")
        self._labelled = attempt.number if attempt else 0
        unstarted = attempt is None and state.name == "stopped"
        ended = attempt.heartbeat if attempt else self._run.identity().time
        tracked.set_status("SCHEDULED" if unstarted else _STATUS[state.name], ended)

    def _send_files(self, tracked: MlflowRun, state: RunState) -> None:
        events = self._history.events
        now = len(self._history.columns["step"]), len(events), state.name
        # A job that goes back into the queue has seconds left, and so is not made to draw.
        goes_on = state.is_live or state.name == "queued"
        pause = goes_on * _REDRAW_SECONDS[self._drawn is not None and self._drawn[1] == len(events)]
        if now != self._drawn and time.monotonic() - self._drawn_at >= pause:
            artifacts.send_pictures(tracked, Report(self._history, state))
            self._drawn = now
            self._drawn_at = time.monotonic()
        attached = [event for event in events if isinstance(event, Profiled | StacksSaved)]
        for count, event in list(enumerate(attached, 1))[self._cursor["attached"] :]:
            artifacts.send_attached(self._branch_at(event.time), self._run, event)
            self._advance(attached=count)

    def _send_samples(self, newest: MlflowRun) -> None:
        """After a rollback, a step's file is the old branch's until the new one has written it again."""
        forks = self._history.forks()
        steps = self._history.columns["step"]
        branch = max(forks, default=0)
        sent = min(
            [self._cursor["sampled"], *(to for number, to in forks.items() if number > self._cursor["sampled_on"])]
        )
        for step in sampled_steps(self._run) if len(steps) else ():
            if sent < step <= steps[-1] and (samples := read_samples(self._run, step)):
                owner = self._branch_at(samples.time)
                artifacts.send_samples(owner, samples, self._config.run.name)
                if owner is newest or step <= forks.get(branch, 0):
                    self._advance(sampled=step, sampled_on=branch)


def _batches(journal: Journal[Record], offset: int) -> Iterator[tuple[list[Record], int]]:
    """Up to where the journal ends now, so that a run that is faster than the server cannot keep a sync going."""
    end = journal.size()
    while offset < end and (lines := list(itertools.islice(journal.read(offset), _LINES_AT_ONCE))):
        offset = lines[-1][1]
        yield [line for line, _ in lines], offset
