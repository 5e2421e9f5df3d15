"""A rank's pool of environment worker processes.

Each call carries its episode's state. So any worker can run any call, and a lost worker fails only the call that it was
running.

Calls go to a worker in batches, each with a short deadline. The calls that have not begun by then return to the queue,
so that a slow call does not hold up those behind it. If all workers are in slow calls, the pool starts extra ones.
"""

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
from typing import Any, NamedTuple, TypeVar

from k3train.config.posttrain import RLTask
from k3train.errors import InputError
from k3train.posttrain.environments.protocol import (
    ActCall,
    Call,
    CallBatch,
    EnvironmentFault,
    FirstImageCall,
    Message,
    ReplyKind,
    ResetResult,
    StartCall,
    StepResult,
    TaskSpec,
    UnreadFieldsCall,
    VerifyCall,
    WorkerReply,
)
from k3train.posttrain.environments.worker_process import WorkerProcess

T = TypeVar("T")
START_SECONDS = 300.0  # A worker has at least this long to build its environments.
GROWTH = 8  # A pool has at most this many times the workers that were asked for.
_MAX_BATCH_CALLS = 64
_BATCH_SECONDS = 0.02  # Calls of a batch that have not begun after this long go back to the queue.
_SLOW_SECONDS = 0.25  # The pool grows when every worker has been in one call for this long.
_SPARE_SECONDS = 300.0  # An extra worker ends after this long without a call.
_RETRY_SECONDS = 1.0  # The backoff after a worker failed to start.


class _PendingCall(NamedTuple):
    """A call that was submitted and has no result yet."""

    request: bytes  # The pickled `Call`.
    parse_result: Callable[[Any], Any]  # Turns the JSON value of the reply into the future's result.
    future: Future[Any]

    def fail(self, reason: str) -> None:
        with suppress(InvalidStateError):  # It was cancelled.
            self.future.set_exception(EnvironmentFault(reason))


@dataclass(eq=False)
class _Worker:
    """The pool's record of one worker."""

    process: WorkerProcess
    since: float  # When it began its current activity: starting, running the first of `calls`, or idling.
    ready: bool = False  # Whether it has built its environments.
    calls: deque[_PendingCall] = field(default_factory=deque)
    deadline: float = 0.0  # After this time, it may begin no further call of its current batch.
    # The replies still due for its batch. It gets no new batch until this is 0. Calls that went back to the queue after
    # the deadline still count, until the worker's one LATE reply confirms that it has skipped them all.
    replies_owed: int = 0


