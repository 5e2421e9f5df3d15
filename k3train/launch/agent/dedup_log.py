"""Writes the ranks' messages to the node's log, each only once however many ranks send it."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from k3train.launch.common.stacks import format_ranks

_MOST_REMEMBERED = 1000


@dataclass
class _SeenText:
    last_line: str  # The text's last line, which stands for it in the list of other senders.
    ranks: dict[int, None] = field(default_factory=dict)  # A set, in the order in which they sent it.


class DedupLog:
    """A log that writes the first copy of a text, and later one line with the other ranks that sent it.

    Texts count as the same if they differ only in numbers, such as a GPU's or a port's, unless those are line numbers.
    """

    def __init__(self, log: Path | None) -> None:
        self._log = log
        self._seen: dict[str, _SeenText] = {}  # By the text without its numbers.

    def add(self, rank: int, text: str) -> None:
        # Removes hexadecimal addresses and all numbers, but keeps "line 12".
        key = re.sub(r"(line \d+)|0x[0-9a-f]+|\d+", r"\1", text)
        text = text.rstrip()
        if key not in self._seen:
            if len(self._seen) >= _MOST_REMEMBERED:
                self.flush()
            self._seen[key] = _SeenText(text.rpartition("\n")[2].strip())
            self._write(f"rank {rank}: {text}")
        self._seen[key].ranks[rank] = None

    def flush(self) -> None:
        """Writes which other ranks sent each text, and forgets the texts."""
        for seen in self._seen.values():
            if others := list(seen.ranks)[1:]:
                self._write(f"{format_ranks(others)} too: {seen.last_line:.200}")
        self._seen = {}

    def _write(self, text: str) -> None:
        """Appends a line to the log. Without one, or on a full disk, it goes to the agent's standard error."""
        if self._log:
            with suppress(OSError):
                with open(self._log, "a", errors="backslashreplace") as stream:
                    stream.write(text + "\n")
                return
        with suppress(OSError):
            print(text, file=sys.stderr, flush=True)
