"""A process that watches a run beside its supervisor, until that closes its standard input.

If the supervisor is killed instead, it stays a few seconds to say so. No one else would.
"""

from __future__ import annotations

import importlib
import os
import sys
import threading
import time
from contextlib import suppress

from k3train.rundir import RunDir
from k3train.rundir.events import Event
from k3train.rundir.lease import latest_attempt

_ORPHAN_SECONDS = 12.0


class Sidecar:
    def __init__(self, run: RunDir, supervisor: int) -> None:
        self.run = run
        self._supervisor = supervisor
        self._over = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while os.read(0, 1024):
            pass
        time.sleep(0.1)  # A process that is killed closes its files a moment before it is gone.
        self._over.set()
        while not self.is_orphan:
            time.sleep(0.2)
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)

    @property
    def is_orphan(self) -> bool:
        return os.getppid() != self._supervisor

    def wait(self, seconds: float) -> bool:
        """Gives whether it is over."""
        return self._over.wait(seconds)

    def record(self, event: Event) -> None:
        """An orphan does not: the journal may have its next writer."""
        with suppress(OSError):
            if not self.is_orphan:
                self.run.record(attempt.number if (attempt := latest_attempt(self.run)) else 0, event)


if __name__ == "__main__":
    _, _supervisor, _module, _path, *_arguments = sys.argv
    _sidecar = Sidecar(RunDir(_path), int(_supervisor))
    os._exit(importlib.import_module(_module).main(_sidecar, *_arguments))