class EnvironmentPool:
    """Runs calls on the environments of `tasks` in worker processes, and returns futures of the results.

    The constructor waits until every worker is ready, after which `sizes` has each task's number of problems. One
    background thread manages the workers. Futures fail only with `EnvironmentFault`. The call types in `protocol`
    explain the methods' arguments. The workers do not inherit the environment variables in `hidden_variables`.
    """

    def __init__(
        self, tasks: Sequence[RLTask], workers: int, timeout_seconds: float, hidden_variables: Sequence[str] = ()
    ) -> None:
        self.sizes: list[int] = []
        self._hidden_variables = hidden_variables
        self._wanted = workers
        self._timeout = timeout_seconds
        # A `ProblemCache` file for each task that reads problems. They are unnamed, so a crash leaves none behind.
        self._cache_files = {
            index: tempfile.TemporaryFile()  # noqa: SIM115
            for index, task in enumerate(tasks)
            if task.environment == "answers"
        }
        descriptors = {index: file.fileno() for index, file in self._cache_files.items()}
        self._tasks = [
            TaskSpec(f"rl.tasks.{index}", task.environment, task.path, task.options, descriptors.get(index))
            for index, task in enumerate(tasks)
        ]
        self._queue: deque[_PendingCall] = deque()
        self._workers: list[_Worker] = []
        self._selector = selectors.DefaultSelector()
        self._wake_writer, self._wake_reader = socket.socketpair()  # Wakes the thread from `select`.
        self._selector.register(self._wake_reader, selectors.EVENT_READ)
        self._lock = threading.Lock()
        self._wake_pending = False
        self._next_start = 0.0
        self._closed: str | None = None  # The reason, once the pool is closed.
        self._ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, name="environments", daemon=True)
        self._thread.start()
        try:
            self._ready.result()
        except BaseException:
            self.close()
            raise

    def start(self, task: int, problem: int) -> Future[ResetResult]:
        return self._submit(StartCall(task, problem), lambda value: ResetResult(**value))

    def act(self, task: int, state: Any, reply: Message, *, last: bool, verify: bool) -> Future[StepResult]:
        return self._submit(ActCall(task, state, reply, last, verify), lambda value: StepResult(**value))

    def verify(self, task: int, state: Any) -> Future[StepResult]:
        return self._submit(VerifyCall(task, state), lambda value: StepResult(**value))

    def unread_fields(self, task: int) -> Future[list[str]]:
        return self._submit(UnreadFieldsCall(task), list)

    def first_with_image(self, task: int) -> Future[int | None]:
        return self._submit(FirstImageCall(task), lambda index: index)

    def close(self) -> None:
        """Kills the workers, and fails every call that has no result yet."""
        with self._lock:
            self._wake()
            self._closed = self._closed or "the environments were closed"
        self._thread.join()

    def _submit(self, request: Call, parse_result: Callable[[Any], T]) -> Future[T]:
        call = _PendingCall(pickle.dumps(request), parse_result, Future())
        with self._lock:
            if self._closed:
                call.fail(self._closed)
            else:
                self._queue.append(call)
                self._wake()
        return call.future

    def _wake(self) -> None:
        """Wakes the pool's thread. The caller holds the lock."""
        if not (self._wake_pending or self._closed):
            self._wake_pending = True
            self._wake_writer.send(b"!")

    def _run(self) -> None:
        """Polls until the pool is closed, and then cleans up. It is the body of the pool's thread."""
        reason = "the environments were closed"
        try:
            while not self._closed:
                self._poll()
        except Exception as error:
            reason = f"the pool of environments failed: {error!r}"
            if self._ready.done():
                raise
            self._ready.set_exception(error)
        finally:
            with self._lock:
                self._closed = reason
            for worker in list(self._workers):
                self._remove_worker(worker, reason)
            while self._queue:
                self._queue.popleft().fail(reason)
            resources: list[Any] = [self._selector, self._wake_writer, self._wake_reader, *self._cache_files.values()]
            for resource in resources:
                resource.close()

    def _poll(self) -> None:
        """Runs one round of the pool's thread: starts workers, sends batches, reads replies and applies timeouts."""
        self._start_workers()
        self._send_batches()
        self._read_replies(self._poll_seconds())
        # The decisions below are right only if every reply that was sent before `now` has been read.
        now = time.monotonic()
        while self._read_replies(0):
            pass
        for worker in list(self._workers):
            self._apply_timeouts(worker, now)

    def _poll_seconds(self) -> float:
        """Returns how long to wait for replies before the timeouts are checked again."""
        if any(len(worker.calls) > 1 for worker in self._workers):
            return _BATCH_SECONDS
        if self._queue or any(worker.calls for worker in self._workers):
            return min(0.1, self._timeout)
        return 1.0

    def _apply_timeouts(self, worker: _Worker, now: float) -> None:
        """Takes back the calls that a worker can no longer begin, and removes it if it hangs or is not needed."""
        while len(worker.calls) > 1 and now > worker.deadline:
            self._queue.appendleft(worker.calls.pop())
        elapsed = now - worker.since
        start_timeout = max(START_SECONDS, self._timeout)
        if worker.calls and elapsed > self._timeout:
            self._remove_worker(worker, f"no answer within rl.call_timeout_seconds={self._timeout:g}")
        elif not worker.ready and elapsed > start_timeout:
            self._remove_worker(
                worker, f"rl.tasks: the environments' constructors have not returned in {start_timeout:g} s"
            )
        elif worker.ready and not worker.calls:
            is_extra = len(self._workers) > self._wanted
            if is_extra and elapsed > _SPARE_SECONDS:
                self._remove_worker(worker, "")

    def _read_replies(self, seconds: float) -> bool:
        """Waits up to `seconds` for replies, and handles them. Returns whether any worker's socket was readable."""
        events = self._selector.select(seconds)
        for key, _ in events:
            worker = key.data
            # Only the wake-up socket is registered without a worker.
            if worker is None:
                with self._lock:
                    self._wake_reader.recv(1)
                    self._wake_pending = False
                continue
            replies = worker.process.receive()
            if replies is None:
                where = "the" if worker.ready else "rl.tasks: while it made the environments, the"
                self._remove_worker(worker, f"{where} environment's process {worker.process.describe_exit()}")
                continue
            for reply in replies:
                self._handle_reply(worker, reply)
        return any(key.data for key, _ in events)

    def _handle_reply(self, worker: _Worker, reply: WorkerReply) -> None:
        worker.since = time.monotonic()
        if reply.kind is ReplyKind.READY:
            self._mark_ready(worker, reply.value)
        elif not worker.ready:  # It could not build its environments.
            self._remove_worker(worker, reply.value)
        elif reply.kind is ReplyKind.LATE:
            self._queue.extendleft(reversed(worker.calls))
            worker.calls = deque()
            worker.replies_owed = 0
        else:
            call = worker.calls.popleft()
            worker.replies_owed -= 1
            if reply.kind is ReplyKind.FAULT:
                call.fail(reply.value)
            else:
                with suppress(InvalidStateError):  # It was cancelled.
                    call.future.set_result(call.parse_result(reply.value))

    def _mark_ready(self, worker: _Worker, sizes: list[int]) -> None:
        if self.sizes and sizes != self.sizes:
            self._remove_worker(worker, f"rl.tasks: one worker has {self.sizes} problems, and another {sizes}")
            return
        self.sizes = sizes
        worker.ready = True
        if not self._ready.done() and all(other.ready for other in self._workers):
            self._ready.set_result(None)

    def _send_batches(self) -> None:
        """Divides the queued calls evenly among the idle workers."""
        idle = [worker for worker in self._workers if worker.ready and not worker.replies_owed]
        for index, worker in enumerate(idle):
            count = min(_MAX_BATCH_CALLS, math.ceil(len(self._queue) / (len(idle) - index)))
            taken = [self._queue.popleft() for _ in range(count)]
            worker.calls.extend(call for call in taken if not call.future.cancelled())
            if worker.calls:
                worker.since = time.monotonic()
                worker.deadline = worker.since + _BATCH_SECONDS
                worker.replies_owed = len(worker.calls)
                worker.process.send(CallBatch(worker.deadline, [call.request for call in worker.calls]))

    def _is_stalled(self, now: float) -> bool:
        """Returns whether calls are queued while every worker is in a slow one."""
        return bool(self._queue) and all(
            worker.calls and now - worker.since > _SLOW_SECONDS for worker in self._workers
        )

    def _start_workers(self) -> None:
        """Replaces lost workers. A stalled pool also doubles, up to `GROWTH` times its wanted size."""
        now = time.monotonic()
        if now < self._next_start:
            return
        count = len(self._workers)
        missing = self._wanted - count
        if self._is_stalled(now):
            missing = max(missing, min(count, len(self._queue), GROWTH * self._wanted - count))
        for _ in range(missing):
            try:
                descriptors = [file.fileno() for file in self._cache_files.values()]
                worker = _Worker(WorkerProcess(descriptors, self._hidden_variables), now)
            except OSError as error:
                self._handle_failed_start(f"no process for the environments could be started: {error}")
                return
            self._workers.append(worker)
            self._selector.register(worker.process.connection, selectors.EVENT_READ, worker)
            worker.process.send(self._tasks)

    def _remove_worker(self, worker: _Worker, reason: str) -> None:
        """Kills a worker. Its running call fails with `reason`, and its other calls go back to the queue."""
        self._workers.remove(worker)
        self._selector.unregister(worker.process.connection)
        worker.process.kill()
        if worker.calls:
            worker.calls.popleft().fail(reason)
            self._queue.extendleft(reversed(worker.calls))
        if not worker.ready and not self._closed:
            self._handle_failed_start(reason)

    def _handle_failed_start(self, reason: str) -> None:
        """Handles a worker that could not start.

        It fails the constructor if that is still waiting. Otherwise it backs off, and fails the queued calls if no
        worker is left to run them.
        """
        if not self._ready.done():
            raise InputError(reason)
        self._next_start = time.monotonic() + _RETRY_SECONDS
        while self._queue and not any(worker.ready for worker in self._workers):
            self._queue.popleft().fail(reason)


