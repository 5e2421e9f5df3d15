"""Writes every finished rollout to the run's dump. Each rank writes its own, in a thread for which no step waits."""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from k3train.checkpoint.coordination import read_once
from k3train.config import Config
from k3train.config.secrets import redact
from k3train.parallel.mesh import Mesh
from k3train.posttrain.rl.finished_groups import FinishedGroups, first_of_any_rank
from k3train.posttrain.rl.holders import total
from k3train.posttrain.rl.metrics import rollout_record
from k3train.posttrain.rl.rewards import Rewards, has_learning_signal, with_verdicts
from k3train.posttrain.rl.rollout import Rollout
from k3train.rundir.events import DumpFailed
from k3train.rundir.reporter import RankReporter
from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.rollout_dump import FORMAT, append_lines, dump_file
from k3train.rundir.run_dir import RunDir

_MOST_WAITING_TOKENS = 1 << 24  # A rank drops new rollouts while this many tokens, about 300 MB, are not written yet.
_LAST_WRITE_SECONDS = 10.0
_TOO_SLOW = "the run directory's file system does not keep up"

Record = dict[str, Any]


class _Batch(NamedTuple):
    """A rank's rollouts of one round of sampling, or of one validation."""

    step: int
    records: list[Record]
    tokens: int


class DumpWriter:
    """Appends one rank's records to its files in the background, and counts those that it loses."""

    def __init__(self, run: RunDir, attempt: int, rank: int) -> None:
        self._run = run
        self._attempt = attempt
        self._rank = rank
        self._changed = threading.Condition()
        self._waiting: deque[_Batch] = deque()  # The thread runs while there is any, and is writing the first.
        self._lost = 0
        self._reason: str | None = None

    def add(self, step: int, records: list[Record]) -> None:
        """Queues the records of `step`, or drops them if too many are waiting. It never waits for the file system."""
        batch = _Batch(step, records, sum(len(record["tokens"]) for record in records))
        with self._changed:
            if sum(waiting.tokens for waiting in self._waiting) >= _MOST_WAITING_TOKENS:
                self._lose(batch, _TOO_SLOW)
            elif records:
                self._waiting.append(batch)
                if len(self._waiting) == 1:
                    threading.Thread(target=self._write_all, name="k3-dump", daemon=True).start()

    def take_losses(self) -> tuple[int, str | None]:
        """Returns the number of records that were lost since the last call, and the first reason."""
        with self._changed:
            losses = self._lost, self._reason
            self._lost = 0
            self._reason = None
        return losses

    def finish(self, seconds: float) -> None:
        """Waits up to `seconds` for the queued records, and counts the rest as lost."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, seconds)
            for batch in self._waiting:
                self._lose(batch, _TOO_SLOW)

    def _lose(self, batch: _Batch, reason: str) -> None:
        self._lost += len(batch.records)
        self._reason = self._reason or reason

    def _write_all(self) -> None:
        while True:
            batch = self._waiting[0]
            try:
                file = dump_file(self._run, batch.step, self._attempt, self._rank)
                append_lines(self._run, file, map(_line, batch.records))
            except Exception as error:  # Only training may stop training.
                with self._changed:
                    self._lose(batch, str(error) or repr(error))
            with self._changed:
                self._waiting.popleft()
                if not self._waiting:
                    self._changed.notify_all()
                    return


def _line(record: Record) -> bytes:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    try:
        return orjson.dumps(record, option=options)
    except orjson.JSONEncodeError:  # A model can write a lone surrogate or a huge integer, which orjson refuses.
        return json.dumps(record, ensure_ascii=False, default=np.ndarray.tolist).encode(errors="replace") + b"\n"


class RolloutDump:
    """The dump of a run's attempt. All ranks call its methods together. Without ``rl.dump_rollouts`` they do nothing.

    Those that add rollouts return a metric with their number over all ranks, by which a reader notices missing lines.
    """

    def __init__(self, config: Config, mesh: Mesh, reporter: RankReporter) -> None:
        self._config = config
        self._mesh = mesh
        self._reporter = reporter
        self._writer = DumpWriter(reporter.run, reporter.attempt, mesh.world.rank)
        self._course: int | None = None
        self._step = 0

    def add_round(self, step: int, number: int, groups: FinishedGroups, rewards: Rewards) -> dict[str, int]:
        """Adds the finished groups of round `number` of a step's sampling."""
        if not self._config.rl.dump_rollouts:
            return {}
        advantages = rewards.advantages()
        trained = rewards.known & has_learning_signal(rewards, self._config)
        records = []
        for rollout in with_verdicts(groups, rewards, self._config):
            place = groups.place(rollout)
            has_advantage = rewards.known[place] and not self._config.distill.teachers
            outcome = {
                "split": "train",
                "round": number,
                "trained": bool(trained[place]),
                "advantage": float(advantages[place]) if has_advantage else None,
            }
            records.append((rollout, outcome | rollout_record(rollout, groups, rewards, self._config, step)))
        self._add(step, records)
        return {"dump_lines": groups.done.size}

    def add_validation(self, step: int, groups: FinishedGroups) -> dict[str, int]:
        """Adds the rollouts of the validation after `step`."""
        if not self._config.rl.dump_rollouts:
            return {}
        outcome = {"split": "validation", "round": None, "trained": False, "advantage": None}
        # The weights have had the step's update, so they are those of the next step.
        records = [(r, outcome | rollout_record(r, groups, None, self._config, step + 1)) for r in groups.own]
        self._add(step, records)
        return {"val_dump_lines": groups.done.size}

    def close(self) -> None:
        """Waits a little for this rank's last lines, and reports its own losses. A rank may call it alone."""
        self._writer.finish(_LAST_WRITE_SECONDS)
        lost, reason = self._writer.take_losses()
        if lost:
            self._reporter.record(DumpFailed(step=self._step, count=lost, reason=reason))

    def _add(self, step: int, records: Sequence[tuple[Rollout, Record]]) -> None:
        if self._course is None:  # A pending rollback is carried out only after this object is made.
            self._course = read_once(lambda: RollbackHistory.of(self._reporter.run).course)
        self._step = step
        header = {"step": step, "attempt": self._reporter.attempt, "branch": self._course, "time": time.time()}
        self._writer.add(step, [FORMAT.with_header(header | _whole(*pair)) for pair in records])
        own, reason = self._writer.take_losses()
        if lost := int(total(self._mesh, np.array([own]))[0]):
            reason = first_of_any_rank(self._mesh, reason)
            if self._mesh.world.rank == 0:
                self._reporter.record(DumpFailed(step=step, count=lost, reason=reason))


def _whole(rollout: Rollout, record: Record) -> Record:
    """Adds to a rollout's record what only the dump has."""
    prompt_ref = rollout.prompt_ref
    return {
        "group": prompt_ref.serial,
        "answer": rollout.answer,
        "task": prompt_ref.task,
        "index": prompt_ref.problem,
        **record,
        "thinking_length": rollout.thought,
        "fault": redact(rollout.fault) if rollout.fault else None,
        "tokens": np.array(rollout.tokens),
        "log_probs": np.array(rollout.log_probs),
        "token_steps": np.array(rollout.steps),
    }
