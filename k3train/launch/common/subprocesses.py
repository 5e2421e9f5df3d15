"""Starting helper processes that outlive neither their parent nor a signal that was meant for it."""

from __future__ import annotations

import ctypes
import importlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from k3train.errors import InputError

# SIGUSR2 is Slurm's warning of the time limit; some sites send SIGUSR1 before they preempt.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)
_PR_SET_PDEATHSIG = 1
_OWN_FILES = 128  # What a process has open besides its connections.


@contextmanager
def signals_held() -> Iterator[None]:
    """A child that starts in this block receives no stop signal until it is ready for one."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def handle_stop_signals(handler: Callable[[int], None]) -> dict[signal.Signals, Any]:
    """Gives the earlier handlers. Outside the main thread, and for a hang-up under nohup, they are left in place."""
    numbers = [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    return {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}


@contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    before = handle_stop_signals(handler)
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def spawn(module: str, arguments: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Runs ``module.main(*arguments)`` in a new interpreter, with the stop signals blocked.

    Unlike multiprocessing, this does not import the user's script again, so that needs no ``__main__`` guard.
    """
    with signals_held():
        return subprocess.Popen([sys.executable, "-P", "-m", __name__, str(os.getpid()), module, *arguments], **options)


def die_with(parent: int) -> None:
    """So that a SIGKILL of the launcher leaves nothing behind that could still write to the run."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    else:
        threading.Thread(target=watch, daemon=True).start()
    if os.getppid() != parent:
        os._exit(1)


def leave(status: int) -> None:
    """Exits without the interpreter's clean-up, which takes a second with torch and can hang on a dead peer."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def allow_many_files() -> None:
    """Rank 0 has a connection to every rank, and a supervisor to every node. The usual soft limit is 1,024."""
    soft, hard = (limit % 2**63 for limit in resource.getrlimit(resource.RLIMIT_NOFILE))
    for wanted in (1 << 20, 1 << 13):  # macOS has a ceiling of its own.
        with suppress(ValueError, OSError):
            limits = max(soft, min(hard, wanted)), resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            return resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def require_connections(count: int, who: str, whom: str) -> None:
    """With too few descriptors, the last to connect would wait until they are taken for dead."""
    allow_many_files()
    if (limit := resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63) < count + _OWN_FILES:
        raise InputError(
            f"{who} needs a connection to each of {count} {whom}, but may open only {limit} files on "
            f"{os.uname().nodename}. Have the hard limit (ulimit -Hn; LimitNOFILE in slurmd's unit) raised to "
            f"{count + _OWN_FILES} or more."
        )


def call(module: str, *arguments: str) -> None:
    leave(importlib.import_module(module).main(*arguments))


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    call(*sys.argv[2:])
