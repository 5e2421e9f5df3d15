"""A rank's workers. Calls hold no state, so any worker takes any call, and a lost one costs only the call in hand."""

from __future__ import annotations

import math
import pickle
import selectors
import socket
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from k3train.config.posttrain import RLTask
from k3train.errors import InputError
from k3train.posttrain.environments.protocol import EnvironmentFault, Message, ResetResult, StepResult
from k3train.posttrain.environments.worker import DONE, FAULT, LATE, READY
from k3train.posttrain.environments.worker_process import WorkerProcess

START_SECONDS = 300.0
GROWTH = 8  # A pool has at most this many times the workers that were asked for.
_BATCH = 64
_BATCH_SECONDS = 0.02
_SLOW_SECONDS = 0.25
_SPARE_SECONDS = 300.0
_RETRY_SECONDS = 1.0
_RESULTS: dict[str, Callable[[Any], Any]] = {
    "start": lambda value: ResetResult(**value),
    "act": lambda value: StepResult(**value),
    "verify": float,
    "unread_fields": list,
}


class _Call(NamedTuple):
    method: str
    request: bytes
    future: Future[Any]

    def fail(self, reason: str) -> None:
        with suppress(InvalidStateError):  # It was cancelled.
            self.future.set_exception(EnvironmentFault(reason))


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess
    since: float  # When it began what it does now: starting, the first of its calls, or waiting.
    ready: bool = False
    calls: deque[_Call] = field(default_factory=deque)
    until: float = 0.0  # It begins no more of its calls after this.
    owed: int = 0  # Answers, also to calls that were taken back, for which it will say once that it is late.


