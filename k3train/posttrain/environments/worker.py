"""The process that holds a rank's environments. It reads pickles from its rank, and answers in lines of JSON.

A request is a batch of calls with a time after which none but the first may begin. The worker looks at the clock only
after it has sent the answer before, so past that time its rank knows which calls it can give to another.
"""

from __future__ import annotations

import os
import pickle
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Any

import orjson

from k3train.errors import InputError
from k3train.plugins import describe_error
from k3train.posttrain.environments import dispatch
from k3train.posttrain.environments.interface import Environment
from k3train.posttrain.environments.loading import make
from k3train.posttrain.environments.protocol import EnvironmentFault

# Slurm sends these to every process of a job, and the rank needs its workers until it has saved.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
READY, DONE, FAULT, LATE = range(4)


def _size(key: str, environment: Environment) -> int:
    try:
        size = len(environment)
    except Exception as error:
        raise InputError(f"{key}: the number of problems is unknown: {describe_error(error)}") from None
    if not size:
        raise InputError(f"{key} has no problems")
    return size


def _answer(environments: list[Environment], call: bytes) -> bytes:
    method, task, *arguments = pickle.loads(call)
    try:
        return _line(DONE, getattr(dispatch, method)(environments[task], *arguments))
    except (EnvironmentFault, InputError) as error:
        return _fault(str(error))
    except Exception as error:
        return _fault(describe_error(error))


def _line(kind: int, value: Any) -> bytes:
    return orjson.dumps([kind, value], option=orjson.OPT_APPEND_NEWLINE)


def _fault(text: str) -> bytes:
    return _line(FAULT, text.encode(errors="replace").decode())


def _shield(link: socket.socket) -> None:
    """Handlers, because programs that an environment starts would inherit SIG_IGN, and it could not stop them."""

    def forked() -> None:
        os.close(link.detach()) if link.fileno() >= 0 else None
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    link.set_inheritable(False)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.register_at_fork(after_in_child=forked)


def serve(link: socket.socket) -> None:
    _shield(link)
    requests = link.makefile("rb")
    try:
        tasks = pickle.load(requests)
        environments = [make(*task) for task in tasks]
        link.sendall(_line(READY, [_size(task[0], one) for task, one in zip(tasks, environments, strict=True)]))
    except InputError as error:
        return link.sendall(_fault(str(error)))
    while True:
        until, calls = pickle.load(requests)
        for index, call in enumerate(calls):
            if index and time.monotonic() >= until:
                link.sendall(_line(LATE, None))
                break
            link.sendall(_answer(environments, call))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