class TaskSummary(NamedTuple):
    """What `inspect_tasks` learns about one task."""

    size: int  # The number of problems.
    first: ResetResult  # Problem 0.
    unread_fields: list[str]
    with_image: tuple[int, ResetResult] | None  # The first problem of its file that has an image, with its index.


def inspect_tasks(tasks: Sequence[RLTask], timeout_seconds: float) -> list[TaskSummary]:
    """Builds each task's environment in a worker, and checks that it starts episodes, and does so repeatably."""
    with closing(EnvironmentPool(tasks, 1, timeout_seconds)) as pool:
        summaries = []
        for index, size in enumerate(pool.sizes):
            try:
                first = pool.start(index, 0).result()
                pool.start(index, size - 1).result()
                if pool.start(index, 0).result() != first:
                    raise EnvironmentFault(
                        "start(0) gave another prompt or state the second time, so no resume could be exact. "
                        "Draw from random.Random(index)."
                    )
                problem = pool.first_with_image(index).result()
                with_image = None if problem is None else (problem, pool.start(index, problem).result())
                summaries.append(TaskSummary(size, first, pool.unread_fields(index).result(), with_image))
            except EnvironmentFault as fault:
                raise InputError(f"rl.tasks.{index}: {tasks[index].environment} cannot start: {fault}") from None
        return summaries