class EnvironmentPool:
    """One thread tends the workers. The futures fail with `EnvironmentFault` only."""

    def __init__(self, tasks: Sequence[RLTask], workers: int, timeout_seconds: float) -> None:
        self.sizes: list[int] = []
        self._wanted = workers
        self._timeout = timeout_seconds
        # The first worker to read a file of answers leaves it here for the others. It has no name, so none is left.
        self._stores = {
            index: tempfile.TemporaryFile()  # noqa: SIM115
            for index, task in enumerate(tasks)
            if task.environment == "answers"
        }
        shared = {index: store.fileno() for index, store in self._stores.items()}
        self._tasks = [(f"rl.tasks.{n}", t.environment, t.path, t.options, shared.get(n)) for n, t in enumerate(tasks)]
        self._queue: deque[_Call] = deque()
        self._workers: list[_Worker] = []
        self._selector = selectors.DefaultSelector()
        (self._bell, self._ear) = socket.socketpair()
        self._selector.register(self._ear, selectors.EVENT_READ)
        self._lock = threading.Lock()
        self._rung = False
        self._next_start = 0.0
        self._closed: str | None = None
        self._ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="environments", daemon=True)
        self._thread.start()
        try:
            self._ready.result()
        except BaseException:
            self.close()
            raise

    def start(self, task: int, problem: int) -> Future[ResetResult]:
        return self._submit("start", task, problem)

    def act(self, task: int, state: Any, reply: Message, *, last: bool, verify: bool) -> Future[StepResult]:
        return self._submit("act", task, state, reply, last, verify)

    def verify(self, task: int, state: Any) -> Future[float]:
        return self._submit("verify", task, state)

    def unread_fields(self, task: int) -> Future[list[str]]:
        return self._submit("unread_fields", task)

    def close(self) -> None:
        with self._lock:
            self._ring()
            self._closed = self._closed or "the environments were closed"
        self._thread.join()

    def _submit(self, method: str, *arguments: Any) -> Future[Any]:
        call = _Call(method, pickle.dumps((method, *arguments)), Future())
        with self._lock:
            if self._closed:
                call.fail(self._closed)
            else:
                self._queue.append(call)
                self._ring()
        return call.future

    def _ring(self) -> None:
        if not (self._rung or self._closed):
            self._rung = True
            self._bell.send(b"!")

    def _run(self) -> None:
        reason = "the environments were closed"
        try:
            while not self._closed:
                self._turn()
        except Exception as error:
            reason = f"the pool of environments failed: {error!r}"
            if self._ready.done():
                raise
            self._ready.set_exception(error)
        finally:
            with self._lock:
                self._closed = reason
            for worker in list(self._workers):
                self._dismiss(worker, reason)
            while self._queue:
                self._queue.popleft().fail(reason)
            resources: list[Any] = [self._selector, self._bell, self._ear, *self._stores.values()]
            for resource in resources:
                resource.close()

    def _turn(self) -> None:
        self._hire()
        self._hand_out()
        batched = any(len(worker.calls) > 1 for worker in self._workers)
        working = self._queue or any(worker.calls for worker in self._workers)
        self._listen(_BATCH_SECONDS if batched else min(0.1, self._timeout) if working else 1.0)
        # What is decided below holds only if all that was sent before this time has been read.
        now = time.monotonic()
        while self._listen(0):
            pass
        for worker in list(self._workers):
            while len(worker.calls) > 1 and now > worker.until:
                self._queue.appendleft(worker.calls.pop())
            spent = now - worker.since
            if worker.calls and spent > self._timeout:
                self._dismiss(worker, f"no answer within rl.call_timeout_seconds={self._timeout:g}")
            elif not worker.ready and spent > (limit := max(START_SECONDS, self._timeout)):
                self._dismiss(worker, f"rl.tasks: the environments' constructors have not returned in {limit:g} s")
            elif worker.ready and not worker.calls and spent > _SPARE_SECONDS and len(self._workers) > self._wanted:
                self._dismiss(worker, "")

    def _listen(self, seconds: float) -> bool:
        events = self._selector.select(seconds)
        for key, _ in events:
            if (worker := key.data) is None:
                with self._lock:
                    self._ear.recv(1)
                    self._rung = False
            elif (answers := worker.process.receive()) is None:
                where = "the" if worker.ready else "rl.tasks: while it made the environments, the"
                self._dismiss(worker, f"{where} environment's process {worker.process.ending()}")
            else:
                for kind, value in answers:
                    self._take(worker, kind, value)
        return any(key.data for key, _ in events)

    def _take(self, worker: _Worker, kind: int, value: Any) -> None:
        worker.since = time.monotonic()
        if kind == READY and self.sizes not in ([], value):
            self._dismiss(worker, f"rl.tasks: one worker has {self.sizes} problems, and another {value}")
        elif kind == READY:
            self.sizes = value
            worker.ready = True
            if not self._ready.done() and all(other.ready for other in self._workers):
                self._ready.set_result(None)
        elif not worker.ready:
            self._dismiss(worker, value)
        elif kind == LATE:
            self._queue.extendleft(reversed(worker.calls))
            worker.calls = deque()
            worker.owed = 0
        else:
            call = worker.calls.popleft()
            worker.owed = worker.owed - 1
            if kind == FAULT:
                call.fail(value)
            elif kind == DONE:
                with suppress(InvalidStateError):
                    call.future.set_result(_RESULTS[call.method](value))

    def _hand_out(self) -> None:
        idle = [worker for worker in self._workers if worker.ready and not worker.owed]
        for index, worker in enumerate(idle):
            share = min(_BATCH, math.ceil(len(self._queue) / (len(idle) - index)))
            worker.calls.extend(call for _ in range(share) if not (call := self._queue.popleft()).future.cancelled())
            if worker.calls:
                worker.since, worker.owed = time.monotonic(), len(worker.calls)
                worker.until = worker.since + _BATCH_SECONDS
                worker.process.send((worker.until, [call.request for call in worker.calls]))

    def _hire(self) -> None:
        now = time.monotonic()
        count = len(self._workers)
        more = self._wanted - count
        if self._queue and all(worker.calls and now - worker.since > _SLOW_SECONDS for worker in self._workers):
            more = max(more, min(count, len(self._queue), GROWTH * self._wanted - count))
        for _ in range(more if now >= self._next_start else 0):
            try:
                worker = _Worker(WorkerProcess([store.fileno() for store in self._stores.values()]), now)
            except OSError as error:
                return self._not_started(f"no process for the environments could be started: {error}")
            self._workers.append(worker)
            self._selector.register(worker.process.link, selectors.EVENT_READ, worker)
            worker.process.send(self._tasks)

    def _dismiss(self, worker: _Worker, reason: str) -> None:
        self._workers.remove(worker)
        self._selector.unregister(worker.process.link)
        worker.process.kill()
        if worker.calls:
            worker.calls.popleft().fail(reason)
            self._queue.extendleft(reversed(worker.calls))
        if not worker.ready and not self._closed:
            self._not_started(reason)

    def _not_started(self, reason: str) -> None:
        if not self._ready.done():
            raise InputError(reason)
        self._next_start = time.monotonic() + _RETRY_SECONDS
        while self._queue and not any(worker.ready for worker in self._workers):
            self._queue.popleft().fail(reason)


class TaskSummary(NamedTuple):
    size: int
    first: ResetResult
    unread_fields: list[str]


def inspect_tasks(tasks: Sequence[RLTask], timeout_seconds: float) -> list[TaskSummary]:
    """Makes each task's environment, and checks that it can start."""
    with closing(EnvironmentPool(tasks, 1, timeout_seconds)) as pool:
        found = []
        for index, size in enumerate(pool.sizes):
            try:
                opening = pool.start(index, 0).result()
                pool.start(index, size - 1).result()
                if pool.start(index, 0).result() != opening:
                    raise EnvironmentFault(
                        "start(0) gave another prompt or state the second time, so no resume could be exact. "
                        "Draw from random.Random(index)."
                    )
                found.append(TaskSummary(size, opening, pool.unread_fields(index).result()))
            except EnvironmentFault as fault:
                raise InputError(f"rl.tasks.{index}: {tasks[index].environment} cannot start: {fault}") from None
        return found
