"""Process helpers: starts children that die with their parent, handles stop signals, and raises the open-file limit."""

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
from k3train.signals import STOP_SIGNALS

_PR_SET_PDEATHSIG = 1
_OWN_FILES = 128  # What a process has open besides its connections.


@contextmanager
def signals_held() -> Iterator[None]:
    """Blocks the stop signals. A child that starts in this block receives none until it unblocks them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def handle_stop_signals(handler: Callable[[int], None]) -> dict[signal.Signals, Any]:
    """Installs `handler` for the stop signals, and returns the earlier handlers.

    It does nothing outside the main thread, and leaves SIGHUP ignored under nohup.
    """
    numbers = [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    return {number: signal.signal(number, lambda number, _: handler(number)) for number in numbers}


@contextmanager
def on_stop_signal(handler: Callable[[int], None]) -> Iterator[None]:
    """Calls `handler` for each stop signal during the block, and then restores the earlier handlers."""
    before = handle_stop_signals(handler)
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


def spawn(module: str, arguments: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    """Runs ``module.main(*arguments)`` in a new interpreter, with the stop signals blocked.

    The child is killed when this process ends. Unlike multiprocessing, this does not import the user's script again, so
    the script needs no ``__main__`` guard.
    """
    with signals_held():
        return subprocess.Popen([sys.executable, "-P", "-m", __name__, str(os.getpid()), module, *arguments], **options)


def die_with(parent: int) -> None:
    """Has this process killed when `parent` ends, so that no orphan of a killed launcher can write to the run."""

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
    """Raises the soft limit on open files, which is usually 1,024.

    Rank 0's store has a connection to every rank, and the supervisor to every node.
    """
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (limit % 2**63 for limit in limits)  # "Unlimited" may be -1.
    for wanted in (1 << 20, 1 << 13):  # macOS has a ceiling of its own.
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted)), limits[1]))
            return


def require_connections(count: int, who: str, whom: str) -> None:
    """Raises `InputError` unless this process may open `count` connections. `who` and `whom` word the message.

    With too few file descriptors, the last peers to connect would wait until they are taken for dead.
    """
    allow_many_files()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] % 2**63
    if limit < count + _OWN_FILES:
        raise InputError(
            f"{who} needs a connection to each of {count} {whom}, but may open only {limit} files on "
            f"{os.uname().nodename}. Have the hard limit (ulimit -Hn; LimitNOFILE in slurmd's unit) raised to "
            f"{count + _OWN_FILES} or more."
        )


def call(module: str, *arguments: str) -> None:
    """Runs ``module.main(*arguments)``, and exits with its result."""
    leave(importlib.import_module(module).main(*arguments))


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    call(*sys.argv[2:])
