"""Compares two formulas with math-verify, in a subprocess with limits on time and memory.

A reply such as 9^9^9^9 keeps SymPy inside one C call, where no Python signal handler runs, and math-verify's own
timeout works only on the main thread. So the kernel kills the subprocess at the limit, and the next comparison starts
another. The limit is on CPU time, so that a busy machine gives the same verdicts.
"""

from __future__ import annotations

import atexit
import functools
import json
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from k3train.errors import K3Error
from k3train.signals import STOP_SIGNALS

SECONDS = 5.0  # Of CPU time, for one comparison.
_MEMORY_BYTES = 2 << 30
_RELATIVE_ERROR = 1e-4  # The tolerance for numbers below 0.1.
_TRIES = 2  # A process that dies for another reason than the time limit is started once more.


class _Comparer:
    """Owns the subprocess. It starts with the first comparison, and ends with this process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def compare(self, answer: str, given: str) -> bool:
        with self._lock:
            for _ in range(_TRIES):
                try:
                    verdict = self._ask(json.dumps([answer, given, SECONDS]))
                except BaseException:
                    self.close()  # A late verdict would otherwise be read as the next comparison's.
                    raise
                if verdict:
                    return json.loads(verdict)
                status = self.close()
                # The subprocess's CPU timer sends SIGPROF at the time limit.
                if status == -signal.SIGPROF:
                    return False
        raise K3Error(f"the process that runs math-verify ended with status {status}. Is math-verify installed?")

    def _ask(self, request: str) -> str:
        """Sends one request, and returns the line of the reply. That is empty if the subprocess has died."""
        if self._process is None:
            # With a fixed hash seed, the iteration order of a set cannot change a verdict.
            variables = os.environ | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(request, file=self._process.stdin, flush=True)
        return self._process.stdout.readline()

    def close(self) -> int | None:
        """Kills the subprocess, and returns its exit status."""
        process = self._process
        if process is None:
            return None
        self._process = None
        process.kill()
        with suppress(BrokenPipeError):
            process.communicate()
        return process.wait()

    def forget(self) -> None:
        """Drops the handle in a forked child, so that only the parent uses the subprocess."""
        self._lock = threading.Lock()
        self._process = None


_comparer = _Comparer()
atexit.register(_comparer.close)
os.register_at_fork(after_in_child=_comparer.forget)


@functools.lru_cache(maxsize=4096)
def are_equal(answer: str, given: str) -> bool:
    """Returns whether a LaTeX formula equals the answer. One that does not parse, or exceeds a limit, does not."""
    return _comparer.compare(answer, given)


def _parsed(latex: str) -> list[Any]:
    from latex2sympy2_extended import NormalizationConfig
    from math_verify import LatexExtractionConfig, parse

    # math-verify's removal of units would also take the m off 2m.
    normalization = NormalizationConfig(units=False, malformed_operators=True, nits=True, equations=False)
    targets = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=normalization)]
    return parse(f"$$\\boxed{{{latex}}}$$", targets, extraction_mode="first_match", parsing_timeout=0)


def _verdict(answer: str, given: str) -> bool:
    from math_verify import verify

    gold = _parsed(answer)
    target = _parsed(given)
    if not verify(gold, target, allow_set_relation_comp=True, timeout_seconds=None):
        return False
    # math-verify compares to six decimals, which makes all small numbers equal.
    with suppress(TypeError, ValueError, ArithmeticError, AttributeError):
        first = complex(gold[0].doit())
        second = complex(target[0].doit())
        is_small = max(abs(first), abs(second)) < 0.1
        return not is_small or abs(first - second) <= _RELATIVE_ERROR * abs(first)
    return True


def _serve() -> None:
    """Answers requests from stdin, one JSON line each. It is the main loop of the subprocess."""
    for number in STOP_SIGNALS:  # A verdict must not depend on whether the job was asked to stop.
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    logging.disable()
    _verdict("1", "1")  # Warms up, so that the imports do not count against the limits.
    if resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    for line in sys.stdin:
        answer, given, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            verdict = _verdict(answer, given)
        except Exception:  # SymPy raises all kinds for what a model may write.
            verdict = False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        _serve()
