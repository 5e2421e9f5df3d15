"""A rank's standard error, which passes through its agent on the way to the node's log.

The ranks share that log, and C++ does not say which rank aborts. So the agent keeps the end of each rank's own text.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

_KEPT_BYTES = 1 << 20  # More than a pipe holds, so that one read empties it.
_STANDARD_ERROR = 2


class ErrorPipe:
    """The pipe that is one rank's standard error. The rank gets `writing_end`, and the agent reads."""

    def __init__(self, log: Path | None) -> None:
        self._log = log
        self._tail = b""
        self._reading_end, self.writing_end = os.pipe()
        os.set_blocking(self._reading_end, False)

    def fileno(self) -> int:
        return self._reading_end

    def forward(self) -> None:
        """Copies new output to the log. Without one, or on a full disk, it goes to the agent's standard error."""
        try:
            data = os.read(self._reading_end, _KEPT_BYTES)
        except BlockingIOError:
            return
        if not data:
            return
        self._tail = (self._tail + data)[-_KEPT_BYTES:]
        if self._log:
            with suppress(OSError):
                with open(self._log, "ab") as stream:
                    stream.write(data)
                return
        with suppress(OSError):
            os.write(_STANDARD_ERROR, data)

    def tail(self) -> str:
        """Returns the end of all that the rank has written so far."""
        self.forward()
        return self._tail.decode(errors="replace")

    def close(self) -> None:
        self.forward()
        os.close(self._reading_end)
