"""The main program of an environment worker. It reads calls from its rank, and answers each as `protocol` describes.

Calls come in batches with a deadline, after which no call but the first may begin. The worker reads the clock only
after it has sent the previous reply. So once the deadline has passed, the rank knows which calls will not run here, and
can give them to another worker.
"""

from __future__ import annotations

import os
import pickle
import signal
import socket
import sys
import time
from contextlib import suppress

from k3train.errors import InputError
from k3train.plugins import describe_error
from k3train.posttrain.environments import dispatch
from k3train.posttrain.environments.interface import Environment
from k3train.posttrain.environments.loading import make_environment
from k3train.posttrain.environments.protocol import (
    Call,
    CallBatch,
    EnvironmentFault,
    ReplyKind,
    TaskSpec,
    WorkerReply,
)
from k3train.signals import STOP_SIGNALS
from k3train.text import replace_surrogates


def _size(key: str, environment: Environment) -> int:
    """Returns an environment's number of problems, which must not be 0."""
    try:
        size = len(environment)
    except Exception as error:
        raise InputError(f"{key}: the number of problems is unknown: {describe_error(error)}") from None
    if not size:
        raise InputError(f"{key} has no problems")
    return size


def _run_call(environments: list[Environment], pickled_call: bytes) -> bytes:
    """Runs one call, and returns the line of its reply. A result that is not JSON is a fault too."""
    call: Call = pickle.loads(pickled_call)
    try:
        return WorkerReply(ReplyKind.DONE, dispatch.run_call(environments[call.task], call)).to_line()
    except (EnvironmentFault, InputError) as error:
        return _fault_line(str(error))
    except Exception as error:
        return _fault_line(describe_error(error))


def _fault_line(reason: str) -> bytes:
    return WorkerReply(ReplyKind.FAULT, replace_surrogates(reason, "?")).to_line()


def _ignore_stop_signals(connection: socket.socket) -> None:
    """Makes this process ignore `STOP_SIGNALS`. Its children neither ignore them nor hold the connection open.

    It installs handlers that do nothing, because programs that an environment starts would inherit SIG_IGN, and could
    then not be stopped.
    """

    def reset_in_child() -> None:
        if connection.fileno() >= 0:
            os.close(connection.detach())
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    connection.set_inheritable(False)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.register_at_fork(after_in_child=reset_in_child)


def serve(connection: socket.socket) -> None:
    """Builds the environments, and then runs batches of calls until the rank closes the connection."""
    _ignore_stop_signals(connection)
    requests = connection.makefile("rb")
    try:
        tasks: list[TaskSpec] = pickle.load(requests)
        environments = [make_environment(*task) for task in tasks]
        sizes = [_size(task.key, environment) for task, environment in zip(tasks, environments, strict=True)]
    except InputError as error:
        connection.sendall(_fault_line(str(error)))
        return
    connection.sendall(WorkerReply(ReplyKind.READY, sizes).to_line())
    while True:
        batch: CallBatch = pickle.load(requests)
        for index, call in enumerate(batch.calls):
            if index > 0 and time.monotonic() >= batch.deadline:
                connection.sendall(WorkerReply(ReplyKind.LATE).to_line())
                break
            connection.sendall(_run_call(environments, call))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
