"""What a node's ranks have to say, written to its log once however many of them say it."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from pathlib import Path

from k3train.launch.common.stacks import spell_ranks

_MOST_REMEMBERED = 1000


class DedupLog:
    """Texts that differ only in numbers, such as a GPU's or a port's, are the same, unless those are line numbers."""

    def __init__(self, log: Path | None) -> None:
        self._log = log
        self._said: dict[str, tuple[str, dict[int, None]]] = {}  # Its last line, and the ranks in the order they came.

    def hear(self, rank: int, text: str) -> None:
        key = re.sub(r"(line \d+)|0x[0-9a-f]+|\d+", r"\1", text)
        text = text.rstrip()
        if key not in self._said:
            if len(self._said) >= _MOST_REMEMBERED:
                self.sum_up()
            self._said[key] = text.rpartition("\n")[2].strip(), {}
            self._write(f"rank {rank}: {text}")
        self._said[key][1][rank] = None

    def sum_up(self) -> None:
        for line, ranks in self._said.values():
            if others := list(ranks)[1:]:
                self._write(f"{spell_ranks(others)} too: {line:.200}")
        self._said = {}

    def _write(self, text: str) -> None:
        """On a full disk, to the agent's own output."""
        if self._log:
            with suppress(OSError):
                with open(self._log, "a", errors="backslashreplace") as stream:
                    stream.write(text + "\n")
                return
        with suppress(OSError):
            print(text, file=sys.stderr, flush=True)
