"""Timing and memory."""

from __future__ import annotations

import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from scripts.gpu.records import send

K3 = [sys.executable, "-m", "k3train"]


def report(what: str, figure: str, target: str = "") -> None:
    print(f"  {what:<58} {figure}" + (f"   (target: {target})" if target else ""), flush=True)
    send({"figure": what, "value": figure, "target": target})


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def side_by_side(*works: Callable[[], object], rounds: int = 3) -> list[float]:
    """The best time of each, taking turns, so that a busy machine slows all alike."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def k3(*arguments: object) -> str:
    return subprocess.run([*K3, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def _status(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match is not None
    return 1024 * int(match[1])


def added_memory(work: Callable[[], object]) -> int:
    """How far `work` raises this process's resident memory at its peak, in bytes. Linux only."""
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before
